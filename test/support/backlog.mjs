// `inBackground` on a GPU, which queues the kernels of a long call over several turns of the event loop.
import assert from 'node:assert/strict';
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from 'flashtrace';
import { collect } from '../../dist/backend/collector.js';
import { launch } from '../../dist/backend/launch.js';
import { viewOf } from '../../dist/backend/view.js';
import { copy } from '../../dist/ops/shared/elementwise.js';

export function backlog(device) {
  /** Lets the time pass in which kernels are queued at once. */
  const linger = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3);
  const counted = (x, times) => Array.from({ length: times }).reduce((y) => y.add(1), x);

  it('lets the event loop turn between launches', async () => {
    const x = ft.zeros([4], { device });
    let [turns, result] = [0];
    const count = () => (linger(), counted(x, 10000));
    ft.inBackground(() => ft.scope(count)).then((y) => (result = y));
    for (; !result; await nextTurn()) turns++;
    assert.ok(turns > 3, `${turns} turns`);
    assert.deepEqual(result.toArray(), [10000, 10000, 10000, 10000]);
  });

  it('keeps the order of uploads, reads, changes and other calls', async () => {
    const x = ft.ones([4], { device });
    const values = Float32Array.of(2);
    const first = ft.inBackground(() => {
      x.add_(1);
      linger();
      const sum = x.add_(1).sum().item();
      x.mul_(ft.tensor(values, { device }));
      values[0] = 100;
      return sum;
    });
    const second = ft.inBackground(() => (linger(), x.add_(1).max()));
    x.mul_(10);
    assert.deepEqual([x.min().item(), await first, (await second).item()], [70, 12, 7]);
  });

  it('frees what it held, and gives a refused launch to its own caller alone', async () => {
    const x = ft.ones([4], { device });
    collect(true); // Otherwise what earlier tests left could be freed between the two counts.
    const before = ft.memoryStats(device).allocatedBytes;
    const failing = ft.inBackground(() =>
      ft.scope(() => {
        linger();
        counted(x, 3);
        launch(device, [copy({ ...viewOf(x), offset: 1 }, 0)]);
      }),
    );
    assert.equal(
      ft.scope(() => x.sum().item()),
      4,
    );
    await assert.rejects(failing, { name: 'FlashtraceError' });
    assert.equal(ft.memoryStats(device).allocatedBytes, before);
  });
}
