import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { outcomeOf } from '../support/fusable-programs.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';
import { kernelsOf } from './support.mjs';

const LARGE = [256, 256];
const seedsTo = (count) => Array.from({ length: count }, (_, i) => i + 1);

function assertKeepsBits(fn, makeArguments) {
  const [expected, actual] = [fn, ft.compile(fn)].map((run) => {
    const args = makeArguments();
    return [run(...args), args].flat();
  });
  expected.forEach((tensor, i) => assertSame(actual[i], tensor, `result ${i}`));
}

describe('fusion on the CPU', () => {
  it("joins pointwise ops and ops' bodies, on tensors that are large enough", () => {
    const chain = (x, gain) => ft.softplus(x.mul(gain).to('bfloat16')).add(1).softmax();
    assert.deepEqual(kernelsOf(chain, ft.ones(LARGE), ft.ones([256])), [
      'mul+cast+softplus+add',
      'softmax',
    ]);
    assert.equal(kernelsOf(chain, ft.ones([4, 256]), ft.ones([256])).length, 5);
  });

  it('leaves a transposed tensor to the kernels that move it in squares', () => {
    const chain = (x) => x.transpose(0, 1).add(x).neg();
    assert.deepEqual(kernelsOf(chain, ft.ones(LARGE)), ['add', 'neg']);
  });

  it('reports an integer fault before a later op writes its result', () => {
    const [counts, zeros] = [ft.ones, ft.zeros].map((make) => make(LARGE, { dtype: 'int32' }));
    const step = ft.compile((state, by) => void state.copy_(state.floorDiv(by)));
    assert.throws(() => step(counts, zeros), /divisor must be other than 0/);
    assert.equal(counts.sum().item(), counts.numel());
  });

  it("keeps eager mode's bits in random programs, gradients too", () => {
    for (const [shape, smooth, seeds] of [
      [[3, 171, 129], false, 30],
      [[2, 32, 1030], false, 12],
      [[2, 110, 300], true, 6],
    ]) {
      ft.scope(() => {
        const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) =>
          outcomeOf(seedsTo(seeds), smooth, shape, 'cpu', wrap).flat(),
        );
        expected.forEach((tensor, i) => assertSame(actual[i], tensor, `[${shape}], result ${i}`));
      });
    }
  });

  it('rounds between ops as each dtype does', () => {
    for (const dtype of ['float16', 'bfloat16', 'bool']) {
      const chain = (x) => x.mul(1e5).to(dtype).to('float32').div(3);
      assert.equal(kernelsOf(chain, ft.ones(LARGE)).length, 1);
      assertKeepsBits(chain, () => [ft.relu(sampler('cpu', 1)(LARGE))]);
    }
  });

  it('reads the old values of the tensors that it changes', () => {
    const exchange = (x, y) => {
      const before = x.mul(1);
      x.copy_(y.add(x));
      y.copy_(before.sub(y));
      return before.mul(x);
    };
    assert.equal(kernelsOf(exchange, ft.ones(LARGE), ft.ones(LARGE)).length, 1);
    assertKeepsBits(exchange, () => [1, 2].map((seed) => sampler('cpu', seed)(LARGE)));
  });
});
