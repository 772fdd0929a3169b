import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';

onEachDevice('capture', (device) => {
  const vector = (...values) => ft.tensor(values, { device });

  it('replays on new values without the body, and counts its writes', () => {
    const [x, total] = [vector(1, 2), vector(0, 0)];
    let calls = 0;
    const step = ft.compile((input) => {
      calls += 1;
      return total.add_(input).mul(vector(10, 100));
    });
    const captured = ft.capture(step, x);
    assert.deepEqual(captured.result.toArray(), [10, 200]);
    for (let turn = 1; turn <= 20; turn++) {
      const versions = [total.version, captured.result.version];
      const unwritten = x.copy_(vector(1, 0)).version;
      assert.equal(captured.replay(), true);
      assert.deepEqual(captured.result.toArray(), [10 + 10 * turn, 200]);
      assert.notEqual(total.version, versions[0]);
      assert.notEqual(captured.result.version, versions[1]);
      assert.equal(x.version, unwritten);
    }
    assert.equal(calls, 1);
  });

  it('keeps its own numbers and memory between other calls of the function', () => {
    const scaled = ft.compile((x, by) => x.mul(by).add(1));
    for (const by of [1, 2]) scaled(vector(1), by);
    const x = vector(1);
    const captured = ft.capture(scaled, x, 3);
    const other = scaled(vector(5), 4);
    x.fill_(2);
    assert.equal(captured.replay(), true);
    assert.deepEqual([captured.result.item(), other.item()], [7, 21]);
  });

  it('draws what eager calls would', () => {
    const draw = () => ft.rand([4], { device });
    ft.manualSeed(1);
    const expected = [draw(), draw(), draw()].map((x) => x.toArray());
    ft.manualSeed(1);
    const captured = ft.capture(ft.compile(draw));
    const again = () => captured.replay() && captured.result.toArray();
    assert.deepEqual([captured.result.toArray(), again(), again()], expected);
  });

  it('launches nothing where a replay would not do what the call did', () => {
    const twice = ft.defineOp({
      name: `twiceOn${device.replace(':', '')}`,
      schema: { x: 'tensor' },
      meta: ({ x }) => ({ shape: x.shape, dtype: x.dtype }),
      kernels: { [device.split(':')[0]]: ({ x }, out) => void out.copy_(x.mul(2)) },
    });
    const plain = (x) => x.add(1);
    const cases = {
      'a break': [(x) => x.add(x.item())],
      'a TypeScript kernel': [(x) => twice({ x }).add(1)],
      'a freed input': [plain, ({ x }) => x.dispose()],
      'another setting': [plain, () => ft.setDeterministic(true)],
      'a disposed capture': [plain, ({ captured }) => captured.dispose()],
      'a dropped trace': [
        plain,
        ({ step }) => Array.from({ length: 128 }, (_, i) => step(ft.ones([i + 2], { device }))),
      ],
    };
    for (const [name, [fn, change]] of Object.entries(cases)) {
      const [x, step] = [vector(1), ft.compile(fn)];
      const captured = ft.capture(step, x);
      const before = captured.result.item();
      x.fill_(7);
      try {
        change?.({ x, step, captured });
        assert.equal(captured.replay(), false, name);
      } finally {
        ft.setDeterministic(false);
      }
      assert.equal(captured.result.item(), before, name);
    }
  });

  it('holds what the call made until it is disposed of', () => {
    const [x, step] = [vector(1), ft.compile((a) => a.add(ft.ones([2 ** 16], { device })))];
    ft.scope(() => void step(x));
    const allocated = () => ft.memoryStats(device).allocatedBytes;
    const captured = ft.capture(step, x);
    captured.result.dispose();
    assert.equal(captured.replay(), true);
    const held = allocated();
    captured.dispose();
    assert.ok(held - allocated() >= 4 * 2 ** 16);
  });

  it('refuses a function that is not compiled, and use within one that is', () => {
    assert.throws(() => ft.capture(() => 1), /compiled must be a function from ft.compile/);
    const inner = ft.compile((x) => x.add(1));
    const captured = ft.capture(inner, vector(1));
    for (const body of [() => ft.capture(inner, vector(1)), () => captured.replay()])
      assert.throws(ft.compile(body), /outside any compiled or checkpointed function/);
  });
});
