import assert from 'node:assert/strict';
import { mkdtempSync, realpathSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import ts from 'typescript';
import { customOp } from '../support/custom-ops.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { ROOT, runNode } from '../support/process.mjs';
import { lineNumber } from './support.mjs';

const file = fileURLToPath(import.meta.url);

function broken(x) {
  const total = x.exp().sum();
  broken.lines = [lineNumber(), total.item()];
  return x.mul(broken.lines[1]);
}

onEachDevice('explain', (device) => {
  const ones = () => ft.ones([2, 3], { device });

  it('runs a function once, and lists its ops, kernels, guards and times', () => {
    const [state, dropout] = [ft.zeros([3], { device }), new ft.nn.Dropout(0).eval()];
    let runs = 0;
    const explanation = ft.explain((x, { by }) => {
      runs += 1;
      ft.scope(() => void x.sin());
      return dropout.forward(x.transpose(0, 1).mul(by)).sum().add(state.add_(1));
    })(ones(), { by: 2 });
    assert.deepEqual([runs, state.toArray()], [1, [1, 1, 1]]);
    const { graphCount, graphBreakCount, breakReasons, opsPerGraph, opCount } = explanation;
    assert.deepEqual([graphCount, graphBreakCount, breakReasons], [1, 0, []]);
    assert.deepEqual([opsPerGraph, opCount], [[['mul', 'sum', 'add_', 'add']], 4]);
    assert.deepEqual(
      explanation.kernelsPerGraph[0].flatMap((name) => name.split('+')).sort(),
      opsPerGraph[0].toSorted(),
    );
    for (const guard of ['args[0].shape is [2, 3]', 'args[1].by is 2', 'grad mode is on'])
      assert.ok(explanation.guards.includes(guard), guard);
    const { trace, plan, code } = explanation.compileTimes;
    assert.ok(trace > 0 && plan > 0 && code >= 0, inspect(explanation.compileTimes));
  });

  it('reports each break at its line, and prints all of it', () => {
    const explanation = ft.explain(broken)(ones());
    const [line] = broken.lines;
    assert.deepEqual(explanation.breakReasons, [
      { reason: 'item() needs the ops before it to have run', file, line },
    ]);
    assert.deepEqual(explanation.opsPerGraph, [['exp', 'sum'], ['mul']]);
    assert.equal(inspect(explanation), String(explanation));
    assert.match(String(explanation), /^2 graphs, 1 break, 3 ops\nGraph 1: 2 ops in /);
    assert.ok(String(explanation).includes(`\nBreak at ${file}:${line}: item()`));
  });

  it('takes a compiled function, even with fullgraph, and leaves it as it was', () => {
    const compiled = ft.compile(broken, { fullgraph: true });
    assert.equal(ft.explain(compiled)(ones()).graphBreakCount, 1);
    assert.deepEqual(compiled.stats, { calls: 0, traces: 0, compiles: 0 });
    assertFails(() => compiled(ones()), 'GRAPH_BREAK');
  });

  it("shows a custom op's TypeScript kernel within the one graph", () => {
    const op = customOp();
    const { opsPerGraph, graphBreakCount } = ft.explain((x) => op(x.neg()).exp())(ones());
    assert.deepEqual([opsPerGraph, graphBreakCount], [[['neg', op.name, 'exp']], 0]);
  });

  it('takes a module, compiled or not', () => {
    const layer = new ft.nn.LayerNorm(3, { device });
    for (const module of [layer, ft.compile(layer)])
      assert.deepEqual(ft.explain(module)(ones()).opsPerGraph, [['layerNorm']]);
  });
});

describe('explain', () => {
  let folder;
  before(() => (folder = realpathSync(mkdtempSync(join(tmpdir(), 'flashtrace (explain) ')))));
  after(() => rmSync(folder, { recursive: true }));

  it('refuses what is no synchronous function, and a call inside a trace', () => {
    for (const target of [3, null, {}, async () => 1])
      assertFails(() => ft.explain(target), 'INVALID_ARGUMENT', /^explain: fn must be a synch/);
    assertFails(ft.compile(ft.explain(() => 1)), 'TRACING', /inside a compiled function/);
  });

  it('draws which op feeds which, through changes in place', () => {
    const explanation = ft.explain((x) => x.neg().add_(x).exp())(ft.ones([2]));
    const arrows = (text, arrow) => text.split('\n').filter((line) => line.includes(arrow));
    const expected = ['0 1', '1 2', '0 2', '2 3'].map((pair) => pair.replace(/\d/g, 's0n$&'));
    assert.deepEqual(
      arrows(explanation.toMermaid(), '-->').map((line) => line.trim().replace(' --> ', ' ')),
      expected,
    );
    assert.deepEqual(
      arrows(explanation.toDot(), '->').map((line) => line.trim().replace(/ ->|;/g, '')),
      expected,
    );
    assert.match(explanation.toMermaid(), /^flowchart TD\n[^]*s0n1\["neg<br>float32 \[2\]"\]/);
    assert.match(explanation.toDot(), /^digraph \{\n[^]*s0n1 \[label="neg\\nfloat32 \[2\]"/);
  });

  it("keeps a file's name as text in the drawings", () => {
    const name = join(folder, 'a"]<b>&#`.cjs');
    writeFileSync(name, 'module.exports = (x) => x.neg().item();');
    const explanation = ft.explain(createRequire(import.meta.url)(name))(ft.ones([1]));
    assert.equal(explanation.breakReasons[0].file, name);
    assert.ok(explanation.toMermaid().includes('a#34;]#60;b#62;#38;#35;#96;.cjs#58;1"]'));
    assert.ok(explanation.toDot().includes('a\\"]<b>&#38;#`.cjs:1"'));
  });

  describe('follows a source map', () => {
    const SOURCE = `interface Dropped {
        field: number;
      }
      const ft = require(${JSON.stringify(ROOT)});
      const read = (x: { item(): number }) =>
        x.item();
      console.log(JSON.stringify(ft.explain(read)(ft.ones([1])).breakReasons[0]));`;

    function breakIn(name, compilerOptions, flags, damage = (map) => map) {
      const built = ts.transpileModule(SOURCE, { fileName: `${name}.ts`, compilerOptions });
      writeFileSync(join(folder, `${name}.js`), built.outputText);
      if (built.sourceMapText)
        writeFileSync(join(folder, `${name}.js.map`), damage(built.sourceMapText));
      const { stdout, stderr } = runNode([...flags, join(folder, `${name}.js`)]);
      assert.equal(stderr, '');
      const { file, line } = JSON.parse(stdout);
      return [file, line];
    }

    for (const kind of ['sourceMap', 'inlineSourceMap'])
      for (const flags of [[], ['--enable-source-maps']])
        it(`from ${kind}, with the flags [${flags}]`, () => {
          assert.deepEqual(breakIn(kind, { [kind]: true }, flags), [join(folder, `${kind}.ts`), 6]);
        });

    it('unless it is damaged', () => {
      const [file] = breakIn('damaged', { sourceMap: true }, [], (map) => map.slice(9));
      assert.equal(file, join(folder, 'damaged.js'));
    });
  });
});
