import assert from 'node:assert/strict';
import fc from 'fast-check';
import { divisorOf } from '../../dist/ir/emitter.js';

describe('a divisor of generated code', () => {
  const quotient = (whole, [, multiplier, shift]) =>
    (Number((BigInt(whole) * BigInt(multiplier)) >> 32n) + whole) >>> shift;

  it('gives the quotient of every number under 2^31, at each edge of a multiple', () => {
    const below = fc.integer({ min: 0, max: 2 ** 31 - 1 });
    const sizes = fc.tuple(below, fc.nat(30)).map(([size, shift]) => Math.max(size >> shift, 1));
    const property = fc.property(sizes, below, (size, near) => {
      const multiple = near - (near % size);
      for (const whole of [near, multiple, Math.max(multiple - 1, 0), 2 ** 31 - 1])
        assert.equal(quotient(whole, divisorOf(size)), Math.floor(whole / size));
    });
    fc.assert(property, { seed: 1, numRuns: 2000 });
  });
});
