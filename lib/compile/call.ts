// One call of a compiled function: all that it brings which a trace can depend on.
import { formatShape } from '../backend/errors';
import { describeSharding } from '../backend/world/mesh';
import { mode } from '../core/mode';
import { Tensor } from '../core/tensor';
import { historyOf } from './guards';
import { Inputs } from './inputs';
import { describeLeaf, identityOf, namedLeaves, Skeleton } from './tree';

/** Readable values by name, such as `[2, 3]` for `args[0].shape`. */
export type Facts = ReadonlyMap<string, string>;

export class Call {
  readonly inputs: Inputs;
  /** Equal for two calls that differ only in their tensors' values. */
  readonly key: string;
  private readonly skeleton: Skeleton;

  constructor(
    where: string,
    readonly self: unknown,
    readonly args: unknown[],
  ) {
    const tensors: Tensor[] = [];
    this.skeleton = new Skeleton(args, tensors);
    for (const tensor of tensors) tensor.expectUsable(where, 'an argument');
    this.inputs = new Inputs(tensors);
    this.key = `${identityOf(self)} ${this.skeleton.key()} ${this.inputs.signature()} ${mode.grad} ${mode.autocast} ${mode.deterministic}`;
  }

  /** A copy of the arguments, with these in place of their tensors. */
  argsWith(standIns: readonly Tensor[]): unknown[] {
    return this.skeleton.filled(standIns) as unknown[];
  }

  shapes(): string {
    return this.inputs.tensors.map(({ shape }) => formatShape(shape)).join();
  }

  /** What `key` stands for. */
  facts(): Facts {
    const leaves = this.args.flatMap((arg, i) => namedLeaves(arg, `args[${i}]`));
    const names = leaves.filter(([, leaf]) => leaf instanceof Tensor).map(([name]) => name);
    return new Map([
      ...leaves.flatMap(([name, leaf]): [string, string][] =>
        leaf instanceof Tensor ? this.factsOf(leaf, name, names) : [[name, describeLeaf(leaf)]],
      ),
      ...(this.self === undefined ? [] : [['this', describeLeaf(this.self)] as const]),
      ['grad mode', mode.grad ? 'on' : 'off'],
      ['autocast', mode.autocast ?? 'off'],
      ['setDeterministic', String(mode.deterministic)],
    ]);
  }

  private factsOf(tensor: Tensor, name: string, names: readonly string[]): [string, string][] {
    const [twin, neighbour] = [tensor, tensor.storage].map(
      (thing) => names[this.inputs.placeOf(thing) as number],
    );
    const distance = this.inputs.distanceOf(tensor);
    const memory =
      twin !== name
        ? `that of ${twin}, the same tensor`
        : `${neighbour === name ? 'apart from earlier arguments' : `shared with ${neighbour}`}${distance > 0 ? `, from element ${distance}` : ''}`;
    return [
      [`${name}.shape`, formatShape(tensor.shape)],
      [`${name}.strides`, formatShape(tensor.strides)],
      [`${name}.dtype`, tensor.dtype],
      [`${name}.device`, tensor.device + describeSharding(tensor.sharding)],
      [`${name}.requiresGrad`, historyOf(tensor)],
      [`the memory of ${name}`, memory],
    ];
  }
}
