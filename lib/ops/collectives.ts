// Ops among the processes that `ranks` lists. With NCCL each is a launch, and so a part of the
// step's graph. With MPI each goes through host memory, between two programs of a replay.
import type { Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import { BYTES, type DType, type View } from '../backend/view';
import type { CollectiveName, Ranks } from '../backend/world/collective';
import { currentSeat, job } from '../backend/world/world';
import { register } from '../core/dispatch/dispatch';
import { isFloating } from '../core/dtype';
import type { Launcher, Op, Spec } from '../core/dispatch/registry';
import type { Tensor } from '../core/tensor';
import { dense } from './layout/copies';
import { empty } from './creation';

interface Operands {
  readonly x: Tensor;
  readonly ranks: Ranks;
}

const SUMS: readonly CollectiveName[] = ['allReduce', 'reduceScatter', 'allReduceStart'];

function expectOperands(name: CollectiveName, { x, ranks }: Operands): void {
  const { rank, size } = currentSeat(name);
  const isGroup = new Set(ranks.filter((member) => member >= 0 && member < size)).size;
  if (isGroup !== ranks.length || !ranks.includes(rank))
    throw badArgument(
      name,
      'ranks',
      `distinct ranks below ${size}, with ${rank} among them`,
      ranks,
    );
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

/** Getters, since the engine is chosen after the ops are registered. */
function onNccl(name: CollectiveName): Op['launchesOn'] {
  const launcher = (): Launcher | undefined => {
    const { nccl } = job;
    return (
      nccl &&
      (({ x, ranks }, out) =>
        nccl.launch(name, ranks as Ranks, x as View, (Array.isArray(out) ? x : out) as View))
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
  name: CollectiveName,
  { x, ranks }: Operands,
  count: number,
): (out: Tensor) => void {
  const dtype: DType = SUMS.includes(name) && isFloating(x.dtype) ? 'float32' : x.dtype;
  const size = BYTES[dtype];
  const source = x.to(dtype);
  const bytes = new Uint8Array(x.numel() * size);
  source.storage.read(source.offset * size, bytes);
  const result = job.mpi?.start(name, ranks, dtype, bytes, count * size) ?? (() => bytes);
  return (out) => {
    const target = out.dtype === dtype ? out : empty(out.shape, { dtype, device: out.device });
    target.storage.write(target.offset * size, result());
    if (target !== out) out.copy_(target.to(out.dtype));
  };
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
      return { shape: shapeOf(operands), dtype: operands.x.dtype };
    },
    launchesOn: onNccl(name),
    kernels: onEveryBackend((operands: Operands, out: Tensor) =>
      startOnHost(name, operands, out.numel())(out),
    ),
  };
}

function partsOf(name: string, { x, ranks }: Operands): Spec['shape'] {
  if (x.shape[0] === ranks.length) return x.shape;
  throw badArgument(name, 'x', `[${ranks.length}, ...], a part for each rank`, x, 'SHAPE_MISMATCH');
}

const SCHEMA = { x: 'tensor', ranks: 'ints' } as const;

/** With `replicated`, all ranks do the same with the result, so each has its whole gradient. */
const SHARED_RESULT = { ...SCHEMA, replicated: 'boolean?' } as const;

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
  schema: SHARED_RESULT,
  backward: (grad, { ranks, replicated }): { x: Tensor } => ({
    x: replicated
      ? grad.select(0, ranks.indexOf(currentSeat('allGather').rank))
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

/** The sums that MPI has under way, by the place of their tensors. */
const underWay = new Map<string, (out: Tensor) => void>();

function placeOf({ device, storage, offset }: { device: Device } & View): string {
  return `${device} ${storage.id} ${offset}`;
}

function inPlace(name: CollectiveName, kernel: (operands: Operands) => void) {
  return register({
    name,
    schema: SCHEMA,
    ordered: true,
    mutates: ['x'],
    meta(operands) {
      expectOperands(name, operands);
      if (!operands.x.isContiguous()) throw badArgument(name, 'x', 'contiguous', operands.x);
      return [];
    },
    launchesOn: onNccl(name),
    kernels: onEveryBackend(kernel),
  });
}

/** Sums in place, beside later work. Nothing may touch `x` until `allReduceWait` has had it. */
export const allReduceStart = inPlace('allReduceStart', (operands) => {
  if (operands.ranks.length === 1) return;
  underWay.set(placeOf(operands.x), startOnHost('allReduceStart', operands, operands.x.numel()));
});

export const allReduceWait = inPlace('allReduceWait', ({ x, ranks }) => {
  if (ranks.length === 1) return;
  const finish = underWay.get(placeOf(x));
  if (!finish)
    throw new FlashtraceError('DISTRIBUTED', 'allReduceWait: x has not been to allReduceStart');
  underWay.delete(placeOf(x));
  finish(x);
});
