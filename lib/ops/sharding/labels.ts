// Most sharding rules only name an op's dims, as an einsum does. Dims of one name are split alike,
// and a dim with no name must be whole.
import { FlashtraceError } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { axesOf, describeSplit, sameSplit, type Split } from '../../backend/world/mesh';
import { broadcastShapes } from '../../core/shape';
import type { Tensor } from '../../core/tensor';

export type Label = string | number;
export type Labels = readonly (Label | undefined)[];

export interface Labelled {
  readonly name: string;
  readonly tensor: Tensor;
  readonly labels: Labels;
}

/** The dims' own numbers, but for those that must be `whole`. */
export function numbered({ length }: Shape, ...whole: number[]): Labels {
  const isWhole = (dim: number): boolean => whole.includes(dim) || whole.includes(dim - length);
  return Array.from({ length }, (_, dim) => (isWhole(dim) ? undefined : dim));
}

/** For a shape that broadcasts to `full`, whose dims have `labels`. A repeated dim has none. */
export function broadcasting(shape: Shape, full: Shape, labels = numbered(full)): Labels {
  const added = full.length - shape.length;
  return shape.map((size, dim) => (size === full[dim + added] ? labels[dim + added] : undefined));
}

export function broadcastOf(tensors: readonly Tensor[]): Shape {
  return broadcastShapes(
    'sharding',
    tensors.map(({ shape }) => shape),
  );
}

export function noRule(op: string, why: string): FlashtraceError {
  return new FlashtraceError(
    'NOT_SUPPORTED',
    `${op} has no sharding rule for ${why}. Use markSharding to split it another way, or not at all`,
  );
}

function* splitDims(operands: readonly Labelled[]) {
  for (const { name, tensor, labels } of operands) {
    for (const [dim, split] of tensor.sharding?.entries() ?? [])
      if (split) yield { name, tensor, dim, split, label: labels[dim] };
  }
}

/** The split of each label that has one. Without `keepsStored`, every stored split is gathered. */
export function chooseSplits(
  op: string,
  operands: readonly Labelled[],
  keepsStored: boolean,
): Map<Label, Split> {
  const chosen = new Map<Label, Split>();
  const clash = (label: Label, split: Split): Split | undefined => {
    const own = chosen.get(label);
    if (own) return sameSplit(own, split) ? undefined : own;
    return [...chosen.values()].find(({ axes }) => axes.some((axis) => split.axes.includes(axis)));
  };
  for (const { name, dim, split, label } of splitDims(operands)) {
    if (split.stored) continue;
    const given = `${name} with dim ${dim} split over ${describeSplit(split)}`;
    if (label === undefined) throw noRule(op, `${given}, since it needs that dim whole`);
    const other = clash(label, split);
    if (other) {
      const place = other === chosen.get(label) ? 'the matching dim' : 'another dim';
      throw noRule(op, `${given}, beside ${place} split over ${describeSplit(other)}`);
    }
    chosen.set(label, split);
  }
  // A stored split stays only in work on that tensor's own scale, as an optimizer's is.
  const working = axesOf([...chosen.values()]);
  for (const { tensor, split, label } of keepsStored ? splitDims(operands) : []) {
    if (label === undefined || chosen.has(label) || clash(label, split)) continue;
    if (working.every((axis) => axesOf(tensor.sharding).includes(axis))) chosen.set(label, split);
  }
  return chosen;
}
