import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import {
  DIFFERENTIABLE,
  DIFFERENTIABLE_OUTPUTS,
  examplesOf,
  tensorsIn,
} from '../support/examples.mjs';
import { assertNear, checkHigherDerivatives, gradientOf, like } from '../support/higher-order.mjs';
import { sampler } from '../support/tensors.mjs';

const floatsIn = (value) => tensorsIn(value).filter(({ dtype }) => dtype === 'float32');
const WRAPS = { eager: (fn) => fn, compiled: (fn) => ft.compile(fn, { fullgraph: true }) };

/** The op as a function of its floating arguments. */
function functionOf(name, args) {
  const floats = floatsIn(args);
  return (...xs) => {
    const swap = (value) =>
      Array.isArray(value) ? value.map(swap) : (xs[floats.indexOf(value)] ?? value);
    const given = Object.entries(args).map(([key, value]) => [key, swap(value)]);
    const results = floatsIn(ft.ops[name](Object.fromEntries(given)));
    return results.slice(0, DIFFERENTIABLE_OUTPUTS[name]).map((x) => x.to(xs[0].device));
  };
}

onEachDevice('higher derivatives', (device) => {
  for (const name of Object.keys(DIFFERENTIABLE)) {
    it(`of ${name} match finite differences`, () => {
      for (const args of examplesOf(name, device))
        ft.scope(() => checkHigherDerivatives(functionOf(name, args), floatsIn(args), name));
    });
  }

  const sample = () =>
    [[4, 6], [6, 6], [6]].map((shape, i) => sampler(device, i + 1)(shape, { low: -1, high: 1 }));
  const layer = (x, weight, gain) => ft.gelu(ft.rmsNorm(ft.linear(x, weight), 6, { weight: gain }));

  it('follow changes in place, and reach the third order', () => {
    const changed = (x, ...rest) => [layer(x.mul(2).mul_(x).add_(x), ...rest)];
    checkHigherDerivatives(changed, sample(), 'in place');
    checkHigherDerivatives(
      gradientOf((...xs) => [layer(...xs)], true),
      sample(),
      'a gradient',
    );
  });

  it('are the same compiled, through checkpoint, and across a compiled call', () => {
    const stepWith =
      (inner) =>
      (...xs) => {
        const fn = (...given) => [inner(...given)];
        const [[output], [tangent]] = ft.jvp(fn, xs, directions);
        const penalty = gradientOf(
          fn,
          true,
        )(...xs)[0]
          .pow(2)
          .sum();
        return ft.grad(output.mul(tangent).sum().add(penalty), xs);
      };
    const xs = sample().map((x) => Object.assign(x, { requiresGrad: true }));
    const directions = like(xs, 1);
    const expected = stepWith(layer)(...xs);
    const checkpointed = (...given) => ft.checkpoint(layer, ...given);
    for (const [label, step] of Object.entries({
      compiled: ft.compile(stepWith(layer)),
      checkpoint: stepWith(checkpointed),
      both: ft.compile(stepWith(checkpointed)),
      across: stepWith(ft.compile(layer)),
    }))
      for (let i = 0; i < 3; i++) assertNear(step(...xs), expected, label, 2 ** -16);
  });
});

