import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { warningsOf } from './support.mjs';

/** Why the second call is traced. */
function reasonFor(fn, first, second) {
  const compiled = ft.compile(fn);
  first(compiled);
  assert.deepEqual(compiled.retraceReasons, []);
  second(compiled);
  assert.equal(compiled.retraceReasons.length, 1);
  return compiled.retraceReasons[0];
}

describe('a new trace', () => {
  it('says which argument or mode changed', () => {
    const ones = (options) => ft.ones([2, 3], options);
    const usual = (fn) => fn(ones(), { rows: 1 });
    const withX = (x) => (fn) => fn(x, { rows: 1 });
    for (const [second, reason] of [
      [withX(ft.ones([2, 4])), 'args[0].shape was [2, 3], and is now [2, 4]'],
      [withX(ft.ones([3]).expand([2, 3])), 'args[0].strides was [3, 1], and is now [0, 1]'],
      [withX(ones({ dtype: 'float16' })), 'args[0].dtype was float32, and is now float16'],
      [(fn) => fn(ones(), { rows: 2 }), /^args\[1\]\.rows was 1, and is now 2; in matmul at /],
      [(fn) => ft.autocast('float16', () => usual(fn)), 'autocast was off, and is now float16'],
    ])
      assert[reason instanceof RegExp ? 'match' : 'equal'](
        reasonFor((x, { rows }) => x.narrow(0, 0, rows).matmul(x.transpose(0, 1)), usual, second),
        reason,
      );
  });

  it('says which setting changed, or else which op and at which line', () => {
    for (const [change, reason] of [
      [({ layer }) => layer.eval(), /^Dropout\.training was true, and is now false$/],
      [
        (state) => (state.x = ft.ones([3])),
        /^in mul at .*retraces.test.mjs:\d+:\d+, x was .* \[2\] .*, and is now .* \[3\] /,
      ],
      [(state) => (state.by = 3), /^in mul at .*, y was 2, and is now 3$/],
      [(state) => (state.op = 'sin'), /^it now reaches sin at .*, and not exp at /],
      [(state) => (state.op = 'detach'), /^it now reaches the end of a graph, and not exp at /],
    ]) {
      const state = { layer: new ft.nn.Dropout(0.5), x: ft.ones([2]), by: 2, op: 'exp' };
      const fn = () => state.layer.forward(state.x.mul(state.by))[state.op]();
      const second = (compiled) => (change(state), compiled());
      assert.match(
        reasonFor(fn, (compiled) => compiled(), second),
        reason,
      );
    }
  });

  it('is explained by a module too, which keeps only the latest reasons', () => {
    const module = ft.compile(new ft.nn.LayerNorm(2));
    for (let rows = 1; rows <= 50; rows++) module.forward(ft.ones([rows, 2]));
    assert.equal(module.retraceReasons.length, 32);
    assert.equal(module.retraceReasons.at(-1), 'args[0].shape was [49, 2], and is now [50, 2]');
  });
});

describe('many traces', () => {
  const upTo = (count) => Array.from({ length: count }, (_, i) => i + 1);
  const scale = (x, by) => x.mul(by);

  it('warn once, with the reason', () => {
    const spread = (x, length) => x.expand([length]).neg();
    const compiled = ft.compile(spread);
    const warnings = warningsOf(() => upTo(30).forEach((n) => compiled(ft.ones([1]), n)));
    assert.equal(warnings.length, 1);
    assert.match(
      warnings[0],
      /^compiled spread keeps being traced .* args\[1\] was 7, and is now 8/,
    );
  });

  it('do not warn of new lengths, with a few modes for each', () => {
    const compiled = ft.compile(scale);
    const call = (length, dtype) => compiled(ft.ones([length], { dtype }), length);
    const warnings = warningsOf(() =>
      upTo(200).forEach((length) => (call(length), call(length, 'float16'))),
    );
    assert.deepEqual([warnings, compiled.stats.traces], [[], 400]);
  });

  it('warn of lengths that come back after their traces were dropped', () => {
    const compiled = ft.compile(scale);
    const sweep = () => upTo(140).forEach((length) => compiled(ft.ones([length]), 2));
    assert.deepEqual(warningsOf(sweep), []);
    const warnings = warningsOf(sweep);
    assert.equal(warnings.length, 1);
    assert.match(warnings[0], /only the last 128 are kept/);
  });

  it('warn of a function with a break whose ops keep changing, and not of one whose numbers do', () => {
    const repeat = (x) => upTo(x.item()).reduce((total) => total.add(x), x);
    const [changing, steady] = [repeat, (x) => x.mul(x.item())].map((fn) => {
      const compiled = ft.compile(fn);
      return warningsOf(() => upTo(20).forEach((count) => compiled(ft.tensor(count))));
    });
    assert.deepEqual([changing.length, steady], [1, []]);
    assert.match(changing[0], /^compiled repeat keeps being traced again.* it now reaches add at/);
  });

  it('warn of new lengths without dynamic', () => {
    const compiled = ft.compile(scale, { dynamic: false });
    const warnings = warningsOf(() => upTo(9).forEach((length) => compiled(ft.ones([length]), 2)));
    assert.equal(warnings.length, 1);
    assert.match(warnings[0], /dynamic: false/);
  });
});
