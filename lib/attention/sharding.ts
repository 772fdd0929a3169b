// Attention on shards. Batches and heads are independent. Where the ranks that split the sequence can
// share out the key heads, that split is traded for one of the heads on the way in, and back on the way
// out. Otherwise the keys go round a ring.
import { FLOAT8 } from '../backend/view';
import type { Mesh, PartitionSpec, Split } from '../backend/world/mesh';
import { expectTensor } from '../core/checks';
import type { ShardingRule } from '../core/dispatch/registry';
import type { Tensor } from '../core/tensor';
import { full } from '../ops/creation';
import { broadcasting, noRule, type Labels } from '../ops/sharding/labels';
import { impliedMesh, readSpec, resharded } from '../ops/sharding/marks';
import { gathered, ownPart, swapped } from '../ops/sharding/moves';
import { byDims, type Shards } from '../ops/sharding/rules';
import { sharedBlocks } from './mods/blocks';
import { offsetMods } from './mods/offsets';
import { extentOf } from './mods/problem';
import { sizesOf, type Problem } from './problem';
import { expectRingOptions, ringAttention } from './ring';

type Args = Problem & { readonly returnSDmask?: boolean; readonly outputOnly?: boolean };
type Qkv = Record<'q' | 'k' | 'v', Tensor>;

const UNSHARDED = ['blockTable', 'returnSDmask'] as const;

const countOf = (split: Split | undefined): number => split?.ranks.length ?? 1;

/**
 * The shard's problem, whose dropout and mods count sequences and heads as the whole's would. `more` is
 * how many of the shard's own heads come before those that are attended to.
 */
function inWhole({ args, splitOf }: Shards<Args>, more?: number): Args {
  const { sequences, heads } = sizesOf(args);
  const [byBatch, byHeads] = [splitOf('b'), splitOf('h')];
  const sequence = byBatch && byBatch.index * sequences;
  const head = byHeads ? byHeads.index * heads + (more ?? 0) : more;
  return {
    ...args,
    ...offsetMods(args, { sequence, head }),
    batchOffset: (args.batchOffset ?? 0) + (sequence ?? 0),
    headOffset: (args.headOffset ?? 0) + (head ?? 0),
  };
}

/** Each rank classifies only its own blocks of a mask mod. */
function attend({ call }: Shards<Args>, problem: Args): Tensor[] {
  const { maskMod: expression, maskTensors: tensors = [], blocks } = problem;
  const own =
    blocks?.contiguous() ??
    (expression && sharedBlocks({ expression, tensors }, extentOf(problem)));
  return call({ ...problem, blocks: own }) as Tensor[];
}

function allSegmentIds({ segmentIdsQ: q, segmentIdsKv: kv }: Args, sequence: Split): Partial<Args> {
  const [segmentIdsQ, segmentIdsKv] = [q, kv].map((ids) => ids && gathered(ids, 1, sequence, true));
  return { segmentIdsQ, segmentIdsKv };
}

function attendByHeads(shards: Shards<Args>, sequence: Split): Tensor[] {
  const { args } = shards;
  const layout = args.layout ?? 'bshd';
  const [s, h] = [layout.indexOf('s'), layout.indexOf('h')];
  const [q, k, v] = [args.q, args.k, args.v].map((x) => swapped(x, s, h, sequence));
  const ownHeads = (x: Tensor | undefined, dim: number): Tensor | undefined =>
    x && (x.shape.at(dim) ?? 1) > 1 ? ownPart(x, x.ndim + dim, sequence) : x;
  const [out, lse, rngState, lseResidual] = attend(shards, {
    ...inWhole(shards, sequence.index * q.shape[h]),
    ...{ q, k, v, bias: ownHeads(args.bias, -3), blocks: ownHeads(args.blocks, -3) },
    ...{ alibiSlopes: ownHeads(args.alibiSlopes, -1), sinks: ownHeads(args.sinks, -1) },
    ...allSegmentIds(args, sequence),
  });
  const byQuery = (rows: Tensor): Tensor => swapped(rows, 1, 2, sequence);
  return [swapped(out, h, s, sequence), byQuery(lse), rngState, byQuery(lseResidual)];
}

function attendInRing(shards: Shards<Args>, sequence: Split): Tensor[] {
  const problem = { ...inWhole(shards), ...allSegmentIds(shards.args, sequence) };
  const { out, lse, lseResidual } = ringAttention(problem, sequence);
  return [out, lse, full([0], 0, { dtype: 'int32', device: out.device }), lseResidual];
}

const byLabels = byDims<Args>((args) => {
  const { layout = 'bshd', k, bias, blocks, alibiSlopes } = args;
  const unsharded = UNSHARDED.find((name) => args[name]);
  if (unsharded) throw noRule('attention', `sharded tensors with ${unsharded}`);
  if (k.dtype === FLOAT8) throw noRule('attention', `${FLOAT8} inputs`);
  const { batch, heads, queries, keys } = sizesOf(args);
  const kvHeads = k.shape[layout.indexOf('h')];
  const packed = layout === 'thd';
  const dims: Labels = [...layout].map((letter) => ('bsh'.includes(letter) ? letter : undefined));
  // Every rank reads a lone key head.
  const kvDims = dims.map((label) => (label === 'h' && kvHeads === 1 ? undefined : label));
  const [b, tokens] = packed ? [undefined, []] : ['b', ['b', 's']];
  const rows = packed ? ['h'] : ['b', 'h', 's'];
  const isRing = (splitOf: Shards<Args>['splitOf']): boolean =>
    countOf(splitOf('s')) > 1 && kvHeads % (countOf(splitOf('h')) * countOf(splitOf('s'))) !== 0;
  return {
    args: {
      ...{ q: dims, k: kvDims, v: kvDims, sinks: ['h'], kvLengths: [b], kvStarts: [b] },
      ...{ segmentIdsQ: tokens, segmentIdsKv: tokens },
      alibiSlopes: alibiSlopes?.ndim === 2 ? [b, 'h'] : ['h'],
      bias: bias && broadcasting(bias.shape, [batch, heads, queries, keys], [b, 'h']),
      blocks: blocks && broadcasting(blocks.shape.slice(0, 2), [batch, heads], [b, 'h']),
    },
    out: (output) => [dims, rows, [], rows][output],
    gathers: 'lowered',
    expect(splitOf) {
      if (isRing(splitOf)) expectRingOptions(args, splitOf('s') as Split);
    },
    run(shards) {
      const sequence = shards.splitOf('s');
      if (!sequence) return attend(shards, inWhole(shards));
      return (isRing(shards.splitOf) ? attendInRing : attendByHeads)(shards, sequence);
    },
  };
});

/** The ranks trade and merge all of the results. */
export const attentionSharding: ShardingRule<Args> = (args, op) =>
  byLabels({ ...args, outputOnly: undefined }, op);

/** q, k and v, each split as `spec` says. `name` is the spec's. */
export function partitioned(
  where: string,
  name: string,
  given: Qkv,
  spec: PartitionSpec,
  layout: string,
  mesh?: Mesh,
): Qkv {
  const names = ['q', 'k', 'v'] as const;
  const tensors = names.map((each) => expectTensor(where, each, given[each]));
  const wanted = readSpec(where, name, spec, mesh ?? impliedMesh(where, tensors), layout.length);
  const h = layout.indexOf('h');
  const [q, k, v] = tensors.map((x, i) => {
    const isLoneHead = i > 0 && x.shape[h] === 1;
    return resharded(where, names[i], x, isLoneHead ? wanted.with(h, undefined) : wanted);
  });
  return { q, k, v };
}