for (const [title, wrap] of Object.entries(WRAPS)) {
  describe(`derivatives of one's own, ${title}`, () => {
    const leaf = (values) => ft.tensor(values, { requiresGrad: true });
    /** A compiled function's later calls take other paths than its first. */
    const gives = (fn, expected) => {
      const wrapped = wrap(fn);
      for (let i = 0; i < 3; i++)
        assert.deepEqual(JSON.parse(JSON.stringify(wrapped(leaf([1, 2])))), expected);
    };
    const cube = ft.customGradient(
      (x, factor) => x.pow(3).mul(factor),
      (grad, [x, factor]) =>
        grad
          .mul(x)
          .mul(x)
          .mul(3 * factor),
    );

    it('enableGrad records within noGrad', () => {
      gives((x) => ft.noGrad(() => ft.enableGrad(() => ft.grad(x.mul(x).sum(), x))), [[2, 4]]);
    });

    it('backward with createGraph leaves a gradient that has a history', () => {
      gives(
        (x) => {
          x.pow(3).sum().backward(null, { createGraph: true });
          const first = x.grad;
          first.sum().backward();
          return [first, x.grad];
        },
        [
          [3, 12],
          [9, 24],
        ],
      );
    });

    it('jvp nests, follows inner gradients, and keeps no history that leads nowhere', () => {
      const slope = (fn) => (x) => ft.jvp(fn, x, ft.onesLike(x))[1];
      gives(slope(slope((x) => x.pow(3))), [6, 12]);
      gives(
        slope((x) => ft.grad(x.pow(3).sum(), x)[0]),
        [6, 12],
      );
      gives(
        slope((x) => x.detach().mul(2)),
        [0, 0],
      );
      gives((x) => ft.noGrad(() => slope((y) => y.mul(y).mul(x))(x)), [2, 8]);
      gives(
        (x) => ft.jvp((y) => y.exp(), x.detach(), x.detach()).map((y) => y.requiresGrad),
        [false, false],
      );
      gives((x) => ft.grad(ft.jvp((y) => y.mul(y), x.detach(), x)[1].sum(), x), [[2, 4]]);
    });

    it('hooks see whole gradients in order, may replace them, and keep what they make', () => {
      gives(
        (x) => {
          const [seen, y] = [[], x.mul(2)];
          y.registerHook((grad) => seen.push(grad, grad.sum()));
          y.registerHook((grad) => grad.mul(10));
          y.registerHook((grad) => grad.mul(0)).remove();
          x.registerHook((grad) => void grad.add_(1));
          y.mul(y).add(y).sum().backward();
          return [seen, x.grad];
        },
        [
          [[5, 9], 14],
          [101, 181],
        ],
      );
    });

    it('a hook is called once for an input of grad, and after passes that had none', () => {
      const step = wrap((x, hook) => {
        const y = x.mul(2);
        if (hook) y.registerHook(hook);
        return ft.grad(y.sum(), [x, y]);
      });
      for (const factor of [1, 1, 3, 5, 1]) {
        const grads = step(leaf([1]), factor === 1 ? undefined : (grad) => grad.mul(factor));
        assert.deepEqual(
          grads.map((grad) => grad.item()),
          [2 * factor, factor],
        );
      }
    });

    it('customGradient replaces a derivative, and has higher ones', () => {
      const through = ft.customGradient(
        (x) => x.sign(),
        (grad) => grad,
      );
      gives(
        (x) => [through(x), ...ft.grad(through(x).mul(x).sum(), x)],
        [
          [1, 1],
          [2, 3],
        ],
      );
      gives(
        (x) => ft.jvp((y) => cube(y, 2), x, ft.onesLike(x)),
        [
          [2, 16],
          [6, 24],
        ],
      );
      const first = (x) => ft.grad(cube(x, 1).sum(), x, { createGraph: true })[0];
      gives((x) => ft.grad(first(x).sum(), x), [[6, 12]]);
      const pair = ft.customGradient(
        (x, y) => [x, y],
        ([a, b], _, [x]) => [b.add(x), a.mul(-1)],
      );
      gives((x) => ft.grad(pair(x, x.mul(4))[0].sum(), x), [[-3, -2]]);
    });
  });
}

describe('a derivative that would be lost', () => {
  const x = () => ft.tensor([1, 2], { requiresGrad: true });
  const identity = (y) => y;

  it('is an error', () => {
    const onHost = ft.customGradient(identity, (grad) => ft.tensor(grad.toArray()));
    assertFails(() => ft.jvp(onHost, x(), x()), 'AUTOGRAD', /customGradient's backward cannot/);
    const weight = x();
    const capturing = ft.customGradient((y) => y.mul(weight), identity);
    assertFails(() => capturing(x()), 'AUTOGRAD', /is not an argument/);
    assertFails(() => capturing([x()]), 'AUTOGRAD', /argument 1 must be free of/);
    const short = ft.customGradient((a, b) => a.add(b), identity);
    assertFails(() => short(x(), x()).sum().backward(), 'INVALID_ARGUMENT', /each of the 2/);
    assertFails(() => ft.ones([]).registerHook(identity), 'AUTOGRAD', /requiresGrad/);
    weight.registerHook((grad) => grad.sum());
    assertFails(() => weight.sum().backward(), 'SHAPE_MISMATCH', /hook: the result/);
    assertFails(() => ft.jvp(identity, x(), ft.ones([1])), 'SHAPE_MISMATCH', /tangents\[0\]/);
  });
});
