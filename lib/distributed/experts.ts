// Mixtures of experts, on one device or with the experts split over an axis of a mesh.
import { badArgument, FlashtraceError } from '../backend/errors';
import { axesOf, describeSplit, meshOf, shardingOf, type Split } from '../backend/world/mesh';
import { expect, expectDtype, expectFloating, expectShape, expectTensor } from '../core/checks';
import { check, KINDS, readOptions } from '../core/checks';
import { expectSyncFunction } from '../core/mode';
import { temporaries } from '../core/scope';
import { wholeOf } from '../core/shards';
import type { Tensor } from '../core/tensor';
import { allGather, allToAll } from '../ops/collectives';
import { lowered } from '../ops/shared/precision';
import { cat } from '../ops/layout/joins';
import { tensor } from '../ops/host/data';
import { embedding } from '../ops/indexing/lookup';
import { noRule } from '../ops/sharding/labels';
import { shardAs, summed } from '../ops/sharding/moves';
import { collected, combined, dispatched, slotsOf, weighed, weightedSum } from './expert-slots';

/** Each token's experts, as int32, and their weights. Both are `[tokens, chosen]`. */
export interface Routing {
  readonly indices: Tensor;
  readonly weights: Tensor;
}

/** Maps `[rows, width]` to `[rows, outputWidth]`. It gets its own slice of each stacked parameter. */
export type Expert = (rows: Tensor, ...parameters: Tensor[]) => Tensor;

export interface MixOptions {
  /**
   * What `expert` computes, for all experts at once, as with `groupedMatmul`. Its rows are in the order
   * of their experts, and `offsets` has the row at which each expert's end. It runs in place of `expert`
   * where nothing is sharded. Nothing is then read to the host, and `compile` makes one graph of it.
   * Under autocast, the rows come in its dtype.
   *
   * `weigh` multiplies each row of a matrix by its routing weight. A function that calls it, once, applies
   * the weights itself. If the experts end in a product without a bias, a compiled step that weighs that
   * product's input is faster than one that leaves the weights to `mixExperts`, and takes less memory.
   */
  grouped?: (rows: Tensor, offsets: Tensor, weigh: (rows: Tensor) => Tensor) => Tensor;
}

type Grouped = Required<MixOptions>['grouped'];

const WHERE = 'mixExperts';
const OPTIONS = {
  grouped: check<Grouped>('a function', (value) => typeof value === 'function'),
};

/** For a slot that no expert of this rank is to fill. */
const NONE = -1;

const rowsOf = (table: Tensor, rows: Int32Array): Tensor =>
  embedding(tensor(rows, { device: table.device }), table);

function expectRows(name: string, result: Tensor, rows: number): Tensor {
  if (expectTensor(WHERE, name, result).ndim === 2 && result.shape[0] === rows) return result;
  throw badArgument(WHERE, name, `[${rows}, width]`, result, 'SHAPE_MISMATCH');
}

/** The slots of each key from 0 to below `count`, in order. */
function slotsBy(keys: Int32Array, count: number): number[][] {
  const groups = Array.from({ length: count }, (): number[] => []);
  keys.forEach((key, slot) => key !== NONE && groups[key].push(slot));
  return groups;
}

/** A row for each slot: the result of its expert, or zeros. Each row of `x` has `chosen` slots in turn. */
function applyExperts(
  x: Tensor,
  chosen: number,
  experts: Int32Array,
  parameters: readonly Tensor[],
  apply: Expert,
): Tensor {
  const slots = slotsBy(experts, parameters[0].shape[0]);
  const order = Int32Array.from(slots.flat());
  const sorted = rowsOf(
    x,
    order.map((slot) => Math.floor(slot / chosen)),
  );
  // A rank with no rows still calls an expert, so that its backward pass has the others' collectives.
  const used = order.length > 0 ? [...slots.keys()].filter((i) => slots[i].length > 0) : [0];
  const slices = parameters.map((stacked) => stacked.unbind(0));
  const results = sorted.split(used.map((expert) => slots[expert].length)).map((rows, i) => {
    const result = apply(rows, ...slices.map((all) => all[used[i]]));
    return expectRows("each expert's result", result, rows.shape[0]);
  });
  const places = new Int32Array(experts.length).fill(order.length);
  order.forEach((slot, place) => (places[slot] = place));
  if (order.length < experts.length) results.push(results[0].newFull([1, results[0].shape[1]], 0));
  return rowsOf(cat(results), places);
}

