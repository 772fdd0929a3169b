import assert from 'node:assert/strict';
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from 'flashtrace';
import { backlog } from '../support/backlog.mjs';
import { onGpu } from '../support/devices.mjs';
import { failure } from '../support/errors.mjs';
import { inChild } from '../support/process.mjs';

describe('inBackground', () => {
  /** Takes many milliseconds, and gives `x` again. */
  const slowly = (x) => {
    const identity = ft.eye(x.shape[0]);
    return Array.from({ length: 12 }).reduce((y) => y.matmul(identity), x);
  };

  it('lets the event loop turn while the kernels run, eager or compiled', async () => {
    const x = ft.randn([512, 512]);
    for (const run of [slowly, ft.compile(slowly)]) {
      let [turns, result] = [0];
      ft.inBackground(() => ft.scope(() => run(x))).then((y) => (result = y));
      for (; !result; await nextTurn()) turns++;
      assert.ok(turns > 20, `${turns} turns`);
      assert.deepEqual(result.dataSync(), x.dataSync());
    }
  });

  it('keeps the order of uploads, reads, changes and other calls', async () => {
    const x = ft.ones([256, 256]);
    const values = Float32Array.of(2);
    const first = ft.inBackground(() => {
      const count = x.sum().item();
      x.copy_(slowly(x).mul(ft.tensor(values)));
      values[0] = 100;
      return count;
    });
    const second = ft.inBackground(() => slowly(x.add_(1)).max());
    x.mul_(10);
    assert.deepEqual([x.min().item(), await first, (await second).item()], [30, 65536, 3]);
  });

  it('frees what it held, and gives a fault to its own caller alone', async () => {
    const x = ft.ones([256, 256]);
    const before = ft.memoryStats().allocatedBytes;
    const failing = ft.inBackground(() =>
      ft.scope(() => void ft.embedding(ft.tensor([256], { dtype: 'int32' }), slowly(x))),
    );
    assert.equal(
      ft.scope(() => x.sum().item()),
      65536,
    );
    await assert.rejects(failing, failure('INDEX_OUT_OF_RANGE'));
    await ft.inBackground(() => ft.scope(() => void slowly(x)));
    assert.ok(ft.memoryStats().allocatedBytes <= before);
    await assert.rejects(
      ft.inBackground(() => (x.add_(1), assert.fail('thrown'))),
      /thrown/,
    );
    assert.equal(x.max().item(), 2);
  });

  it('reuses the memory of temporaries, but not while one is being read', async () => {
    const x = ft.ones([256, 256]);
    const countUp = (from) =>
      Array.from({ length: 50 }).reduce((y) => {
        const next = y.add(1);
        return (y.dispose(), next);
      }, from.clone());
    const before = ft.memoryStats().allocatedBytes;
    ft.resetPeakMemoryStats();
    const last = await ft.inBackground(() => countUp(x));
    assert.ok(ft.memoryStats().peakBytes - before <= 2 * 4 * x.numel());
    assert.deepEqual([last.min().item(), last.max().item()], [51, 51]);

    const reads = await ft.inBackground(() =>
      Array.from({ length: 20 }, (_, i) => ft.scope(() => [countUp(x.mul(i)).data()])[0]),
    );
    for (const [i, values] of (await Promise.all(reads)).entries())
      assert.deepEqual(new Set(values), new Set([i + 50]));
  });

  it('may be running when the process exits', () => {
    const exits = (ft) => {
      const x = ft.randn([512, 512]);
      ft.inBackground(() => x.matmul(x).matmul(x).matmul(x));
      console.log(1);
      process.exit(0);
    };
    assert.equal(inChild(exits), 1);
  });
});

onGpu('inBackground', backlog);
