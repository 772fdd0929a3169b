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
    const shared = ones();
    const usual = (fn) => fn(ones(), { mask: [ones()], by: 1 });
    const withX = (x) => (fn) => fn(x, { mask: [shared], by: 1 });
    for (const [second, reason] of [
      [withX(ft.ones([2, 4])), 'args[0].shape was [2, 3], and is now [2, 4]'],
      [withX(ft.ones([3]).expand([2, 3])), 'args[0].strides was [3, 1], and is now [0, 1]'],
      [withX(ones({ dtype: 'int32' })), 'args[0].dtype was float32, and is now int32'],
      [withX(ones({ requiresGrad: true })), 'args[0].requiresGrad was false, and is now true'],
      [withX(shared), /^the memory of args\[1\]\.mask\[0\] was .* now that of args\[0\]/],
      [(fn) => fn(ones(), { mask: [ones()], by: '1' }), 'args[1].by was 1, and is now "1"'],
      [(fn) => fn(ones(), { mask: [ones()] }), 'args[1].by was 1, and is now absent'],
      [(fn) => fn(ones(), { by: 1, mask: [ones()] }), /order of an argument's keys/],
      [(fn) => ft.noGrad(() => usual(fn)), 'grad mode was on, and is now off'],
      [(fn) => ft.autocast('float16', () => usual(fn)), 'autocast was off, and is now float16'],
    ])
      assert[reason instanceof RegExp ? 'match' : 'equal'](
        reasonFor((x) => x.neg(), usual, second),
        reason,
      );
  });

  it('says which captured tensor or setting changed', () => {
    for (const [change, reason] of [
      [({ layer }) => layer.to('bfloat16'), /^a captured float32 tensor \[2\] on cpu has moved/],
      [({ layer }) => (layer.bias.requiresGrad = false), /^requiresGrad of a .* is now false$/],
      [({ layer }) => layer.eval(), /^Linear\.training was true, and is now false$/],
      [({ optimizer }) => (optimizer.lr = 2), /^an optimizer.s lr was 1, and is now 2$/],
      [({ layer }) => (layer.bias.grad = ft.ones([2])), /^the grad of a .* was null, and is now a/],
    ]) {
      const layer = new ft.nn.Linear(1, 2);
      const optimizer = new ft.optim.SGD(layer.parameters(), { lr: 1 });
      const fn = () => [layer.bias.mul(optimizer.lr), layer.training, layer.bias.grad];
      const second = (compiled) => (change({ layer, optimizer }), compiled());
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
    const compiled = ft.compile(scale);
    const warnings = warningsOf(() => upTo(30).forEach((by) => compiled(ft.ones([1]), by)));
    assert.equal(warnings.length, 1);
    assert.match(
      warnings[0],
      /^compiled scale keeps being traced .* args\[1\] was 7, and is now 8/,
    );
  });

  it('do not warn of new lengths, with a few modes for each', () => {
    const compiled = ft.compile(scale);
    const call = (length) => compiled(ft.ones([length]), length);
    const warnings = warningsOf(() =>
      upTo(200).forEach((length) => (call(length), ft.noGrad(() => call(length)))),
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
    assert.match(changing[0], /^compiled repeat keeps compiling new graphs/);
  });

  it('warn of new lengths without dynamic', () => {
    const compiled = ft.compile(scale, { dynamic: false });
    const warnings = warningsOf(() => upTo(9).forEach((length) => compiled(ft.ones([length]), 2)));
    assert.equal(warnings.length, 1);
    assert.match(warnings[0], /dynamic: false/);
  });
});