/** `applyExperts`, where each row goes to the rank that has its expert, and its result comes back. */
function applyAcross(
  { ranks }: Split,
  ...[x, chosen, experts, parameters, apply]: Parameters<typeof applyExperts>
): Tensor {
  const { device } = x;
  const perRank = parameters[0].shape[0];
  const owners = experts.map((expert) => Math.floor(expert / perRank));
  const slots = slotsBy(owners, ranks.length);
  // The parts of an all-to-all have one size, so each is padded to the longest of any rank.
  const longest = tensor(Int32Array.of(Math.max(...slots.map(({ length }) => length))), { device });
  const capacity = Number(allGather({ x: longest, ranks }).max().item());
  const [tokens, sentExperts] = [0, NONE].map((padding) =>
    new Int32Array(ranks.length * capacity).fill(padding),
  );
  const places = new Int32Array(experts.length);
  slots.forEach((own, owner) =>
    own.forEach((slot, i) => {
      const place = (places[slot] = owner * capacity + i);
      tokens[place] = Math.floor(slot / chosen);
      sentExperts[place] = experts[slot] % perRank;
    }),
  );
  const exchange = (rows: Tensor): Tensor => {
    const parts = rows.view([ranks.length, capacity, ...rows.shape.slice(1)]);
    return allToAll({ x: parts, ranks }).flatten(0, 1);
  };
  const received = exchange(tensor(sentExperts, { device })).dataSync() as Int32Array;
  const results = applyExperts(exchange(rowsOf(x, tokens)), 1, received, parameters, apply);
  return rowsOf(exchange(results), places);
}

function expectArguments(x: Tensor, routing: Routing, parameters: readonly Tensor[]): void {
  if (expectTensor(WHERE, 'x', x).ndim !== 2)
    throw badArgument(WHERE, 'x', '[tokens, width]', x, 'SHAPE_MISMATCH');
  const indices = expectTensor(WHERE, 'routing.indices', (routing as Routing | null)?.indices);
  const weights = expectTensor(WHERE, 'routing.weights', routing.weights);
  expectDtype(WHERE, 'routing.indices', indices, 'int32');
  if (indices.ndim !== 2 || indices.shape[0] !== x.shape[0])
    throw badArgument(
      WHERE,
      'routing.indices',
      `[${x.shape[0]}, chosen]`,
      indices,
      'SHAPE_MISMATCH',
    );
  expectShape(WHERE, 'routing.weights', weights, indices.shape, 'like routing.indices');
  expectFloating(WHERE, 'routing.weights', weights);
  const count = expect(WHERE, 'parameters', parameters, KINDS.tensors).at(0)?.shape.at(0);
  if (!count || parameters.some(({ shape }) => shape[0] !== count)) {
    const expected = 'one or more tensors, each with a slice for every expert along dim 0';
    throw badArgument(WHERE, 'parameters', expected, parameters, 'SHAPE_MISMATCH');
  }
}

function readIndices(indices: Tensor, count: number): Int32Array {
  const experts = indices.dataSync() as Int32Array;
  const stray = experts.find((expert) => expert < 0 || expert >= count);
  if (stray === undefined) return experts;
  const expected = `from 0 to ${count - 1}`;
  throw badArgument(WHERE, 'each of routing.indices', expected, stray, 'INDEX_OUT_OF_RANGE');
}

/** How some tensors are split along dim 0, which is the only split that they may have but `fullyShard`'s. */
function leadingSplit(name: string, tensors: readonly Tensor[]): Split | undefined {
  const splits = tensors.flatMap(({ sharding = [] }) => sharding.slice(1));
  const inner = splits.find((split) => split && !split.stored);
  if (inner) throw noRule(WHERE, `${name} with a later dim split over ${describeSplit(inner)}`);
  return tensors.map(({ sharding }) => sharding?.[0]).find(Boolean);
}

