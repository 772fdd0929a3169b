// Random programs of the ops that fuse, over [batch, rows, columns].
import * as ft from 'flashtrace';
import { seeded } from '../../selftest/random.mjs';
import { LAYOUTS, sampler } from './tensors.mjs';

const KEEP = { keepdim: true };
const whole = (a) => a.clamp(-3, 3).to('int32');

/** Correctly rounded, or sums of small whole numbers: the bits cannot depend on the kernel. */
const EXACT = [
  (a, b) => a.add(b),
  (a, b) => a.mul(b).sub(a.mul(b)).add(b.mul(0.3)),
  (a, b) => a.div(b.abs().sqrt().add(1)),
  (a) => a.to('bfloat16').mul(1.7),
  (a) => a.to('float16').to('float32'),
  (a, b) => ft.where(a.gt(b).or(b.lt(-1)), a, b.neg()),
  (a, b) => whole(a).mul(7).remainder(5).add(b.ge(0)).to('float32'),
  (a, _, { gain }) => a.mul(gain),
  (a, _, { perRow }) => a.sub(perRow),
  (a, b) => a.sub(b.max(-1, KEEP).mul(0.5).maximum(a.min(-1, KEEP))),
  (a, b) => a.add(whole(b).to('float32').sum(-1, KEEP).remainder(3)),
  (a, b) => a.add(whole(b).to('float32').sum([0, 1]).remainder(3)),
  (a, b) => a.add(whole(b).to('float32').sum().remainder(3)),
  (a) => ft.dropout(a.add(1), { p: 0.3 }).mul(0.5),
  (a, b) => a.clone().add_(b).mul_(0.5),
  (a, b) => ft.cat([a.narrow(1, 1, a.shape[1] - 1).neg(), b.narrow(1, 0, 1).add(1)], 1),
  (a, b) => a.add(whole(b).to('float32').sum(1, KEEP).remainder(3)),
  (a, b) => b.sub(a.neg().gather(-1, b.argmax(-1).unsqueeze(-1))),
  (a, b) => a.neg().scatter(-1, b.argmax(-1).unsqueeze(-1), 2),
  (a, b) => ft.stack([a.neg(), a.mul(b).to(a.dtype)], 1).max(1),
  (a, b) => a.transpose(0, 1).add(1).transpose(0, 1).mul(b),
  (a, b, { state }) => state.add_(a).mul_(0.5).add(b),
  (a, b, { state }) => (state.narrow(0, 0, 1).copy_(a.narrow(0, -1, 1)), b.add(state)),
  (a, _, { perRow }) => a.add(perRow.add_(a.max(-1, KEEP)).mul_(0.5)),
];

/** Smooth and well conditioned, in float32. */
const SMOOTH = [
  (a, b) => a.add(b.mul(0.5)),
  (a, b) => a.tanh().mul(b.sigmoid().add(1)),
  (a) => ft.gelu(a, { approximate: 'tanh' }).add(a),
  (a, b) => ft.silu(a).mul(b.cos()).add(a),
  (a, b, { gain, shift }) =>
    ft.layerNorm(a.add(b), undefined, { weight: gain, bias: shift, eps: 1 }),
  (a, b) => ft.layerNorm(a, undefined, { eps: 1 }).add(b),
  (a, _, { gain }) => ft.rmsNorm(a, undefined, { weight: gain, eps: 1 }).add(a),
  (a) => a.mul(a.pow(2).mean(-1, KEEP).add(1).rsqrt()),
  (a, b) => a.mul(0.5).softmax().add(b),
  (a, b) => a.logSoftmax().mul(0.1).add(b),
  (a, _, { shift }) => ft.dropout(a.add(shift), { p: 0.2 }),
  (a, b) => a.add(b.mean()),
];

/** A function from `argumentsFor`'s tensors to results, and for a smooth one gradients too. */
export function fusableProgram(seed, smooth) {
  const random = seeded(seed);
  const steps = Array.from({ length: random.int(2, 7) }, () => [
    random.pick(smooth ? SMOOTH : EXACT),
    random.int(1, 3),
    random.int(1, 3),
  ]);
  return ({ x, y, ...rest }) => {
    const pool = [x, y];
    for (const [step, a, b] of steps) pool.push(step(pool.at(-a), pool.at(-b), rest));
    const results = pool.slice(-2);
    if (!smooth) return results;
    const leaves = [x, y, rest.gain, rest.shift];
    const loss = [...results, ...leaves]
      .map((term) => term.pow(2).sum())
      .reduce((a, b) => a.add(b));
    return [...results, loss, ...ft.grad(loss, leaves)].map((result) => result.detach());
  };
}

/** Every other seed's tensors are dense, which the quick form of a kernel needs. */
export function argumentsFor(seed, smooth, shape, device) {
  const [sample, random] = [sampler(device, seed), seeded(seed)];
  const input = (sizes) =>
    sample(sizes, {
      layout: seed % 2 ? 'dense' : random.pick(LAYOUTS),
      requiresGrad: smooth,
      dtype: smooth ? 'float32' : random.pick(['float32', 'float32', 'bfloat16', 'float16']),
    });
  return {
    ...{ x: input(shape), y: input(shape) },
    ...{ gain: input(shape.slice(-1)), shift: input(shape.slice(-1)) },
    ...{ state: sample(shape), perRow: sample(shape.with(-1, 1)) },
  };
}

/** All that a program leaves to be seen. `wrap` compiles it, or does not. */
export function outcomeOf(seeds, smooth, shape, device, wrap) {
  const inputs = seeds.map((seed) => argumentsFor(seed, smooth, shape, device));
  ft.manualSeed(1);
  const results = wrap((all) => all.map((args, i) => fusableProgram(seeds[i], smooth)(args)))(
    inputs,
  );
  return results.map((own, i) => [...own, inputs[i].state, inputs[i].perRow]);
}
