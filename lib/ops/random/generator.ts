// A random generator: on each device a Philox seed and offset, in that device's memory. A graph
// reads and advances them as it runs, so every replay draws afresh, and draws what eager mode would.
import { randomInt } from 'node:crypto';
import { canonical, isDevice, type Device } from '../../backend/device';
import { badArgument } from '../../backend/errors';
import { check, expect, isPlainObject, KINDS } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { breakGraph, untraced } from '../../core/mode';
import { keep } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { empty } from '../creation';

/** Plain data, which survives `JSON.stringify`. */
export interface RngState {
  readonly seed: number;
  /** How many random ops each device has run since the seed was set. */
  readonly offsets: { readonly [D in Device]?: number };
}

const nextRandomState = register({
  name: 'nextRandomState',
  schema: { generator: 'tensor' },
  mutates: ['generator'],
  meta: () => ({ shape: [4], dtype: 'int32' }),
  launches: ({ generator }, out) => ({ kernel: 'NextRandomState', generator, state: out }),
});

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

/** A stream of random numbers apart from the global one, for any device. Pass it as an op's `generator`. */
export class Generator {
  #origin: RngState;
  readonly #states = new Map<Device, Tensor>();

  /** Without a seed it takes a random one. */
  constructor(seed: number = randomInt(2 ** 47)) {
    this.#origin = { seed: expect('Generator', 'seed', seed, KINDS.int), offsets: {} };
  }

  manualSeed(seed: number): this {
    return this.setState({ seed: expect('manualSeed', 'seed', seed, KINDS.int), offsets: {} });
  }

  getState(): RngState {
    breakGraph('getRngState');
    const offsets = { ...this.#origin.offsets };
    for (const [device, state] of this.#states) {
      if (device !== 'meta')
        offsets[device] = Number(new BigInt64Array(untraced(() => state.dataSync()).buffer)[1]);
    }
    return { seed: this.#origin.seed, offsets };
  }

  setState(state: RngState): this {
    if (!isRngState(state))
      throw badArgument('setState', 'state', 'what getState() returned', state);
    const offsets = Object.entries(state.offsets).map(
      ([device, offset]) => [canonical(device as Device), offset] as const,
    );
    for (const { storage } of this.#states.values())
      storage.pendingOps?.hostRead('Setting the random state');
    this.#origin = { seed: state.seed, offsets: Object.fromEntries(offsets) };
    for (const tensor of this.#states.values()) this.#reset(tensor);
    return this;
  }

  /** @internal int32 `[4]`: the seed and then the offset, low words first. */
  stateOn(given: Device): Tensor {
    const device = canonical(given);
    let state = this.#states.get(device);
    if (!state) {
      state = untraced(() => this.#reset(keep(empty([4], { dtype: 'int32', device }))));
      this.#states.set(device, state);
    }
    return state;
  }

  #reset(state: Tensor): Tensor {
    if (state.device === 'meta') return state;
    const { seed, offsets } = this.#origin;
    state.storage.version += 1;
    state.storage.write(0, BigInt64Array.of(BigInt(seed), BigInt(offsets[state.device] ?? 0)));
    return state;
  }
}

export interface GeneratorOption {
  /** Draws from this, and leaves the global generator as it is. */
  generator?: Generator;
}

export const GENERATOR_OPTION = {
  generator: check<Generator>('a Generator', (value) => value instanceof Generator),
};

const globalGenerator = new Generator();

export function generatorOn(device: Device): Tensor {
  return globalGenerator.stateOn(device);
}

/** The state for one random op. */
export function drawState(device: Device, generator = globalGenerator): Tensor {
  return nextRandomState({ generator: generator.stateOn(device) });
}

/** The state of the global Philox generator, as plain data that `setRngState` restores. */
export function getRngState(): RngState {
  return globalGenerator.getState();
}

export function setRngState(state: RngState): void {
  if (!isRngState(state))
    throw badArgument('setRngState', 'state', 'what getRngState() returned', state);
  globalGenerator.setState(state);
}

/** Restarts every device's generator. With one seed, all devices draw the same bits. */
export function manualSeed(seed: number): void {
  globalGenerator.manualSeed(seed);
}
