// Random programs over 4 by 4 tensors must do the same compiled as they do eagerly.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { valuesOf } from '../support/numbers.mjs';
import { seeded } from '../support/random.mjs';
import { sampler } from '../support/tensors.mjs';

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
  (a) => a.sin().to('bfloat16').to('float32'),
  (a, b) => ft.where(a.gt(b), a, b.neg()),
  (a, b, i) => ft.cat([a.narrow(0, 0, i), b.narrow(0, i, 4 - i)]),
  (a, b, i) => a.sub(b.max(i % 2, { keepdim: true })),
  (a) => ft.dropout(a, { p: 0.25 }),
];

const UPDATES = [
  (a, b) => a.add_(b),
  (a, b) => a.copy_(b),
  (a, b, i) => a.select(0, i).mul_(b.select(1, i)),
  (a, _, i) => a.narrow(1, i, 1).fill_(i),
];

function generate(random) {
  const kinds = [
    'view',
    'view',
    'compute',
    'compute',
    'compute',
    'update',
    'rewrite',
    'backward',
    'zeroGrad',
  ];
  return Array.from({ length: random.int(3, 14) }, () => [
    random.pick(kinds),
    ...[0, 1, 2, 3].map(() => random.int(0, 840)),
  ]);
}

/** Gives the last few values, and the code of each error that a step met. */
function interpret(program, outside) {
  const pool = [...outside];
  const own = new Set();
  const errors = [];
  for (const [kind, choice, first, second, index] of program) {
    const [a, b, i] = [pool[first % pool.length], pool[second % pool.length], index % 4];
    const pick = (list) => list[choice % list.length];
    try {
      if (kind === 'view') pool.push(pick(VIEWS)(a, i));
      if (kind === 'compute') pool.push(pick(COMPUTATIONS)(a, b, i));
      if (kind === 'compute' || (kind === 'view' && own.has(a))) own.add(pool.at(-1));
      if (kind === 'update') ft.noGrad(() => pick(UPDATES)(a, b, i));
      if (kind === 'rewrite' && own.has(a)) pick(UPDATES.slice(0, 2))(a, b);
      if (kind === 'backward') a.backward(b.detach(), { retainGraph: true });
      if (kind === 'zeroGrad') pick(outside).grad = null;
    } catch (error) {
      if (!(error instanceof ft.FlashtraceError)) throw error;
      errors.push(`${kind} ${error.code}`);
    }
  }
  // Returning a tensor whose history is out of date is an error, where eager waits for its next use.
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
function observe(program, seed, device, wrap) {
  ft.manualSeed(seed);
  const sample = sampler(device, seed);
  const [weight, state] = [sample(SHAPE, { requiresGrad: true }), sample([5, 4])];
  const run = wrap((x, y, z) => interpret(program, [x, y, z, weight, state.narrow(0, 1, 4)]));
  const seen = [0, 1, 2].flatMap((call) => {
    const [x, y] = [sample(SHAPE, { requiresGrad: true }), sample([6, 4])];
    const z = [sample(SHAPE), y.narrow(0, call, 4), state.narrow(0, call % 2, 4), x][seed % 4];
    const { errors, results } = run(x, y.narrow(0, 1, 4), z);
    const grads = [x.grad?.clone(), weight.grad?.clone()];
    return [errors, results.map(({ requiresGrad }) => requiresGrad), ...results, x, y, ...grads];
  });
  return [...seen, weight, state].map((item) =>
    item instanceof ft.Tensor ? valuesOf(item) : item,
  );
}

onEachDevice('random programs', (device) => {
  it('give the same results, changes, gradients and errors when compiled', () => {
    for (let seed = 1; seed <= 300; seed++) {
      const program = generate(seeded(seed));
      const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) =>
        ft.scope(() => observe(program, seed, device, wrap)),
      );
      assert.deepEqual(actual, expected, `seed ${seed}: ${JSON.stringify(program)}`);
    }
  });

  it('give the same gradients through a compiled backward pass', () => {
    for (let seed = 1; seed <= 150; seed++) {
      const program = generate(seeded(seed)).filter(
        ([kind]) => kind === 'view' || kind === 'compute',
      );
      const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) => {
        ft.manualSeed(seed);
        const sample = sampler(device, seed);
        const leaves = [0, 1, 2].map(() => sample(SHAPE, { requiresGrad: true }));
        const run = wrap((x, y) => ft.stack([x, ...interpret(program, [x, y, leaves[2]]).results]));
        const outputs = [run(leaves[0], leaves[1]), run(leaves[1], leaves[0])];
        return outputs.flatMap((out) => {
          for (const leaf of leaves) leaf.grad = null;
          out.backward(sample(out.shape));
          return leaves.map(({ grad }) => grad && valuesOf(grad));
        });
      });
      assert.deepEqual(actual, expected, `seed ${seed}: ${JSON.stringify(program)}`);
    }
  });
});
