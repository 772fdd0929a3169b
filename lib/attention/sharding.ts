// Attention on shards. Batches and heads are independent. A split of the sequence is traded for one
// of the heads on the way in, and back on the way out.
import { badArgument } from '../backend/errors';
import { FLOAT8 } from '../backend/view';
import { describeSplit, type Mesh, type PartitionSpec, type Split } from '../backend/world/mesh';
import { expectTensor } from '../core/checks';
import type { Tensor } from '../core/tensor';
import { broadcasting, noRule, type Labels } from '../ops/sharding/labels';
import { impliedMesh, readSpec, resharded } from '../ops/sharding/marks';
import { gathered, ownPart, swapped } from '../ops/sharding/moves';
import { byDims, type Shards } from '../ops/sharding/rules';
import { sizesOf, type Problem } from './problem';

type Args = Problem & { readonly returnSDmask?: boolean };
type Qkv = Record<'q' | 'k' | 'v', Tensor>;

const UNSHARDED = ['scoreMod', 'maskMod', 'blocks', 'blockTable', 'returnSDmask'] as const;

const countOf = (split: Split | undefined): number => split?.ranks.length ?? 1;

/** With the splits that the rule found, but none of the sequence. */
function attend({ call, args, splitOf }: Shards<Args>, changes: Partial<Args> = {}, more = 0) {
  const { sequences, heads } = sizesOf(args);
  return call({
    ...changes,
    batchOffset: (args.batchOffset ?? 0) + (splitOf('b')?.index ?? 0) * sequences,
    headOffset: (args.headOffset ?? 0) + (splitOf('h')?.index ?? 0) * heads + more,
  }) as Tensor[];
}

function attendByHeads(shards: Shards<Args>, sequence: Split): Tensor[] {
  const { args } = shards;
  const layout = args.layout ?? 'bshd';
  const [s, h] = [layout.indexOf('s'), layout.indexOf('h')];
  const [q, k, v] = [args.q, args.k, args.v].map((x) => swapped(x, s, h, sequence));
  const ownHeads = (x: Tensor | undefined, dim: number): Tensor | undefined =>
    x && (x.shape.at(dim) ?? 1) > 1 ? ownPart(x, x.ndim + dim, sequence) : x;
  const allIds = (ids: Tensor | undefined): Tensor | undefined =>
    ids && gathered(ids, 1, sequence, true);
  const changes = {
    ...{ q, k, v, bias: ownHeads(args.bias, -3) },
    ...{ alibiSlopes: ownHeads(args.alibiSlopes, -1), sinks: ownHeads(args.sinks, -1) },
    ...{ segmentIdsQ: allIds(args.segmentIdsQ), segmentIdsKv: allIds(args.segmentIdsKv) },
  };
  const [out, lse, rngState, lseResidual] = attend(shards, changes, sequence.index * q.shape[h]);
  const byQuery = (rows: Tensor): Tensor => swapped(rows, 1, 2, sequence);
  return [swapped(out, h, s, sequence), byQuery(lse), rngState, byQuery(lseResidual)];
}

export const attentionSharding = byDims<Args>((args) => {
  const { layout = 'bshd', k, bias, alibiSlopes } = args;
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
  return {
    args: {
      ...{ q: dims, k: kvDims, v: kvDims, sinks: ['h'], kvLengths: [b], kvStarts: [b] },
      ...{ segmentIdsQ: tokens, segmentIdsKv: tokens },
      alibiSlopes: alibiSlopes?.ndim === 2 ? [b, 'h'] : ['h'],
      bias: bias && broadcasting(bias.shape, [batch, heads, queries, keys], [b, 'h']),
    },
    out: (output) => [dims, rows, [], rows][output],
    gathers: 'lowered',
    expect(splitOf) {
      const [byHeads, bySequence] = [splitOf('h'), splitOf('s')];
      const ways = countOf(byHeads) * countOf(bySequence);
      if (kvHeads % ways === 0 || (kvHeads === 1 && countOf(bySequence) === 1)) return;
      const why = bySequence
        ? `the split of the sequence over ${describeSplit(bySequence)} is traded for a split of the heads`
        : 'each rank must have whole groups of query heads, with their key heads';
      const expected = `a multiple of ${ways}, since ${why}`;
      throw badArgument(
        'attention',
        "the number of k's heads",
        expected,
        kvHeads,
        'SHAPE_MISMATCH',
      );
    },
    run(shards) {
      const sequence = shards.splitOf('s');
      return sequence ? attendByHeads(shards, sequence) : attend(shards);
    },
  };
});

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
