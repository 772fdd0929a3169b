// The makers of ops' sharding rules.
import { badArgument } from '../../backend/errors';
import { Storage } from '../../backend/storage';
import { axesOf, meshOf, shardingOf, type Mesh, type Split } from '../../backend/world/mesh';
import { listOf, mapTensors, tensorsOf } from '../../core/dispatch/arguments';
import type { NamedTensor } from '../../core/dispatch/arguments';
import { untraced } from '../../core/mode';
import { ops, type Arguments, type Op, type ShardingRule } from '../../core/dispatch/registry';
import { temporaries } from '../../core/scope';
import { denseStrides } from '../../core/shape';
import { localOf, wholeOf } from '../../core/shards';
import { Tensor } from '../../core/tensor';
import { lowered } from '../shared/precision';
import { broadcasting, broadcastOf, chooseSplits, numbered } from './labels';
import type { Label, Labelled, Labels } from './labels';
import { expectDivisible, shardAs, summed, type Gatherer } from './moves';
import { regatherFor, type Gathering } from './regather';

type Result = Tensor | Tensor[];

/** What `run` is told. */
export interface Shards<Args> {
  /** The op itself, or its `standIn`, on the shards, with any arguments replaced. */
  readonly call: (changes?: Partial<Args>, standIn?: (args: Args) => Result) => Result;
  readonly args: Args;
  readonly splitOf: (label: Label | undefined) => Split | undefined;
}

export interface Dims<Args> {
  /** For a list of tensors, a function of each. A tensor that is left out must be whole. */
  readonly args: { readonly [Name in keyof Args]?: Labels | ((tensor: Tensor) => Labels) };
  /** Each output takes as many as it has dims. */
  readonly out: Labels | ((output: number) => Labels);
  /** The label that the op sums over: where that is split, the ranks add up their results. */
  readonly sums?: Label;
  /** For the ops that parameters are gathered for. With `'lowered'`, autocast comes first. */
  readonly gathers?: true | 'lowered';
  /** Refuses what the splits would make wrong, before anything has run. */
  expect?(splitOf: Shards<Args>['splitOf']): void;
  /** Where a shard needs more than the same call. */
  run?(shards: Shards<Args>): Result;
}

/** Has the op check the whole shapes, so that its errors name those and come before any collective. */
function checkWholeShapes(op: Op, args: Arguments): void {
  if ('device' in op.schema) return;
  const blank = ({ tensor: { shape, dtype } }: NamedTensor): Tensor => {
    const storage = new Storage('meta', 0);
    return new Tensor({ storage, offset: 0, shape, strides: denseStrides(shape), dtype });
  };
  untraced(() => temporaries(() => void ops[op.name](mapTensors(args, blank))));
}

function commonMesh(op: Op, operands: readonly Labelled[]): Mesh {
  const [first, ...others] = operands.filter(({ tensor }) => tensor.sharding);
  const mesh = meshOf(first.tensor.sharding) as Mesh;
  const mismatch = others.find(({ tensor }) => meshOf(tensor.sharding) !== mesh);
  if (!mismatch) return mesh;
  throw badArgument(op.name, mismatch.name, `on the mesh of ${first.name}`, mismatch.tensor);
}

/** A target that is changed in place keeps its splits, and the other operands follow it. */
function splitsFor(op: Op, operands: readonly Labelled[], keepsStored: boolean): Map<Label, Split> {
  const target = operands.find(({ name, labels }) => op.mutates?.includes(name) && labels.length);
  return chooseSplits(op.name, target ? [target] : operands, keepsStored);
}

export function byDims<Args>(describe: (args: Args) => Dims<Args>): ShardingRule<Args> {
  return (given, op) => {
    const args = given as Arguments;
    checkWholeShapes(op, args);
    const dims = describe(given);
    const operands = tensorsOf(args).map(({ name, index, tensor }): Labelled => {
      const labels = dims.args[name as keyof Args] ?? [];
      return {
        name: index === undefined ? name : `${name}[${index}]`,
        tensor,
        labels: typeof labels === 'function' ? labels(tensor) : labels,
      };
    });
    const mesh = commonMesh(op, operands);
    const chosen = splitsFor(op, operands, !dims.gathers);
    const splitOf: Shards<Args>['splitOf'] = (label) => chosen.get(label as Label);
    dims.expect?.(splitOf);
    for (const { name, tensor, labels } of operands)
      expectDivisible(op.name, name, tensor, labels.map(splitOf));

    const gatherings: Gathering[] = [];
    const gatherer: Gatherer = (part, gather) => {
      const shard = dims.gathers === 'lowered' ? lowered(part) : part;
      const whole = gather(shard);
      if (op.aliases && whole.storage !== shard.storage) whole.storage.isCopy = true;
      gatherings.push({ shard, whole, gather });
      return whole;
    };
    const varying = axesOf([...chosen.values()]);
    const local = mapTensors(args, ({ tensor }, place) =>
      shardAs(tensor, operands[place].labels.map(splitOf), varying, mesh, gatherer),
    );
    const call: Shards<Args>['call'] = (changes, standIn) => {
      const own = { ...local, ...changes };
      const result = standIn ? standIn(own as Args) : ops[op.name](own);
      const node = listOf(result)[0]?.origin?.node;
      if (node) for (const gathering of gatherings) regatherFor(node, gathering);
      return result;
    };
    const result = dims.run ? dims.run({ call, args: local as Args, splitOf }) : call();

    const assemble = (shard: Tensor, output: number): Tensor => {
      const labels = typeof dims.out === 'function' ? dims.out(output) : dims.out;
      const sharding = shardingOf(shard.shape.map((_, dim) => splitOf(labels[dim])));
      return wholeOf(summed(shard, mesh, splitOf(dims.sums)?.axes ?? []), sharding);
    };
    return Array.isArray(result) ? result.map(assemble) : assemble(result, 0);
  };
}

/** For an op whose tensors broadcast, element by element. */
export const elementwise: ShardingRule<unknown> = byDims<unknown>((args) => {
  const inputs = tensorsOf(args as Arguments);
  const full = broadcastOf(inputs.map(({ tensor }) => tensor));
  const labels = inputs.map(
    ({ name, tensor }) => [name, broadcasting(tensor.shape, full)] as const,
  );
  return { args: Object.fromEntries(labels), out: numbered(full) };
});

/** For an op that works along one dim of `x`, the last by default, and keeps its place. */
export const alongDim: ShardingRule<{ readonly x: Tensor; readonly dim?: number }> = byDims(
  ({ x, dim = -1 }) => ({ args: { x: numbered(x.shape, dim) }, out: numbered(x.shape, dim) }),
);

/** For an op that changes lists of tensors in place, each shard by itself. */
export const shardwise: ShardingRule<unknown> = (args, op) => {
  checkWholeShapes(op, args as Arguments);
  return ops[op.name](mapTensors(args as Arguments, ({ tensor }) => localOf(tensor)));
};
