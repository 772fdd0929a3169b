import assert from 'node:assert/strict';
import { createRequire } from 'node:module';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { planOf } from '../support/fusion.mjs';

const { pack } = createRequire(import.meta.url)('../../dist/memory/packing.js');

const ROWS = fc.array(fc.tuple(fc.nat(2000), fc.nat(70), fc.nat(40)), { size: 'medium' });
const tenant = (bytes, first, span) => ({ bytes, first, last: first + span, offset: 0 });
const clash = (a, b) =>
  a.first <= b.last &&
  b.first <= a.last &&
  Math.max(a.offset, b.offset) < Math.min(a.offset + a.bytes, b.offset + b.bytes);

describe('the memory plan', () => {
  it('gives each buffer, largest first, the lowest offset that is free for its life', () => {
    const property = fc.property(ROWS, (rows) => {
      const [packed, plain] = [0, 1].map(() => rows.map((row) => tenant(...row)));
      const placed = [];
      for (const next of plain.toSorted((a, b) => b.bytes - a.bytes)) {
        while (placed.some((other) => clash(next, other))) next.offset += 512;
        placed.push(next);
      }
      assert.equal(pack(packed), Math.max(0, ...plain.map(({ offset, bytes }) => offset + bytes)));
      assert.deepEqual(packed, plain);
    });
    fc.assert(property, { seed: 1, numRuns: 100 });
  });

  it('keeps buffers apart where there are too many gaps to search', () => {
    const property = fc.property(ROWS, fc.nat(3), (rows, steps) => {
      const packed = rows.map((row) => tenant(...row));
      const size = pack(packed, steps);
      for (const a of packed)
        assert.ok(a.offset + a.bytes <= size && packed.every((b) => a === b || !clash(a, b)));
    });
    fc.assert(property, { seed: 1, numRuns: 100 });
  });
});

// Processor time, which other processes do not add to. For ten times the ops, quadratic work takes a
// hundred times as long.
describe('the time to compile', () => {
  function assertNearLinear(run, size) {
    const timeOf = (n) => {
      const before = process.cpuUsage();
      run(n);
      const { user, system } = process.cpuUsage(before);
      return user + system;
    };
    const small = timeOf(size) + timeOf(size);
    const ratio = timeOf(10 * size) / (small / 2);
    assert.ok(ratio < 30, `ten times the ops took ${ratio.toFixed(1)} times as long`);
  }

  it('is near-linear for 60,000 buffers that are all alive at once', () => {
    assertNearLinear((n) => {
      const nested = Array.from({ length: n }, (_, i) => tenant(512 << (i % 3), i, 2 * (n - i)));
      assert.equal(pack(nested), (n / 3) * 7 * 512);
    }, 6000);
  });

  it("is near-linear for a loop and its backward pass, with a GPU's passes", () => {
    const w = ft.randn([8, 8], { requiresGrad: true });
    const loop = (x, n) => {
      const total = x.clone();
      for (let i = 0; i < n; i++) total.add_((x = ft.gelu(x).matmul(w)).detach());
      return [total, ft.grad(x.sum(), [w])];
    };
    assertNearLinear((n) => planOf(() => ft.compile(loop)(ft.ones([4, 8]), n)), 60);
  });
});
