import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { distributedErrors } from '../backend/addon';
import { backendOf, canonical, type Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import { rankInfoOf } from '../backend/world/launcher';
import { Monitor } from '../backend/world/monitor';
import { job, joinWorld, type Engine, type World } from '../backend/world/world';
import { expect, KINDS, numberThat, oneOf, readOptions } from '../core/checks';
import { breakGraph } from '../core/mode';
import { bestDevice, ownGpu } from '../ops/best-device';
import { getRngState, setRngState } from '../ops/random/generator';
import { exchange, exchangeText } from './exchange';

export interface InitOptions {
  /** `'cuda'` and `'hip'` give each rank of a machine its own GPU in turn. By default, `bestDevice()`'s kind. */
  device?: Device;
  /** By default NCCL, and MPI on the CPU or where ranks share a GPU. If one is given, even a single rank runs its collectives. */
  engine?: Engine;
  /** Seconds that a rank waits for the others. By default FLASHTRACE_TIMEOUT, or else 600. */
  timeout?: number;
  /** Gradients are summed over the ranks whenever so many bytes of them are ready: 25 MiB by default. */
  bucketBytes?: number;
}

const WHERE = 'distributed.init';
const LOOPBACK = '127.0.0.1';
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

/** It listens beyond this machine only if the job has others. */
function startMonitor({ rank, size }: World): Monitor {
  const machines = exchangeText(hostname());
  const isLocal = new Set(machines).size === 1;
  const secret = randomBytes(16).toString('hex');
  const server =
    rank === 0 &&
    new Monitor(rank, size, { host: isLocal ? LOOPBACK : undefined, port: 0, token: secret });
  const [address] = exchangeText(server ? `${server.connectedPort()} ${secret}` : '');
  const [port, token] = address.split(' ');
  if (server) return server;
  const host = isLocal ? LOOPBACK : (process.env.MASTER_ADDR ?? machines[0]);
  const client = new Monitor(rank, size, { host, port: Number(port), token });
  client.connectedPort();
  return client;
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
 * Joins the processes that mpirun, srun or torchrun started. With no launcher, the world has one rank.
 * A later call, with no options, gives the same world.
 *
 * Every rank takes rank 0's seed, so call it before making a model. It throws if the ranks have already
 * drawn random numbers from different seeds. With MPI, call it on the main thread.
 *
 * To start ranks by hand, set `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `MASTER_ADDR` and `MASTER_PORT` (29500
 * by default), and give each job its own `FLASHTRACE_JOB`. Under torchrun it needs PyTorch 2.2 or later.
 * `FLASHTRACE_NCCL` or `FLASHTRACE_RCCL` names the library's file.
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
  if (world.size === 1) return world;
  const monitor = (job.monitor = startMonitor(world));
  distributedErrors.explain = () => monitor.diagnose();
  shareSeed();
  return world;
}

/** The world that `init` has joined, or undefined if it has not been called. */
export function currentWorld(): World | undefined {
  return job.world;
}

/** Returns once every rank has called it. */
export function barrier(): void {
  breakGraph('distributed.barrier');
  exchange(Int32Array.of(0));
}
