// Random programs over 4 by 4 tensors must do the same compiled as they do eagerly.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { valuesOf } from '../support/numbers.mjs';
import { seeded } from '../../selftest/random.mjs';
import { sampler } from '../support/tensors.mjs';
import { deterministically } from './support.mjs';

const SHAPE = [4, 4];

const VIEWS = [
  (a) => a.transpose(0, 1),
  (a) => a.detach(),
  (a, i) => a.select(i % 2, i).expand(SHAPE),
  (a) => a.view([2, 2, 4]).view(SHAPE),
];

const COMPUTATIONS = [
  (a, b) => a.add(b),
  (a, b) => a.mul(b).tanh(),
  (a) => a.sin(),
  (a, b) => ft.where(a.gt(b), a, b.neg()),
  (a, b, i) => ft.cat([a.narrow(0, 0, i), b.narrow(0, i, 4 - i)]),
  (a, b, i) => a.sub(b.max(i % 2, { keepdim: true })),
  (a) => ft.dropout(a, { p: 0.25 }),
];

const roundTrip = (a) => a.sin().to('bfloat16').to('float32');

const UPDATES = [
  (a, b) => a.add_(b),
  (a, b) => a.copy_(b),
  (a, b, i) => a.select(0, i).mul_(b.select(1, i)),
  (a, _, i) => a.narrow(1, i, 1).fill_(i),
];

/** Each reads the host, and what it gives depends on what it read. */
const BREAKS = [
  (a, b) => (a.sum().item() > 0 ? a.add(b) : b.tanh()),
  (a, b) => b.mul(Math.tanh(a.max().item())),
  (a, b) => ft.tensor(a.toArray(), { device: a.device }).add(b),
  (a, b) => ft.tensor(a.dataSync().reverse(), { shape: SHAPE, device: a.device }).sub(b),
  (a, b) =>
    b
      .select(0, ft.noGrad(() => a.argmax().item()) % 4)
      .expand(SHAPE)
      .clone(),
  (a) => ft.scope(() => [a.neg(), ft.synchronize()])[0],
];

const STEPS = ['view', 'view', 'compute', 'compute', 'compute'];
const EFFECTS = ['update', 'rewrite', 'backward', 'zeroGrad'];

function generate(random, kinds) {
  return Array.from({ length: random.int(3, 14) }, () => [
    random.pick(kinds),
    ...[0, 1, 2, 3].map(() => random.int(0, 840)),
  ]);
}

/** Gives the last few values, and the code of each error that a step met. */
function interpret(program, outside, computations) {
  const pool = [...outside];
  const own = new Set();
  const errors = [];
  for (const [kind, choice, first, second, index] of program) {
    const [a, b, i] = [pool[first % pool.length], pool[second % pool.length], index % 4];
    const pick = (list) => list[choice % list.length];
    try {
      if (kind === 'view') pool.push(pick(VIEWS)(a, i));
      if (kind === 'compute') pool.push(pick(computations)(a, b, i));
      if (kind === 'break') pool.push(pick(BREAKS)(a, b));
      if (kind === 'compute' || kind === 'break' || (kind === 'view' && own.has(a)))
        own.add(pool.at(-1));
      if (kind === 'update') ft.noGrad(() => pick(UPDATES)(a, b, i));
      if (kind === 'rewrite' && own.has(a)) pick(UPDATES.slice(0, 2))(a, b);
      if (kind === 'backward') a.backward(b.detach(), { retainGraph: true });
      if (kind === 'zeroGrad') pick(outside).grad = null;
    } catch (error) {
      if (!(error instanceof ft.FlashtraceError)) throw error;
      errors.push(`${kind} ${error.code}`);
    }
  }
  // A tensor whose history is out of date cannot be stacked with the others.
  const stale = (tensor) => errorOf(() => tensor.expand(SHAPE));
  return {
    errors,
    results: pool.slice(-3).map((tensor) => (stale(tensor) ? tensor.detach() : tensor)),
  };
}

function errorOf(fn) {
  try {
    return void fn();
  } catch (error) {
    if (error instanceof ft.FlashtraceError) return error.code;
    throw error;
  }
}

