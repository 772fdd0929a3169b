import assert from 'node:assert/strict';
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails, failure } from '../support/errors.mjs';

const assertDisposed = (tensor) => assertFails(() => tensor.clone(), 'DISPOSED', /keep\(\)/);

onEachDevice('lifetimes', (device) => {
  const make = (value = 1) => ft.full([1], value, { device });

  it('dispose drops one handle, and may be repeated', () => {
    const x = make(4);
    const view = x.view([]);
    x.dispose();
    x.dispose();
    x[Symbol.dispose]();
    assertDisposed(x);
    make(5);
    assert.equal(view.item(), 4);
  });

  it('a large scope frees what nothing reaches, and keeps what a variable or a derivative does', () => {
    const [count, layers] = [2 ** 23, 48];
    const gain = ft.ones([1], { device, requiresGrad: true });
    const before = ft.memoryStats(device).allocatedBytes;
    const stashed = ft.scope(() => {
      const seen = [];
      let x = ft.ones([count], { device }).mul(gain).square();
      for (let layer = 0; layer < layers; layer++) {
        x = x.add(1);
        if (layer % 24 === 0) seen.push(x.narrow(0, 5, 1));
      }
      const held = ft.memoryStats(device).allocatedBytes - before;
      assert.ok(held < (layers / 2) * 4 * count, `${held} bytes`);
      x.mean().backward();
      assert.deepEqual(
        [...seen, gain.grad].map((each) => each.item()),
        [2, 26, 2],
      );
      return () => seen[0];
    });
    assertDisposed(stashed());
    assert.ok(ft.memoryStats(device).allocatedBytes - before < 1024);
  });

  it('a pending read outlives its tensor', async () => {
    const reads = [1, 2, 3, 4, 5, 6].map(
      (value) => ft.scope(() => [ft.full([50_000], value, { device }).data()])[0],
    );
    (await Promise.all(reads)).forEach((data, i) =>
      assert.deepEqual(data, new Float32Array(50_000).fill(i + 1)),
    );
    const x = make();
    x.dispose();
    await assert.rejects(x.data(), failure('DISPOSED'));
  });

  it('scope frees all but what is returned, at any depth, or kept', () => {
    const outer = make(9);
    let dropped, kept;
    const { list, map, holder } = ft.scope(() => {
      [dropped, kept] = [outer.add(1), ft.keep(make(4))];
      const result = { list: [[make(1)]], map: new Map([['key', new Set([make(2)])]]) };
      return Object.assign(result, {
        holder: new (class {
          field = make(3);
        })(),
        cycle: result,
      });
    });
    assertDisposed(dropped);
    assert.deepEqual(
      ft.cat([list[0][0], ...map.get('key'), holder.field, kept, outer]).toArray(),
      [1, 2, 3, 4, 9],
    );
  });

  it('scope hands its result to the enclosing one, and frees all on a throw', () => {
    let inner, thrown;
    ft.scope(() => assert.equal((inner = ft.scope(make)).item(), 1));
    assert.throws(() => ft.scope(() => ((thrown = make()), assert.fail('inside'))), /inside/);
    [inner, thrown].forEach(assertDisposed);
  });

  it('scope spares parameters, buffers, gradients, optimizer state and histories', () => {
    let weight, buffer, optimizer;
    const loss = ft.scope(() => {
      [weight, buffer] = [new ft.nn.Parameter(make(1)), new ft.nn.Buffer(make(2))];
      optimizer = new ft.optim.SGD([weight], { lr: 1, momentum: 0.5 });
      weight.mul(buffer).backward();
      optimizer.step();
      return weight.mul(make(3));
    });
    loss.backward();
    optimizer.step();
    assert.deepEqual(ft.cat([buffer, weight.grad, weight]).toArray(), [2, 5, 1 - 2 - (1 + 5)]);
  });

  it('asynchronous scopes last across await, each on its own', async () => {
    const made = [];
    const run = (value, turns) =>
      ft.scope(async () => {
        let total = make(0);
        for (let i = 0; i < turns; i++) {
          made.push(total);
          await nextTurn();
          total = total.add(value);
        }
        return total;
      });
    const pending = [run(1, 5), run(10, 2)];
    const bystander = make(7);
    assert.deepEqual(ft.cat([...(await Promise.all(pending)), bystander]).toArray(), [5, 20, 7]);
    made.forEach(assertDisposed);
  });

  it('an asynchronous scope frees all on a rejection, and nothing made after its end', async () => {
    let early, late;
    const rejected = ft.scope(async () => {
      early = make();
      late = nextTurn().then(() => make(2));
      throw new Error('inside');
    });
    await assert.rejects(rejected, /inside/);
    assertDisposed(early);
    assert.equal((await late).item(), 2);
  });
});
