// Linear layers whose weights are stored in four or eight bits.
import { badArgument } from '../../backend/errors';
import { FLOAT8 } from '../../backend/view';
import {
  check,
  expect,
  expectDtype,
  expectFloating,
  expectShape,
  isPlainObject,
  numberThat,
  oneOf,
} from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { ArgumentsOf } from '../../core/dispatch/registry';
import { refuseGradient } from '../../core/float8';
import { Tensor } from '../../core/tensor';
import { ones } from '../creation';
import { dense } from '../layout/copies';
import { cat } from '../layout/joins';
import { expectLayout } from '../shared/operands';
import { lowered } from '../shared/precision';

/**
 * A weight `[outFeatures, inFeatures]` whose elements are `scale * (code - zero)`. Each row has a
 * scale, and in int4 a zero, for every `groupSize` columns. Its last group may be short.
 * `inFeatures` and `groupSize` are multiples of 8.
 */
export interface QuantizedWeight {
  /** float8_e4m3, or int32 `[outFeatures, inFeatures / 8]` with eight codes from the lowest bits up. */
  readonly codes: Tensor;
  /** float32 `[outFeatures, groups]`. */
  readonly scales: Tensor;
  /** uint8 `[outFeatures, groups]`, each from 0 to 15, for int4 alone. */
  readonly zeros?: Tensor;
  readonly groupSize: number;
}

export const GROUP_SIZE = numberThat(
  'a multiple of 8, up to 2³⁰',
  (size) => size > 0 && size % 8 === 0 && size <= 2 ** 30,
);
const FLOAT = oneOf('float32', 'float16', 'bfloat16');
const WEIGHT_SCHEMA = {
  codes: 'tensor',
  scales: 'tensor',
  zeros: 'tensor?',
  groupSize: GROUP_SIZE,
} as const;
type Weight = ArgumentsOf<typeof WEIGHT_SCHEMA>;

const denseWeight = ({ codes, scales, zeros }: Weight): Partial<Weight> => ({
  codes: dense(codes),
  scales: dense(scales),
  zeros: dense(zeros),
});

/** Checks the parts against each other. */
function shapeOf(where: string, { codes, scales, zeros, groupSize }: Weight): [number, number] {
  if (codes.dtype !== (zeros ? 'int32' : FLOAT8))
    throw badArgument(
      where,
      'codes',
      `${FLOAT8} with no zeros, or int32 with zeros`,
      codes,
      'DTYPE_MISMATCH',
    );
  refuseGradient(where, 'codes', codes, "a weight's codes");
  const [rows, columns] = [codes.shape[0], codes.shape[1] * (zeros ? 8 : 1)];
  const fits = codes.ndim === 2 && GROUP_SIZE.test(columns);
  expectLayout(where, 'codes', codes, fits, 'a matrix for a multiple of 8 inFeatures');
  for (const [name, part, dtype] of [
    ['scales', scales, 'float32'],
    ['zeros', zeros, 'uint8'],
  ] as const) {
    if (!part) continue;
    expectDtype(where, name, part, dtype);
    expectShape(where, name, part, [rows, Math.ceil(columns / groupSize)], '[outFeatures, groups]');
  }
  return [rows, columns];
}

/** `[rows, groups, groupSize]` in float32, with zeros at the end of a short group. */
export function inGroups(matrix: Tensor, size: number): Tensor {
  const [rows, columns] = matrix.shape;
  const groupSize = Math.min(size, columns);
  const count = Math.ceil(columns / groupSize);
  const padding = matrix.newFull([rows, count * groupSize - columns], 0);
  return cat([matrix, padding], 1).to('float32').view([rows, count, groupSize]);
}

/** From the gradient of the matrix that the weight stands for. */
function scalesGradient(grad: Tensor, weight: Weight): Tensor {
  const { scales, groupSize } = weight;
  const unscaled = dequantize({ ...weight, scales: ones(scales.shape, { device: grad.device }) });
  return inGroups(unscaled.mul(grad), groupSize).sum(-1);
}

const dequantizeOp = register({
  name: 'dequantize',
  schema: { ...WEIGHT_SCHEMA, dtype: FLOAT },
  takesFloat8: ['codes'],
  prepare: denseWeight,
  meta: (args) => ({ shape: shapeOf('dequantize', args), dtype: args.dtype }),
  launches: (weight, out) => ({ kernel: 'Dequantize', weight, out }),
  saves: ['codes', 'zeros'],
  backward: (grad, { codes, scales, zeros, groupSize }) => ({
    scales: scalesGradient(grad, { codes, scales, zeros, groupSize }),
  }),
});

const quantizedLinearOp = register({
  name: 'quantizedLinear',
  schema: { x: 'tensor', ...WEIGHT_SCHEMA, bias: 'tensor?' },
  takesFloat8: ['codes'],
  prepare: (args) => ({
    ...denseWeight(args),
    x: dense(lowered(args.x)),
    bias: dense(lowered(args.bias)),
  }),
  meta({ x, bias, ...weight }) {
    const [rows, columns] = shapeOf('quantizedLinear', weight);
    expectFloating('quantizedLinear', 'x', x);
    expectLayout(
      'quantizedLinear',
      'x',
      x,
      x.shape.at(-1) === columns,
      `[..., ${columns}], as the weight is`,
    );
    if (bias) expectShape('quantizedLinear', 'bias', bias, [rows]);
    if (bias) expectDtype('quantizedLinear', 'bias', bias, x.dtype, 'x');
    return { shape: x.shape.with(-1, rows), dtype: x.dtype };
  },
  launches: ({ x, bias, ...weight }, out) => ({ kernel: 'QuantizedMatmul', weight, x, bias, out }),
  saves: (needs) => ['codes', 'zeros', needs.x && 'scales', needs.scales && 'x'],
  backward(grad, { x, codes, scales, zeros, groupSize }, needs) {
    const weight = { codes, scales, zeros, groupSize };
    const rowsOf = (all: Tensor): Tensor => all.unsqueeze(0).flatten(0, -2);
    return {
      x: needs.x && grad.matmul(dequantize(weight, grad.dtype as 'float32')),
      scales:
        needs.scales && scalesGradient(rowsOf(grad).transpose(0, 1).matmul(rowsOf(x)), weight),
      bias: grad,
    };
  },
});

const WEIGHT = check<QuantizedWeight>(
  '{ codes, scales, zeros, groupSize }, as quantizeWeight gives',
  (value) =>
    isPlainObject(value) && value.codes instanceof Tensor && value.scales instanceof Tensor,
);

function readWeight(where: string, weight: QuantizedWeight): QuantizedWeight {
  const { codes, scales, zeros, groupSize } = expect(where, 'weight', weight, WEIGHT);
  return { codes, scales, zeros, groupSize };
}

/** The matrix that a quantised weight stands for. */
export function dequantize(
  weight: QuantizedWeight,
  dtype: 'float32' | 'float16' | 'bfloat16' = 'float32',
): Tensor {
  return dequantizeOp({ ...readWeight('dequantize', weight), dtype });
}

/**
 * `linear` with a quantised weight, of which only the scales can learn. The CPU reads the codes directly, and so
 * does a GPU for up to 12 rows of `x`, or on NVIDIA's tensor cores 32. For more, a GPU makes a temporary copy in the dtype of `x`.
 */
export function quantizedLinear(x: Tensor, weight: QuantizedWeight, bias?: Tensor | null): Tensor {
  return quantizedLinearOp({
    x,
    ...readWeight('quantizedLinear', weight),
    bias: bias ?? undefined,
  });
}
