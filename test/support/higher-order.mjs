// Higher derivatives, each against finite differences of the one below it.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { sampler } from './tensors.mjs';

const STEP = 2 ** -6;

export const like = (tensors, seed) =>
  tensors.map(({ shape, device }, i) => sampler(device, seed + i)(shape, { low: -1, high: 1 }));

const dot = (xs, ys) => xs.map((x, i) => x.mul(ys[i]).sum()).reduce((a, b) => a.add(b));
const leaves = (xs) => xs.map((x) => Object.assign(x.detach(), { requiresGrad: true }));

/** The five-point difference of `fn`, a function from tensors to an array of them. */
function difference(fn, xs, directions) {
  const at = (steps) => fn(...leaves(xs.map((x, i) => x.add(directions[i].mul(steps * STEP)))));
  const [far, near, back, farBack] = [2, 1, -1, -2].map(at);
  return near.map((_, i) =>
    near[i]
      .sub(back[i])
      .mul(8)
      .sub(far[i].sub(farBack[i]))
      .div(12 * STEP),
  );
}

export function assertNear(actual, expected, label, tolerance = 2 ** -9) {
  expected.forEach((tensor, i) => {
    assert.deepEqual(actual[i].shape, tensor.shape, label);
    const [got, wanted] = [actual[i].dataSync(), tensor.dataSync()];
    const size = Math.max(1, ...wanted.map(Math.abs));
    const bad = wanted.findIndex((value, j) => !(Math.abs(got[j] - value) <= tolerance * size));
    assert.ok(bad < 0, `${label}: element ${bad} of ${i} is ${got[bad]}, and not ${wanted[bad]}`);
  });
}

/** The gradient of a loss that is curved in the results, so that the incoming gradient varies too. */
export function gradientOf(fn, createGraph) {
  return (...xs) => {
    const outputs = fn(...xs);
    const curved = outputs.map((output) => output.mul(0.25).sin());
    // The last term reaches every input.
    return ft.grad(dot(curved, like(outputs, 3)).add(dot(xs, xs)), xs, { createGraph });
  };
}

/** Checks `jvp`, the gradient of a gradient, and the gradient of a tangent. */
export function checkHigherDerivatives(fn, xs, label) {
  const directions = like(xs, 11);
  const tangentOf = (...points) => ft.jvp(fn, points, directions)[1];
  assertNear(tangentOf(...xs), difference(fn, xs, directions), `${label}: jvp`);

  const points = leaves(xs);
  const slope = dot(gradientOf(fn, true)(...points), directions);
  const curvature = difference(gradientOf(fn, false), xs, directions);
  assertNear(ft.grad(slope, points), curvature, `${label}: createGraph`);

  const others = like(xs, 17);
  const lossOf = (...given) => [
    dot(tangentOf(...given), like(fn(...points), 5)).add(dot(given, given)),
  ];
  const along = dot(ft.grad(lossOf(...points), points), others);
  assertNear([along], difference(lossOf, xs, others), `${label}: the gradient of a tangent`);
}
