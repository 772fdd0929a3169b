// A linear layer whose weight is quantised. It runs, and does not learn.
import * as ft from '../..';
import { kind, KINDS } from '../checks';
import { asOwn } from '../snapshot';

const { Buffer, Module } = ft.nn;

export const GROUP_SIZE = kind<number>(
  'a multiple of 8',
  (size) => KINDS.count.test(size) && size % 8 === 0,
);

/** Rows of codes are multiples of 8, so other widths get zeros at the end. */
export function padded(x: ft.Tensor): ft.Tensor {
  const spare = -(x.shape.at(-1) as number) & 7;
  return spare ? ft.cat([x, x.newFull(x.shape.with(-1, spare), 0)], -1) : x;
}

export interface StoredWeight extends ft.QuantizedWeight {
  /** int32: the input that each column of the codes is for, where that is not their own order. */
  readonly order?: ft.Tensor;
}

export class QuantizedLinear extends Module {
  codes: ft.nn.Buffer;
  scales: ft.nn.Buffer;
  zeros: ft.nn.Buffer | undefined;
  order: ft.nn.Buffer | undefined;
  readonly groupSize: number;

  constructor(
    { codes, scales, zeros, order, groupSize }: StoredWeight,
    public bias: ft.nn.Parameter | null,
  ) {
    super();
    [this.codes, this.scales] = [new Buffer(codes), new Buffer(scales)];
    [this.zeros, this.order] = [zeros, order].map((part) => part && new Buffer(part));
    this.groupSize = groupSize;
    asOwn(this);
  }

  forward(x: ft.Tensor): ft.Tensor {
    const { codes, zeros, order, groupSize } = this;
    // The module's `to` converts every floating buffer.
    const scales = this.scales.dtype === 'float32' ? this.scales : this.scales.to('float32');
    const input = padded(order ? x.indexSelect(-1, order) : x);
    return ft.quantizedLinear(input, { codes, scales, zeros, groupSize }, this.bias);
  }
}

export function expectNotQuantized(where: string, model: ft.nn.Module): void {
  if (!model.modules().some((module) => module instanceof QuantizedLinear)) return;
  throw new ft.FlashtraceError(
    'NOT_SUPPORTED',
    `${where}: the model is quantised, and so can only be run. Use one that is not`,
  );
}