/** All that three calls leave to be seen. */
function observeEffects(run, seed, device, wrap) {
  ft.manualSeed(seed);
  const sample = sampler(device, seed);
  const [weight, state] = [sample(SHAPE, { requiresGrad: true }), sample([5, 4])];
  const call = wrap((x, y, z) => run([x, y, z, weight, state.narrow(0, 1, 4)]));
  const seen = [0, 1, 2].flatMap((turn) => {
    const [x, y] = [sample(SHAPE, { requiresGrad: true }), sample([6, 4])];
    const z = [sample(SHAPE), y.narrow(0, turn, 4), state.narrow(0, turn % 2, 4), x][seed % 4];
    const { errors, results } = call(x, y.narrow(0, 1, 4), z);
    const grads = [x.grad?.clone(), weight.grad?.clone()];
    return [errors, results.map(({ requiresGrad }) => requiresGrad), ...results, x, y, ...grads];
  });
  return [...seen, weight, state].map((item) =>
    item instanceof ft.Tensor ? valuesOf(item) : item,
  );
}

/** The gradients that two outstanding calls give, with one argument computed outside. */
function observeGradients(run, seed, device, wrap) {
  ft.manualSeed(seed);
  const sample = sampler(device, seed);
  const leaves = [0, 1, 2].map(() => sample(SHAPE, { requiresGrad: true }));
  const call = wrap((x, y) => ft.stack([x, ...run([x, y, leaves[2]]).results]));
  const outputs = [call(leaves[0], leaves[1].mul(2)), call(leaves[1], leaves[0].mul(2))];
  return outputs.flatMap((out) => {
    for (const leaf of leaves) leaf.grad = null;
    out.backward(sample(out.shape));
    return leaves.map(({ grad }) => grad && valuesOf(grad));
  });
}

/** Lists of numbers may be float32's rounding apart, on the scale of the largest that the program saw. */
function assertNear(actual, expected, label) {
  const isValues = (item) => typeof item?.[0] === 'number';
  const sizes = expected.filter(isValues).flat().filter(Number.isFinite).map(Math.abs);
  const slack = 2 ** -18 * Math.max(1, ...sizes);
  const snapped = actual.map((item, i) =>
    isValues(item) && isValues(expected[i])
      ? item.map((value, j) => (Math.abs(value - expected[i][j]) <= slack ? expected[i][j] : value))
      : item,
  );
  assert.deepEqual(snapped, expected, label);
}

const SUITES = [
  ['results, changes, gradients and errors', 300, [...STEPS, ...EFFECTS], observeEffects],
  [
    'results, changes, gradients and errors across breaks',
    300,
    [...STEPS, ...EFFECTS, 'break', 'break'],
    observeEffects,
  ],
  ['gradients from a backward pass outside', 150, STEPS, observeGradients],
  [
    'gradients from a backward pass outside, across breaks',
    150,
    [...STEPS, 'break'],
    observeGradients,
  ],
];

for (const exact of [true, false]) {
  onEachDevice(
    `compiled random programs, ${exact ? 'to the bit' : 'rounding apart'},`,
    (device) => {
      if (exact) deterministically();
      // A cast to bfloat16 would turn one float32 rounding into one of its own, 2^16 times as large.
      const computations = exact ? [...COMPUTATIONS, roundTrip] : COMPUTATIONS;

      for (const [title, count, kinds, observe] of SUITES) {
        it(`give the same ${title}`, () => {
          // On a GPU each of these has kernels to compile.
          const seeds = exact || device === 'cpu' ? count : count / 15;
          for (let seed = 1; seed <= seeds; seed++) {
            const program = generate(seeded(seed), kinds);
            const run = (outside) => interpret(program, outside, computations);
            const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) =>
              ft.scope(() => observe(run, seed, device, wrap)),
            );
            const label = `seed ${seed}: ${JSON.stringify(program)}`;
            (exact ? assert.deepEqual : assertNear)(actual, expected, label);
          }
        });
      }
    },
  );
}
