import assert from 'node:assert/strict';
import { existsSync, mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { ROOT } from '../support/process.mjs';
import { printedBy, samplesIn } from '../support/samples.mjs';

describe("the docs' samples", () => {
  it('define and check an op', () => {
    assert.equal(printedBy(samplesIn('custom-ops.md')[0]), '[ -1.5, 0, 0.5 ]\n');
  });

  it("give one result through PyTorch's, flash-attn's and xFormers' calls", () => {
    assert.equal(printedBy(samplesIn('porting.md')[0]), '[ 0, 0, 0 ]\n');
  });

  it('quantise attention to float8', () => {
    const printed = printedBy(`
      ${samplesIn('attention.md').find((sample) => sample.includes('descale'))}
      const exact = ft.attention(...inputs, { causal: true });
      const error = ft.mseLoss(out, exact).div(exact.pow(2).mean()).sqrt().item();
      console.log(out.dtype, error < 2 ** -4);`);
    assert.equal(printed, 'bfloat16 true\n');
  });

  it('profile a step', () => {
    const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
    try {
      const path = join(folder, 'trace.json');
      const program = samplesIn('profiling.md')[0].replace("'trace.json'", JSON.stringify(path));
      assert.match(printedBy(program), /^name .*^\[forward\] /ms);
      assert.ok(existsSync(path));
    } finally {
      rmSync(folder, { recursive: true });
    }
  });

  it('train with groups, a schedule and accumulation', () => {
    const printed = printedBy(`
      import * as ft from 'flashtrace';
      ft.manualSeed(1);
      const [model, steps] = [new ft.nn.Linear(8, 8), 60];
      const microBatches = [0, 1].map(() => [ft.randn([4, 8]), ft.arange(4)]);
      ${samplesIn('tensors.md').find((sample) => sample.includes('LambdaLR'))}
      const [x, y] = microBatches[0];
      console.log(ft.crossEntropy(model.forward(x), y).item() < 0.2, accumulate.stats.traces, update.stats.traces);`);
    assert.equal(printed, 'true 2 1\n');
  });

  it('train with checkpoints and a scaled loss', () => {
    const [checkpointing, scaling] = samplesIn('tensors.md');
    const losses = printedBy(`
      import * as ft from 'flashtrace';
      ft.manualSeed(1);
      const blocks = [new ft.nn.Linear(8, 8), new ft.nn.Linear(8, 8)];
      const model = new ft.nn.Sequential(...blocks);
      model.forward = (x) => { ${checkpointing} return x; };
      const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.05 });
      ${scaling}
      const [x, y] = [ft.randn([8, 8]), ft.arange(8)];
      console.log(JSON.stringify(Array.from({ length: 30 }, () => step(x, y).item())));`);
    const [first, ...rest] = JSON.parse(losses);
    assert.ok(rest.at(-1) < first / 2, losses);
  });
});

describe("the docs' fragments", () => {
  const fragment = (page, word) => samplesIn(page).find((sample) => sample.includes(word));
  /** The value of `result`, after the lines of `program`. */
  const valueOf = (result, ...program) =>
    JSON.parse(
      printedBy(`
        import * as ft from 'flashtrace';
        ft.manualSeed(1);
        ${program.join('\n')}
        console.log(JSON.stringify(${result}));`),
    );
  // With equal keys, a query takes the mean of the values that it sees.
  const qkv = `const [q, k] = [0, 1].map(() => ft.zeros([1, 4, 1, 1]));
    const v = ft.tensor([2, 4, 6, 8], { shape: [1, 4, 1, 1] });`;
  const rounded = (tensor) => `Array.from(${tensor}.dataSync(), (x) => Number(x.toFixed(4)))`;

  it('attend, and give lse', () => {
    const result = `[${rounded('out')}, ${rounded('lse.exp()')}]`;
    assert.deepEqual(valueOf(result, qkv, fragment('attention.md', 'attentionWithLse')), [
      [2, 3, 4, 5],
      [1, 2, 3, 4],
    ]);
  });

  it('append to a cache', () => {
    const cache = `const [kCache, vCache] = [0, 1].map(() => ft.zeros([1, 8, 1, 1]));
      const cacheSeqlens = ft.tensor([1], { dtype: 'int32' });`;
    const result = `[${rounded('out')}, cacheSeqlens.item()]`;
    const program = [qkv, cache, fragment('attention.md', 'flashAttnWithKvcache')];
    assert.deepEqual(valueOf(result, ...program), [[1, 2, 3, 4], 5]);
  });

  it('modify and mask scores', () => {
    const tables = `const bias = ft.tensor([1, 3, 3, 1]).log();
      const doc = ft.tensor([0, 0, 1, 1], { dtype: 'int32' });`;
    const program = [qkv, tables, fragment('mods.md', 'scoreMod')];
    assert.deepEqual(valueOf(rounded('out'), ...program), [2, 3.5, 6, 6.5]);
  });

  it('print the block mask that their comment shows', () => {
    const sample = fragment('mods.md', 'createBlockMask');
    const shown = Array.from(sample.matchAll(/^\/\/ (.*\n)/gm), ([, line]) => line).join('');
    assert.equal(printedBy(`import * as ft from 'flashtrace';\n${sample}`), shown);
  });

  it('compile a step once', () => {
    const [first, last, compiles] = valueOf(
      '[losses[0], losses.at(-1), step.stats.compiles]',
      'const model = new ft.nn.Linear(8, 8);',
      'const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.05 });',
      fragment('compile.md', 'fullgraph'),
      'const [x, y] = [ft.randn([8, 8]), ft.arange(8)];',
      'const losses = Array.from({ length: 30 }, () => step(x, y).item());',
    );
    assert.ok(last < first / 2, `the loss went from ${first} to ${last}`);
    assert.equal(compiles, 1);
  });

  it('give the reasons for new traces that they show', () => {
    const [reasons, shown] = valueOf(
      '[step.retraceReasons, shown]',
      `const shown = ${fragment('compile.md', 'and is now')}`,
      'const dropout = new ft.nn.Dropout(0.1);',
      'const step = ft.compile((x) => dropout.forward(x));',
      'for (const length of [256, 200]) step(ft.ones([8, length]));',
      'dropout.eval();',
      'step(ft.ones([8, 200]));',
    );
    assert.deepEqual(reasons, shown);
  });

  it('branch on a value in a compiled function', () => {
    const result = '[[1, -4], [0.5, 0]].map((x) => normalise(ft.tensor(x)).toArray())';
    assert.deepEqual(valueOf(result, fragment('compile.md', 'normalise')), [
      [0.25, -1],
      [0.5, 0],
    ]);
  });

  it('split projections by heads', () => {
    const [before, after] = valueOf(
      `[${rounded('before')}, ${rounded('project()')}]`,
      'const mesh = ft.mesh({ model: 1 });',
      'const [query, key, value, output] = [0, 1, 2, 3].map(() => new ft.nn.Linear(4, 4));',
      'const project = () => output.forward(query.forward(ft.ones([1, 4])));',
      'const before = project();',
      fragment('distributed.md', 'output.weight'),
    );
    assert.deepEqual(after, before);
  });
});

describe('the docs', () => {
  it('have no sample but those that a test runs', () => {
    // Give a new sample a test, and then count it here.
    const tested = {
      'attention.md': 3,
      'checkpoints.md': 3,
      'compile.md': 3,
      'custom-ops.md': 1,
      'custom-optimizers.md': 1,
      'derivatives.md': 4,
      'distributed.md': 2,
      'fine-tuning.md': 1,
      'generation.md': 1,
      'install.md': 1,
      'mods.md': 2,
      'porting.md': 1,
      'pretrained.md': 1,
      'profiling.md': 1,
      'serving.md': 1,
      'tensors.md': 3,
    };
    const counts = readdirSync(join(ROOT, 'docs'))
      .filter((page) => page.endsWith('.md'))
      .map((page) => [page, samplesIn(page).length]);
    assert.deepEqual(Object.fromEntries(counts.filter(([, count]) => count > 0)), tested);
  });
});
