// The calls that test/fixtures/make-ops.py made in PyTorch.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { fixture } from './fixtures.mjs';
import { assertClose, FLOATS } from './numbers.mjs';

export const CASES = fixture('ops');

const numbersOf = ({ values }) => (values ? values.split(' ').map(Number) : []);

const tensorsIn = (value) =>
  value instanceof ft.Tensor
    ? [value]
    : Object.values(value ?? {}).flatMap((item) =>
        typeof item === 'object' ? tensorsIn(item) : [],
      );

/** The same values in reversed dims, with a gap after each. */
function scattered(x) {
  const { shape, dtype, device } = x;
  const room = ft.zeros([...shape.toReversed(), 2], { dtype, device }).select(-1, 1);
  return room.permute([...shape.keys()].reverse()).copy_(x);
}

function unpack(value, how) {
  if (typeof value !== 'object' || value === null) return value;
  if (Array.isArray(value)) return value.map((item) => unpack(item, how));
  if ('number' in value) return Number(value.number);
  if (!('kind' in value))
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, unpack(item, how)]));
  const dtype = value.kind === 'float' ? how.dtype : value.kind;
  const tensor = ft.tensor(numbersOf(value), { shape: value.shape, dtype, device: how.device });
  return how.strided ? scattered(tensor) : tensor;
}

function call(name, args) {
  if (name in ft) return ft[name](...args);
  const [self, ...rest] = args;
  return (name.endsWith('_') ? self.clone() : self)[name](...rest);
}

function resultsAndGradients({ name, grads }, args) {
  const results = tensorsIn([call(name, args)]);
  if (!grads) return { results, gradients: [] };
  const tracked = results.filter(({ requiresGrad }) => requiresGrad);
  const gradOutputs = tracked.map((result) => {
    const places = ft.arange(result.numel(), { device: result.device });
    return places.mul(3).remainder(7).sub(2).div(4).view(result.shape).to(result.dtype);
  });
  const leaves = tensorsIn(args).filter(({ requiresGrad }) => requiresGrad);
  return { results, gradients: ft.grad(tracked, leaves, { gradOutputs }) };
}

/** In units of float32's last place, at the size of the largest expected value. */
const ULPS = { float32: 16, float16: 2 * 2 ** 13, bfloat16: 2 * 2 ** 16 };

function assertMatches(actual, expected, dtype, label) {
  assert.deepEqual(actual.shape, expected.shape, label);
  assert.equal(FLOATS.includes(actual.dtype) ? 'float' : actual.dtype, expected.kind, label);
  const values = numbersOf(expected);
  const scale = Math.max(0, ...values.filter((value) => Math.abs(value) < 100).map(Math.abs));
  assertClose(actual, values, { ulps: ULPS[dtype], scale, label });
}

/** PyTorch gives these losses' class weights no gradient, and these results are always float32. */
const CLASS_LOSSES = ['crossEntropy', 'nllLoss'];

export function verify(
  entry,
  device,
  { dtype = 'float32', strided = false, compiled = false } = {},
) {
  const args = unpack(entry.args, { dtype, device, strided });
  const floats = tensorsIn(args).filter((tensor) => tensor.dtype === dtype);
  const isClassLoss = CLASS_LOSSES.includes(entry.name);
  const constant = isClassLoss && args[1].dtype === 'int32' ? args[2]?.weight : undefined;
  for (const tensor of floats) tensor.requiresGrad = Boolean(entry.grads) && tensor !== constant;
  const run = () => resultsAndGradients(entry, args);
  const { results, gradients } = compiled ? ft.compile(run)() : run();

  const label = `${entry.name}, case ${CASES.indexOf(entry)}, in ${dtype}`;
  assert.equal(results.length, entry.results.length, label);
  results.forEach((result, i) => {
    assertMatches(result, entry.results[i], dtype, `${label}: result ${i}`);
    if (floats.length > 0 && entry.results[i].kind === 'float')
      assert.equal(
        result.dtype,
        isClassLoss || entry.name === 'bincount' ? 'float32' : dtype,
        label,
      );
  });
  gradients.forEach((grad, i) =>
    assertMatches(grad, entry.grads[i], dtype, `${label}: gradient ${i}`),
  );
}
