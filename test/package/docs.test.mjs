import assert from 'node:assert/strict';
import { existsSync, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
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
