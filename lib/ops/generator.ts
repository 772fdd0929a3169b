// The random generator: on each device a Philox seed and offset, in that device's memory. A graph
// reads and advances them as it runs, so every replay draws afresh, and draws what eager mode would.
import { randomInt } from 'node:crypto';
import { canonical, isDevice, type Device } from '../backend/device';
import { badArgument } from '../backend/errors';
import { expect, isPlainObject, KINDS } from '../core/checks';
import { register } from '../core/dispatch';
import { breakGraph, untraced } from '../core/mode';
import { keep } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { empty } from './creation';

/** Plain data, which survives `JSON.stringify`. */
export interface RngState {
  readonly seed: number;
  /** How many random ops each device has run since the seed was set. */
  readonly offsets: { readonly [D in Device]?: number };
}

let origin: RngState = { seed: randomInt(2 ** 47), offsets: {} };
const generators = new Map<Device, Tensor>();

function reset(generator: Tensor): Tensor {
  if (generator.device === 'meta') return generator;
  generator.storage.version += 1;
  generator.storage.write(
    0,
    BigInt64Array.of(BigInt(origin.seed), BigInt(origin.offsets[generator.device] ?? 0)),
  );
  return generator;
}

const nextRandomState = register({
  name: 'nextRandomState',
  schema: { generator: 'tensor' },
  mutates: ['generator'],
  meta: () => ({ shape: [4], dtype: 'int32' }),
  launches: ({ generator }, out) => ({ kernel: 'NextRandomState', tensors: [generator, out] }),
});

/** int32 `[4]`: the seed and then the offset, low words first. */
export function generatorOn(given: Device): Tensor {
  const device = canonical(given);
  let generator = generators.get(device);
  if (!generator) {
    generator = untraced(() => reset(keep(empty([4], { dtype: 'int32', device }))));
    generators.set(device, generator);
  }
  return generator;
}

/** The state for one random op. */
export function drawState(device: Device): Tensor {
  return nextRandomState({ generator: generatorOn(device) });
}

export function getRngState(): RngState {
  breakGraph('getRngState');
  const offsets = { ...origin.offsets };
  for (const [device, generator] of generators) {
    if (device !== 'meta')
      offsets[device] = Number(new BigInt64Array(untraced(() => generator.dataSync()).buffer)[1]);
  }
  return { seed: origin.seed, offsets };
}

export function isRngState(state: unknown): state is RngState {
  return (
    isPlainObject(state) &&
    KINDS.int.test(state.seed) &&
    isPlainObject(state.offsets) &&
    Object.entries(state.offsets).every(
      ([device, offset]) => isDevice(device) && KINDS.size.test(offset),
    )
  );
}

export function setRngState(state: RngState): void {
  if (!isRngState(state))
    throw badArgument('setRngState', 'state', 'what getRngState() returned', state);
  const offsets = Object.entries(state.offsets).map(
    ([device, offset]) => [canonical(device as Device), offset] as const,
  );
  for (const { storage } of generators.values())
    storage.backlog?.hostRead('Setting the random state');
  origin = { seed: state.seed, offsets: Object.fromEntries(offsets) };
  generators.forEach(reset);
}

/** Restarts every device's generator. With one seed, all devices draw the same bits. */
export function manualSeed(seed: number): void {
  setRngState({ seed: expect('manualSeed', 'seed', seed, KINDS.int), offsets: {} });
}
