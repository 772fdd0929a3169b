// What the passes for Hopper's own product know of its kernels, before any source is written.
import { viewOf, type View } from '../../backend/view';
import { movedBy } from '../../ir/emit-epilogue';
import type { Part } from '../../ir/emit-product';
import type { Work } from '../../ir/product';
import { read, traceElements, write } from '../../ir/trace';
import type { Summing } from '../passes/product-sums';
import { writtenBy } from './kernel';

export type NamedPart = Part & { readonly name: string };

/** By a unit's place: the parts of the kernel in its stead, or none if another kernel has taken it on. */
export type Products = Map<number, NamedPart[]>;

export function storing(name: string, { sum, out }: Summing): NamedPart {
  const { shape } = sum;
  const view = viewOf(out, { shape, strides: [shape[1], 1] });
  const expression = traceElements(shape, () => write(view, read(view)));
  return { name, sums: [sum], epilogue: { expression, results: [out.storage], totals: [] } };
}

export const workOf = ({ sums, epilogue }: Part): Work => ({
  sums,
  expression: epilogue.expression,
  moved: movedBy(epilogue),
});

export const writtenByPart = ({ epilogue: { expression, totals, statistic } }: Part): View[] => [
  ...writtenBy(expression, totals),
  ...(statistic ? [statistic.rstd] : []),
];
