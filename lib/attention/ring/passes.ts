// Ring attention's two passes, on one rank's tensors. Queries stay, and keys and values go round the
// ring, so a rank holds two shards of them at most. In the backward pass their gradients follow them.
import type { Split } from '../../backend/world/mesh';
import { ops } from '../../core/dispatch/registry';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { sendRecv } from '../../ops/collectives';
import { cat } from '../../ops/layout/joins';
import { full } from '../../ops/creation';
import { mergeParts, type AttentionPart } from '../merge';
import { classifyBlocks } from '../mods/blocks';
import { offsetMods } from '../mods/offsets';
import { extentOf } from '../mods/problem';
import { describeResults, type Problem } from '../problem';
import type { Block, Chunk, Schedule } from './schedule';

export interface Ring {
  readonly split: Split;
  readonly schedule: Schedule;
  /** The dim of q, k and v that counts positions. */
  readonly dim: number;
}

type Result = Required<AttentionPart>;

const partOf = (x: Tensor, dim: number, { start, length }: Chunk): Tensor =>
  x.narrow(dim, start, length);

function rowsOf({ out, lse, lseResidual }: Result, dim: number, rows: Chunk): Result {
  return {
    out: partOf(out, dim, rows),
    lse: partOf(lse, 2, rows),
    lseResidual: partOf(lseResidual, 2, rows),
  };
}

const zerosFor = ({ shape, device }: Tensor): Tensor => full(shape, 0, { device });

/** Keys and values travel as one tensor, and so do their gradients. */
const keysAndValues = (kv: Tensor, { k, v }: Problem): Tensor[] =>
  kv.split([k.shape[3], v.shape[3]], 3);

/** Sends `x` to the next rank, and gives the one before's. */
function passOn(x: Tensor, { ranks, index }: Split): Tensor {
  const [to, from] = [ranks[(index + 1) % ranks.length], ranks.at(index - 1) as number];
  return sendRecv({ x, ranks, to, from });
}

/** Calls `visit` with each rank's keys and values in turn. The next are sent first, to travel meanwhile. */
function forEachShard(
  { split, schedule }: Ring,
  { k, v }: Problem,
  visit: (kv: Tensor, blocks: readonly Block[]) => void,
): void {
  const { length } = split.ranks;
  let kv = cat([k, v], 3);
  for (let step = 0; step < length; step++) {
    const next = step + 1 < length ? passOn(kv, split) : kv;
    visit(kv, schedule.blocksOf(split.index, (split.index - step + length) % length));
    kv.dispose();
    kv = next;
  }
}

/** The attention of one block. The problem's segment ids are those of the whole sequences. */
function problemOf({ schedule, dim }: Ring, problem: Problem, kv: Tensor, block: Block): Problem {
  const { rows, columns, window } = block;
  const [k, v] = keysAndValues(partOf(kv, dim, columns), problem);
  const offsets = { query: rows.position, key: columns.position, diagonal: schedule.diagonal };
  const own = {
    ...problem,
    ...{ q: partOf(problem.q, dim, rows), k, v, window, topLeft: true },
    segmentIdsQ: problem.segmentIdsQ?.narrow(1, rows.position, rows.length),
    segmentIdsKv: problem.segmentIdsKv?.narrow(1, columns.position, columns.length),
    ...offsetMods(problem, offsets),
  };
  if (!own.maskMod) return own;
  const extent = extentOf(own);
  const mask = { expression: own.maskMod, tensors: own.maskTensors ?? [] };
  return { ...own, blocks: classifyBlocks(mask, extent), blockSize: extent.blockSize };
}

export function ringForward(ring: Ring, problem: Problem): Result {
  const { device, dtype } = problem.q;
  const [{ shape }, { shape: rows }] = describeResults(problem);
  const result = {
    out: full(shape, 0, { device }),
    lse: full(rows, -Infinity, { device }),
    lseResidual: full(rows, 0, { device }),
  };
  const addBlock = (kv: Tensor, block: Block): void => {
    const [out, lse, , lseResidual] = ops.attentionForward(
      problemOf(ring, problem, kv, block),
    ) as Tensor[];
    const soFar = rowsOf(result, ring.dim, block.rows);
    const merged = mergeParts([soFar, { out, lse, lseResidual }], problem.layout ?? 'bshd');
    for (const name of ['out', 'lse', 'lseResidual'] as const) soFar[name].copy_(merged[name]);
  };
  forEachShard(ring, problem, (kv, blocks) => {
    for (const block of blocks) temporaries(() => addBlock(kv, block));
  });
  return { ...result, out: result.out.to(dtype) };
}

/**
 * The gradients of q, k and v, and of the tensors that the score mod has derivatives for, in float32.
 * Each block's weights come from the whole row's `lse`, so its gradients are terms of the whole's.
 */
export function ringBackward(
  ring: Ring,
  problem: Problem,
  result: Result,
  dOut: Tensor,
  dLse: Tensor | undefined,
): Tensor[] {
  const { dim, split } = ring;
  const { q, scoreMod, scoreTensors = [] } = problem;
  const dQ = zerosFor(q);
  const dCaptured = scoreMod?.differentiated().map((place) => zerosFor(scoreTensors[place])) ?? [];
  const addBlock = (kv: Tensor, block: Block, dKv: Tensor): void => {
    const { rows, columns } = block;
    const [dq, dk, dv, , ...sums] = ops.attentionBackward({
      ...problemOf(ring, problem, kv, block),
      ...rowsOf(result, dim, rows),
      dOut: partOf(dOut, dim, rows),
      dLse: dLse && partOf(dLse, 2, rows),
    }) as Tensor[];
    const totals = [partOf(dQ, dim, rows), ...keysAndValues(partOf(dKv, dim, columns), problem)];
    [...totals, ...dCaptured].forEach((sum, i) => sum.add_([dq, dk, dv, ...sums][i]));
  };
  let dKv: Tensor | undefined;
  forEachShard(ring, problem, (kv, blocks) => {
    // The earlier ranks' terms arrive while this one's are computed.
    const earlier = dKv && passOn(dKv, split);
    dKv?.dispose();
    const own = (dKv = zerosFor(kv));
    for (const block of blocks) temporaries(() => addBlock(kv, block, own));
    if (earlier) own.add_(earlier);
    earlier?.dispose();
  });
  return [dQ, ...keysAndValues(passOn(dKv as Tensor, split), problem), ...dCaptured];
}