function mixShards(x: Tensor, routing: Routing, parameters: readonly Tensor[], apply: Expert) {
  const tokens = [x, routing.indices, routing.weights];
  const [mesh, ...others] = [...tokens, ...parameters].flatMap((t) => meshOf(t.sharding) ?? []);
  if (others.some((other) => other !== mesh)) throw noRule(WHERE, 'tensors on two meshes');
  const byToken = leadingSplit('x or routing', tokens);
  const byExpert = leadingSplit('a parameter', parameters);
  const [tokenAxes, expertAxes] = [axesOf([byToken]), axesOf([byExpert])];
  // The axes along which ranks have the same tokens, and other experts.
  const repeated = expertAxes.filter((axis) => !tokenAxes.includes(axis));
  if (repeated.length > 0 && repeated.length < expertAxes.length)
    throw noRule(WHERE, "tokens that are split over only some of the experts' axes");

  const shardOf = (whole: Tensor, split: Split | undefined): Tensor =>
    shardAs(whole, [split], [...tokenAxes, ...repeated], mesh);
  const [rows, indices, weights] = tokens.map((whole) => shardOf(whole, byToken));
  const own = parameters.map((whole) => shardOf(whole, byExpert));
  const experts = readIndices(indices, parameters[0].shape[0]);
  const [chosen, perRank] = [indices.shape[1], own[0].shape[0]];
  const ownExpert = (expert: number): number =>
    Math.floor(expert / perRank) === (byExpert?.index ?? 0) ? expert % perRank : NONE;
  const results =
    byExpert && byExpert.ranks.length > 1 && repeated.length === 0
      ? applyAcross(byExpert, rows, chosen, experts, own, apply)
      : applyExperts(rows, chosen, experts.map(ownExpert), own, apply);
  const sums = summed(weightedSum(results, weights), mesh, repeated);
  return wholeOf(sums, shardingOf([byToken, undefined]));
}

function mixGroups(
  x: Tensor,
  { indices, weights }: Routing,
  count: number,
  grouped: Grouped,
): Tensor {
  const slots = slotsOf(indices, count);
  const use = { hasWeighed: false };
  const weigh = (rows: Tensor): Tensor => {
    if (use.hasWeighed)
      throw new FlashtraceError('INVALID_ARGUMENT', `${WHERE}: grouped may call weigh only once`);
    use.hasWeighed = true;
    return weighed(expectRows("weigh's argument", rows, indices.numel()), weights, slots);
  };
  const results = grouped(dispatched(lowered(x), slots), slots.ends, weigh);
  expectRows("grouped's result", results, indices.numel());
  return use.hasWeighed ? collected(results, slots) : combined(results, weights, slots);
}

/**
 * A mixture of experts: sends each row of `x`, `[tokens, width]`, through the experts that `routing`
 * chose for it, and gives the weighted sum of their results. No token is dropped. Each of `parameters`
 * stacks the experts along dim 0, and `expert` may use no other tensor that needs a gradient on a mesh.
 *
 * Where dim 0 of the parameters is split over an axis, each rank runs only its own experts. Tokens that
 * are split over that axis too travel to them by an all-to-all. Otherwise the ranks sum their results.
 *
 * Without `grouped`, or on a mesh, it reads the indices to the host, and its shapes follow them, so
 * `compile` would trace it again at nearly every call. Random draws within `expert` differ from one process's on a mesh.
 */
export function mixExperts(
  x: Tensor,
  routing: Routing,
  parameters: readonly Tensor[],
  expert: Expert,
  options?: MixOptions,
): Tensor {
  const { grouped } = readOptions(WHERE, options, OPTIONS);
  expectArguments(x, routing, parameters);
  expectSyncFunction(WHERE, expert);
  const { indices, weights } = routing;
  return temporaries(() => {
    if ([x, indices, weights, ...parameters].some(({ sharding }) => sharding))
      return mixShards(x, routing, parameters, expert).to(x.dtype);
    const [count] = parameters[0].shape;
    if (grouped) return mixGroups(x, routing, count, grouped).to(x.dtype);
    const results = applyExperts(
      x,
      indices.shape[1],
      readIndices(indices, count),
      parameters,
      expert,
    );
    return weightedSum(results, weights).to(x.dtype);
  });
}
