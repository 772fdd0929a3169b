// Ops among the processes that `ranks` lists. With NCCL each is a launch, and so a part of the
// step's graph. With MPI each goes through host memory, between two programs of a replay.
import type { Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import { BYTES, type DType, type View } from '../backend/view';
import type { Collective, CollectiveName } from '../backend/world/collective';
import { currentRank, job } from '../backend/world/world';
import { register } from '../core/dispatch/dispatch';
import { isFloating } from '../core/dtype';
import type { Launcher, Op, Spec } from '../core/dispatch/registry';
import type { Tensor } from '../core/tensor';
import { dense } from './layout/copies';
import { empty } from './creation';

interface Operands extends Omit<Collective, 'kind'> {
  readonly x: Tensor;
}

const SUMS: readonly string[] = ['allReduce', 'reduceScatter', 'allReduceStart'];

function expectOperands(name: string, { x, ranks, to, from }: Operands): void {
  const { rank, size } = currentRank(name);
  const isGroup = new Set(ranks.filter((member) => member >= 0 && member < size)).size;
  if (isGroup !== ranks.length || !ranks.includes(rank))
    throw badArgument(
      name,
      'ranks',
      `distinct ranks below ${size}, with ${rank} among them`,
      ranks,
    );
  for (const [peer, value] of Object.entries({ to, from }))
    if (value !== undefined && !ranks.includes(value))
      throw badArgument(name, peer, `one of the ranks ${ranks.join(', ')}`, value);
  if (SUMS.includes(name) && BYTES[x.dtype] === 1)
    throw badArgument(
      name,
      'x',
      "a number tensor of 16 or 32 bits (use to('int32'))",
      x,
      'DTYPE_MISMATCH',
    );
  const { nccl, mpi } = job;
  const isCarried = nccl && x.device !== 'cpu' ? x.device === nccl.device : mpi || size === 1;
  if (!isCarried && x.device !== 'meta')
    throw badArgument(name, 'x', `on this rank's device, ${nccl?.device}`, x, 'DEVICE_MISMATCH');
}

/** A collective's `meta` runs at each call, in a compiled function too. */
function count({ x }: Operands): void {
  if (x.device !== 'meta') job.monitor?.countCollective();
}

/** Getters, since the engine is chosen after the ops are registered. */
function onNccl(kind: CollectiveName, overlaps?: true): Op['launchesOn'] {
  const launcher = (): Launcher | undefined => {
    const { nccl } = job;
    return (
      nccl &&
      ((args, out) => {
        const collective = { kind, overlaps, ...args } as Collective;
        return nccl.launch(collective, args.x as View, (Array.isArray(out) ? args.x : out) as View);
      })
    );
  };
  return {
    get cuda() {
      return launcher();
    },
    get hip() {
      return launcher();
    },
  };
}

/** Gives the function that waits, and fills a tensor of `count` elements. MPI has no 16-bit sums. */
function startOnHost(
  kind: CollectiveName,
  { x, ...group }: Operands,
  count: number,
): (out: Tensor) => void {
  const dtype: DType = SUMS.includes(kind) && isFloating(x.dtype) ? 'float32' : x.dtype;
  const size = BYTES[dtype];
  const source = x.to(dtype);
  const bytes = new Uint8Array(x.numel() * size);
  source.storage.read(source.offset * size, bytes);
  const result = job.mpi?.start({ kind, ...group }, dtype, bytes, count * size) ?? (() => bytes);
  return (out) => {
    const target = out.dtype === dtype ? out : empty(out.shape, { dtype, device: out.device });
    target.storage.write(target.offset * size, result());
    if (target !== out) out.copy_(target.to(out.dtype));
  };
}

/** What MPI has under way, by the place of each result. */
const underWay = new Map<string, (out: Tensor) => void>();

function placeOf({ device, storage, offset }: { device: Device } & View): string {
  return `${device} ${storage.id} ${offset}`;
}

/** An empty result has no place of its own. */
const canOverlap = (out: Tensor, { ranks }: Operands): boolean =>
  ranks.length > 1 && out.numel() > 0;

function runOnHost(kind: CollectiveName, operands: Operands, out: Tensor): void {
  const finish = startOnHost(kind, operands, out.numel());
  if (operands.overlaps && canOverlap(out, operands)) underWay.set(placeOf(out), finish);
  else finish(out);
}

function finishOnHost(name: string, operands: Operands): void {
  const { x } = operands;
  if (!canOverlap(x, operands)) return;
  const finish = underWay.get(placeOf(x));
  if (!finish) throw new FlashtraceError('DISTRIBUTED', `${name}: no collective is filling x`);
  underWay.delete(placeOf(x));
  finish(x);
}

function onEveryBackend<Kernel>(kernel: Kernel): Record<'cpu' | 'cuda' | 'hip', Kernel> {
  return { cpu: kernel, cuda: kernel, hip: kernel };
}

function collective(name: CollectiveName, shapeOf: (operands: Operands) => Spec['shape']) {
  return {
    name,
    ordered: true,
    prepare: ({ x }: Operands) => ({ x: dense(x) }),
    meta(operands: Operands): Spec {
      expectOperands(name, operands);
      count(operands);
      return { shape: shapeOf(operands), dtype: operands.x.dtype };
    },
    launchesOn: onNccl(name),
    kernels: onEveryBackend((operands: Operands, out: Tensor) => runOnHost(name, operands, out)),
  };
}

function partsOf(name: string, { x, ranks }: Operands): Spec['shape'] {
  if (x.shape[0] === ranks.length) return x.shape;
  throw badArgument(name, 'x', `[${ranks.length}, ...], a part for each rank`, x, 'SHAPE_MISMATCH');
}

const SCHEMA = { x: 'tensor', ranks: 'ints' } as const;

/** With `replicated`, all ranks do the same with the result, so each has its whole gradient. */
const SHARED_RESULT = { ...SCHEMA, replicated: 'boolean?' } as const;

/** With `overlaps`, the result is ready only after `collectiveWait`. The compiler sets it. */
const OVERLAPS = { overlaps: 'boolean?' } as const;

/** The sum of every rank's `x`. */
export const allReduce = register({
  ...collective('allReduce', ({ x }) => x.shape),
  schema: SHARED_RESULT,
  backward: (grad, { ranks, replicated }): { x: Tensor } => ({
    x: replicated ? grad : allReduce({ x: grad, ranks }),
  }),
});

/** Every rank's `x`, stacked. */
export const allGather = register({
  ...collective('allGather', ({ x, ranks }) => [ranks.length, ...x.shape]),
  schema: { ...SHARED_RESULT, ...OVERLAPS },
  backward: (grad, { ranks, replicated }): { x: Tensor } => ({
    x: replicated
      ? grad.select(0, ranks.indexOf(currentRank('allGather').rank))
      : reduceScatter({ x: grad, ranks }),
  }),
});

/** The sum of the parts that every rank's `x` has for this one. */
export const reduceScatter = register({
  ...collective('reduceScatter', (operands) => partsOf('reduceScatter', operands).slice(1)),
  schema: SCHEMA,
  backward: (grad, { ranks }): { x: Tensor } => ({ x: allGather({ x: grad, ranks }) }),
});

/** The parts that every rank's `x` has for this one, stacked. */
export const allToAll = register({
  ...collective('allToAll', (operands) => partsOf('allToAll', operands)),
  schema: SCHEMA,
  backward: (grad, { ranks }): { x: Tensor } => ({ x: allToAll({ x: grad, ranks }) }),
});

/** Sends `x` to the rank `to`, and gives the `x` of the rank `from`. Every one of `ranks` must call it. */
export const sendRecv = register({
  ...collective('sendRecv', ({ x }) => x.shape),
  schema: { ...SCHEMA, to: 'size', from: 'size', ...OVERLAPS },
  pointToPoint: true,
  backward: (grad, { ranks, to, from }): { x: Tensor } => ({
    x: sendRecv({ x: grad, ranks, to: from, from: to }),
  }),
});

function inPlace(name: string, kernel: (operands: Operands) => void) {
  return {
    name,
    schema: SCHEMA,
    ordered: true,
    mutates: ['x'] as const,
    meta(operands: Operands): Spec[] {
      expectOperands(name, operands);
      if (!operands.x.isContiguous()) throw badArgument(name, 'x', 'contiguous', operands.x);
      count(operands);
      return [];
    },
    kernels: onEveryBackend(kernel),
  };
}

function waiting(name: string) {
  return { ...inPlace(name, (args) => finishOnHost(name, args)), launchesOn: onNccl('wait') };
}

/** Sums in place, beside later work. Nothing may touch `x` until `allReduceWait` has had it. */
export const allReduceStart = register({
  ...inPlace('allReduceStart', ({ x, ranks }) =>
    runOnHost('allReduce', { x, ranks, overlaps: true }, x),
  ),
  launchesOn: onNccl('allReduce', true),
});

export const allReduceWait = register(waiting('allReduceWait'));

/** Waits for the collective that is filling `x`. It names that one's `source`, to keep it unchanged until then. */
export const collectiveWait = register({
  ...waiting('collectiveWait'),
  schema: { ...SCHEMA, source: 'tensor' },
});
