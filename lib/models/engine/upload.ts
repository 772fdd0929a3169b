// The host's numbers as a step's inputs.
import * as ft from '../..';

export interface HostArray {
  readonly values: ArrayLike<number>;
  readonly shape: ft.Shape;
}

/** In elements, so that kernels can read each array in vectors. */
const ALIGNMENT = 8;

export const vectorOf = (values: number[]): HostArray => ({ values, shape: [values.length] });
export const rowOf = (values: number[]): HostArray => ({ values, shape: [1, values.length] });
export const columnOf = (values: number[]): HostArray => ({ values, shape: [values.length, 1] });

/** Rows of ints, padded. Each width needs a trace, so it is 16 times a power of `growth`. */
export function tableOf(rows: readonly ArrayLike<number>[], growth = 4): HostArray {
  let width = 16;
  while (rows.some(({ length }) => length > width)) width *= growth;
  const values = new Int32Array(rows.length * width);
  rows.forEach((row, i) => values.set(row, i * width));
  return { values, shape: [rows.length, width] };
}

/** Arrays in one tensor, since each transfer holds the device up for as long as a few kernels. */
export class Packed<Name extends string> {
  readonly whole: ft.Tensor;
  readonly #parts: (HostArray & { name: string; start: number })[];

  constructor(
    arrays: Record<Name, HostArray>,
    device: ft.Device,
    Values: Int32ArrayConstructor | Float32ArrayConstructor = Int32Array,
  ) {
    let size = 0;
    this.#parts = Object.entries<HostArray>(arrays).map(([name, { values, shape }]) => {
      const start = size;
      size += Math.ceil(values.length / ALIGNMENT) * ALIGNMENT;
      return { name, values, shape, start };
    });
    const all = new Values(size);
    for (const { values, start } of this.#parts) all.set(values, start);
    this.whole = ft.tensor(all, { device });
  }

  /** Equal for arrays of the same shapes. */
  get layout(): string {
    return this.#parts.map(({ shape }) => shape.join()).join(' ');
  }

  views(): Record<Name, ft.Tensor> {
    return Object.fromEntries(
      this.#parts.map(({ name, values, shape, start }) => [
        name,
        this.whole.narrow(0, start, values.length).view(shape),
      ]),
    ) as Record<Name, ft.Tensor>;
  }
}
