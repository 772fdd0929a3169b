import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import {
  DIFFERENTIABLE,
  DIFFERENTIABLE_OUTPUTS,
  examplesOf,
  tensorsIn,
  WITHOUT_DERIVATIVE,
} from '../support/examples.mjs';
import { checkGradients } from '../support/gradients.mjs';
import { assertSame, FLOATS, relativeError } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const floatsIn = (value) => tensorsIn(value).filter(({ dtype }) => FLOATS.includes(dtype));
const resultsOf = (name, args) =>
  floatsIn(ft.ops[name](args)).slice(0, DIFFERENTIABLE_OUTPUTS[name]);

function leavesOf(args, isLeaf = () => true) {
  const floats = floatsIn(args);
  floats.forEach((tensor, i) => (tensor.requiresGrad = isLeaf(i)));
  return floats.filter(({ requiresGrad }) => requiresGrad);
}

function gradientsOf(name, args, isLeaf) {
  const leaves = leavesOf(args, isLeaf);
  const outputs = resultsOf(name, args);
  const gradOutputs = outputs.map(({ shape, device }) =>
    sampler(device)(shape, { dtype: 'int32' }).div(8),
  );
  return ft.grad(outputs, leaves, { gradOutputs });
}

const COMPOSITES = {
  'matmul with vectors': [
    [[3], [2, 3, 2]],
    (v, m) => [v.matmul(m), m.transpose(1, 2).matmul(v), v.matmul(v)],
  ],
  'matmul of a stack by a matrix': [
    [
      [2, 2, 3],
      [3, 2],
    ],
    (x, y) => [x.matmul(y)],
  ],
  'reductions over several dims': [
    [[2, 3, 2]],
    (x) => [x.sum([0, 2]), x.mean(), x.mean(1, { keepdim: true })],
  ],
  'softmax along the first dim': [[[3, 2]], (x) => [x.softmax(0), x.logSoftmax(0)]],
  'stack, unbind and reshape': [
    [
      [2, 3],
      [2, 3],
    ],
    (x, y) => [ft.stack([x, y, x], 1).unbind(2)[1].transpose(0, 1).reshape([6])],
  ],
  'layerNorm over two dims': [
    [
      [2, 2, 3],
      [2, 3],
    ],
    (x, weight) => [ft.layerNorm(x, [2, 3], { weight })],
  ],
  mseLoss: [
    [
      [2, 3],
      [2, 3],
    ],
    (x, y) => [ft.mseLoss(x, y)],
  ],
  rotary: [
    [
      [1, 2, 2, 6],
      [2, 2],
      [2, 2],
    ],
    (x, cos, sin) => [false, true].map((interleaved) => ft.rotary(x, cos, sin, { interleaved })),
  ],
  'in-place ops': [
    [[2, 3], [3]],
    (x, y) => [x.clone().mul_(y).add_(x).div_(y.exp()).sub_(y), ft.zerosLike(x).copy_(y)],
  ],
};

onEachDevice('derivatives', (device) => {
  for (const name of Object.keys(DIFFERENTIABLE)) {
    it(`${name} agrees with finite differences`, () => {
      for (const args of examplesOf(name, device, { layout: 'transposed' }))
        checkGradients(() => resultsOf(name, args), leavesOf(args));
    });

    it(`${name} gives each gradient alone as it does with the others`, () => {
      for (const args of examplesOf(name, device))
        gradientsOf(name, args).forEach((grad, place) =>
          assertSame(gradientsOf(name, args, (i) => i === place)[0], grad),
        );
    });

    it(`${name} gives 16-bit gradients near those of float32`, () => {
      for (const [dtype, unit] of [
        ['float16', 2 ** -11],
        ['bfloat16', 2 ** -8],
      ]) {
        const wide = examplesOf(name, device);
        examplesOf(name, device, { dtype }).forEach((args, example) => {
          floatsIn(args).forEach((tensor, i) => floatsIn(wide[example])[i].copy_(tensor));
          const expected = gradientsOf(name, wide[example]);
          gradientsOf(name, args).forEach((grad, i) => {
            assert.equal(grad.dtype, floatsIn(args)[i].dtype);
            assert.ok(relativeError(grad, expected[i]) < 8 * unit, `${dtype} gradient ${i}`);
          });
        });
      }
    });
  }

  // So an op that has a derivative cannot be filed among those that are not checked.
  it('are absent from all the other ops', () => {
    for (const name of Object.keys(WITHOUT_DERIVATIVE))
      for (const args of examplesOf(name, device)) {
        leavesOf(args);
        const outputs = resultsOf(name, args).filter(({ requiresGrad }) => requiresGrad);
        for (const output of outputs)
          assertFails(() => output.sum().backward(), 'AUTOGRAD', /has no derivative/);
      }
  });

  for (const [title, [shapes, compute]] of Object.entries(COMPOSITES)) {
    it(`of ${title} agree with finite differences`, () => {
      const sample = sampler(device);
      const leaves = shapes.map((shape) => sample(shape, { low: -1, high: 1, requiresGrad: true }));
      checkGradients(() => compute(...leaves), leaves);
    });
  }

  it('follow PyTorch at kinks and ties', () => {
    const slopes = (values, fn) => {
      const x = ft.tensor(values, { device, requiresGrad: true });
      return ft.grad(fn(x).sum(), x)[0].add(0).toArray();
    };
    assert.deepEqual(
      slopes([3, 1, 3], (x) => x.max()),
      [0.5, 0, 0.5],
    );
    assert.deepEqual(
      slopes([0, 1, 2], (x) => x.maximum(1)),
      [0, 0.5, 1],
    );
    assert.deepEqual(
      slopes([-1, 0, 1, 2], (x) => x.clamp(0, 1)),
      [0, 1, 1, 0],
    );
    assert.deepEqual(
      slopes([0], (x) => x.abs().add(ft.relu(x))),
      [0],
    );
    assert.deepEqual(
      slopes([0], (x) => x.pow(0).add(x.pow(ft.zerosLike(x)))),
      [0],
    );
    assert.deepEqual(
      slopes([2], (y) => ft.zerosLike(y).pow(y)),
      [0],
    );
  });
});
