// Programs in which a pointwise kernel rounds its results to float8 itself.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { assertSame, relativeError } from './numbers.mjs';

const { linear } = ft;

/** Each has a forward pass, whose first result is differentiated, and the kernels that are to round. */
export const ROUNDINGS = {
  'a SwiGLU': [
    ({ x, w, v, down }) => [linear(ft.silu(linear(x, w)).mul(linear(x, v)), down)],
    ['silu+mul+float8Blocks', 'mul+mul+siluBackward+float8Blocks+float8Blocks'],
  ],
  'a result that is also returned': [
    ({ x, w, byRow }) => {
      const scaled = x.mul(byRow).to('bfloat16');
      return [linear(scaled, w), scaled];
    },
    ['mul+cast+float8Blocks'],
  ],
  'a float32 weight that is masked': [
    ({ x, w, v }) => {
      const mask = v.gt(0);
      return [linear(x, ft.where(mask, w, 0)), mask];
    },
    ['gt+where+float8Blocks'],
  ],
  'an input that is not aligned': [({ odd, w }) => [linear(odd.neg(), w)], ['neg+float8Blocks']],
};

export function roundingStep(name, [rows, width], device) {
  ft.manualSeed(rows);
  const draw = (...shape) => ft.randn(shape, { device }).div(4);
  const [w, v, down] = [0, 1, 2].map(() =>
    Object.assign(draw(width, width), { requiresGrad: true }),
  );
  const odd = draw(rows * width + 1)
    .to('bfloat16')
    .narrow(0, 1, rows * width)
    .view([rows, width]);
  const operands = { w, v, down, odd, x: draw(rows, width), byRow: draw(rows, 1) };
  return () => {
    const results = ft.autocast('float8_e4m3', () => ROUNDINGS[name][0](operands));
    for (const weight of [w, v, down]) weight.grad = null;
    results[0].backward(results[0].detach());
    return [...results, ...[w, v, down].flatMap((weight) => weight.grad ?? [])];
  };
}

export function assertRoundingAgrees(name, sizes, device) {
  const step = roundingStep(name, sizes, device);
  const expected = step();
  // A compiled product writes a weight's float32 gradient without eager mode's rounding to bfloat16.
  const rounded = (x) => (x.dtype === 'float32' ? x.to('bfloat16') : x);
  ft.compile(step)().forEach((actual, i) => assertSame(rounded(actual), rounded(expected[i])));
  const kernels = ft.explain(step)().kernelsPerGraph.flat();
  for (const kernel of ROUNDINGS[name][1]) assert.ok(kernels.includes(kernel), `${kernels}`);
}

export function lossStep([rows, classes], device) {
  ft.manualSeed(rows);
  const [x, w] = [rows, classes].map((size) => ft.randn([size, 256], { device }).div(4));
  const drawn = ft.randint(-1, classes, [rows], { device });
  const targets = drawn.maskedFill(drawn.lt(20), -100);
  x.requiresGrad = w.requiresGrad = true;
  return () =>
    ft.grad(
      ft.autocast('float8_e4m3', () => ft.crossEntropy(linear(x, w), targets)),
      [x, w],
    );
}

/** The fused kernel has another exponential, so a few of its codes may be the next ones. */
export function assertLossAgrees(sizes, device) {
  const step = lossStep(sizes, device);
  const expected = step();
  ft.compile(step)().forEach((grad, i) => assert.ok(relativeError(grad, expected[i]) < 2 ** -7));
  const kernels = ft.explain(step)().kernelsPerGraph.flat();
  assert.ok(kernels.includes('crossEntropyBackward+float8Blocks'), `${kernels}`);
}

/** A layer on the norm of a residual sum in `dtype`, forward and backward. */
export function normStep(norm, [rows, width], dtype, device) {
  ft.manualSeed(rows);
  const draw = (...shape) => ft.randn(shape, { dtype, device });
  const [x, y, weight, w] = [draw(rows, width), draw(rows, width), draw(width), draw(width, width)];
  x.requiresGrad = w.requiresGrad = true;
  return () => {
    const sum = x.add(y).add_(0.5);
    const out = ft.autocast('float8_e4m3', () => linear(ft[norm](sum, width, { weight }), w));
    return [out, sum, ...ft.grad(out, [x, w], { gradOutputs: y.to(out.dtype) })];
  };
}

export const roundsNorm = (kernels) => kernels.some((name) => /Norm\b.*\+float8Blocks/.test(name));

/** The statistics are summed in another order, so a few codes may be the next ones. */
export function assertNormAgrees(norm, sizes, device) {
  const step = normStep(norm, sizes, 'bfloat16', device);
  const expected = step();
  ft.compile(step)().forEach((x, i) => assert.ok(relativeError(x, expected[i]) < 2 ** -8));
  assert.ok(roundsNorm(ft.explain(step)().kernelsPerGraph.flat()));
}
