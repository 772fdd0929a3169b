// A mod may take a short row of a table, work on it pointwise, and sum it. To the kernels a row is only
// a list of scalars.
import { FlashtraceError } from '../../backend/errors';
import type { Storage } from '../../backend/storage';
import type { View } from '../../backend/view';
import { mapTensors, tensorsOf } from '../../core/dispatch/arguments';
import type { Arguments, Op, Spec } from '../../core/dispatch/registry';
import { sameShape } from '../../core/shape';
import { Tensor } from '../../core/tensor';

export const MAX_ROW = 128;

export function noScalarForm(what: string): FlashtraceError {
  return new FlashtraceError(
    'TRACING',
    `${what} has no scalar form. A mod works on one score, with pointwise ops, at() and sums of rows: compute the rest outside it, and index the result`,
  );
}

/** What rows need of the tracer. */
export interface Elements {
  /** A tensor with no memory, of the same dtype as `like`. */
  blank(like: Tensor, length: number): Tensor;
  /** The index of a row's element. */
  place(index: number): Tensor;
  apply(op: Op, args: Arguments): Tensor | Tensor[];
}

export class Rows {
  /** A scope may dispose of a scalar's handle and keep its row's, so these are not handles to use. */
  private readonly elements = new Map<Storage, readonly View[]>();

  constructor(private readonly scalars: Elements) {}

  /** The row of `element(0)`, `element(1)` and so on. */
  of(length: number, element: (index: number) => Tensor): Tensor {
    const all = Array.from({ length }, (_, index) => element(index));
    const row = this.scalars.blank(all[0], length);
    this.elements.set(row.storage, all);
    return row;
  }

  /** The result of an op on a row, if it has one and the op is one that rows have. */
  apply(op: Op, args: Arguments): Tensor | undefined {
    if (this.elements.size === 0) return undefined;
    const row = tensorsOf(args).find(({ tensor }) => this.elements.has(tensor.storage))?.tensor;
    if (!row) return undefined;
    const [length] = row.shape;
    if (op.name === 'sum' || op.name === 'mean') {
      const terms = Array.from({ length }, (_, index) => this.element(row, index));
      const counted = terms.map((x) => x.to(x.dtype === 'bool' ? 'int32' : x.dtype));
      const sum = counted.reduce((total, term) => total.add(term));
      return op.name === 'mean' ? sum.div(length) : sum;
    }
    const isPointwise = !op.aliases && !op.prepare && !('dim' in args || 'dims' in args);
    if (!isPointwise || !sameShape((op.meta(args) as Spec).shape, row.shape))
      throw noScalarForm(`${op.name} of a row`);
    return this.of(length, (index) => {
      const own = mapTensors(args, ({ tensor }) => this.element(tensor, index));
      return this.scalars.apply(op, own) as Tensor;
    });
  }

  /** Of a row, of a captured vector as long, or of a scalar, which is its own every element. */
  private element(x: Tensor, index: number): Tensor {
    const known = this.elements.get(x.storage);
    if (!known) return x.numel() === 1 ? x.view([]) : x.at(this.scalars.place(index));
    const element = new Tensor(known[index]);
    return x.historyVersion === undefined ? element.detach() : element;
  }
}
