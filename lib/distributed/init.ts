import { backendOf, canonical, type Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import { rankInfoOf } from '../backend/world/launcher';
import { job, joinWorld, type Engine, type World } from '../backend/world/world';
import { expect, KINDS, numberThat, oneOf, readOptions } from '../core/checks';
import { breakGraph } from '../core/mode';
import { temporaries } from '../core/scope';
import { allGather } from '../ops/collectives';
import { bestDevice, ownGpu } from '../ops/devices';
import { getRngState, setRngState } from '../ops/random/generator';
import { tensor } from '../ops/host/data';

export interface InitOptions {
  /** `'cuda'` and `'hip'` give each rank of a machine its own GPU in turn. By default, `bestDevice()`'s kind. */
  device?: Device;
  /** By default NCCL, and MPI on the CPU or where ranks share a GPU. */
  engine?: Engine;
  /** Seconds that a rank waits for the others. By default FLASHTRACE_TIMEOUT, or else 600. */
  timeout?: number;
  /** Gradients are summed over the ranks whenever so many bytes of them are ready: 25 MiB by default. */
  bucketBytes?: number;
}

const WHERE = 'distributed.init';
const TIMEOUT = numberThat(
  'a number of seconds, above 0 and at most 1e6',
  (t) => t > 0 && t <= 1e6,
);
const OPTIONS = {
  device: KINDS.device,
  engine: oneOf('nccl', 'mpi'),
  timeout: TIMEOUT,
  bucketBytes: KINDS.count,
};

function defaultTimeout(): number {
  const given = process.env.FLASHTRACE_TIMEOUT;
  return given ? expect(WHERE, 'FLASHTRACE_TIMEOUT', Number(given), TIMEOUT) : 600;
}

function deviceFor(given: Device): Device {
  if (given === 'meta') throw badArgument(WHERE, 'device', "'cpu' or a GPU", given);
  if (given !== 'cuda' && given !== 'hip') return canonical(given);
  return ownGpu(given);
}

/** What each rank passed, one after another. It returns once all have called it. */
export function exchange(values: Int32Array): Int32Array {
  const { world } = job;
  if (!world || world.size === 1) return values;
  const ranks = [...Array(world.size).keys()];
  return temporaries(
    () =>
      allGather({ x: tensor(values, { device: world.device }), ranks }).dataSync() as Int32Array,
  );
}

/** A process's own seed is random, and would give each rank other weights. */
function shareSeed(): void {
  const state = getRngState();
  const drawn = Number(Object.values(state.offsets).some(Boolean));
  const all = new Float64Array(
    exchange(new Int32Array(Float64Array.of(state.seed, drawn).buffer)).buffer,
  );
  const [seeds, counts] = [0, 1].map((field) => all.filter((_, i) => i % 2 === field));
  if (counts.some(Boolean) && new Set(seeds).size > 1) {
    throw new FlashtraceError(
      'DISTRIBUTED',
      `${WHERE}: the ranks have already drawn random numbers, each from a seed of its own, so a model's weights would differ among them. Call it before making a model, or call manualSeed first`,
    );
  }
  setRngState({ ...state, seed: seeds[0] });
}

/**
 * Joins the processes that mpirun, srun or torchrun started; with none of them, it is a world of one.
 * Call it before anything random is drawn. A later call, with no options, gives the same world.
 */
export function init(options?: InitOptions): World {
  const { device, engine, timeout, bucketBytes } = readOptions(WHERE, options, OPTIONS);
  if (job.world && options !== undefined)
    throw new FlashtraceError('DISTRIBUTED', `${WHERE}: only the first call may have options`);
  if (job.world) return job.world;
  breakGraph(WHERE);
  const rankInfo = rankInfoOf(process.env);
  const own = deviceFor(device ?? backendOf(bestDevice()));
  if (engine === 'nccl' && own === 'cpu')
    throw badArgument(WHERE, 'engine', "'mpi' on the CPU", engine);
  const world = joinWorld(rankInfo, own, engine, timeout ?? defaultTimeout());
  job.bucketBytes = bucketBytes ?? job.bucketBytes;
  if (world.size > 1) shareSeed();
  return world;
}

/** Returns once every rank has called it. */
export function barrier(): void {
  breakGraph('distributed.barrier');
  exchange(Int32Array.of(0));
}
