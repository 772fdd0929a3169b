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
  KINDS,
  numberThat,
  oneOf,
  readOptions,
} from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { ArgumentsOf } from '../../core/dispatch/registry';
import { withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { Tensor } from '../../core/tensor';
import { ones } from '../creation';
import { cat, dense } from '../layout/copies';
import { expectLayout, floatOperand } from '../shared/operands';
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

export interface QuantizeOptions {
  weights: 'float8_e4m3' | 'int4';
  /** The columns that share a scale. By default 128 in int4, and the whole row in float8. */
  groupSize?: number;
}

const GROUP_SIZE = numberThat(
  'a multiple of 8, up to 2³⁰',
  (size) => size > 0 && size % 8 === 0 && size <= 2 ** 30,
);
const FORMAT = oneOf(FLOAT8, 'int4');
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
function inGroups(matrix: Tensor, size: number): Tensor {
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
  launches: ({ codes, scales, zeros, groupSize }, out) => ({
    kernel: 'Dequantize',
    tensors: [codes, scales, zeros, out],
    numbers: [groupSize],
  }),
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
  launches: ({ codes, scales, zeros, groupSize, x, bias }, out) => ({
    kernel: 'QuantizedMatmul',
    tensors: [codes, scales, zeros, x, bias, out],
    numbers: [groupSize],
  }),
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
 * does a GPU for up to 12 rows of `x`. For more, a GPU makes a temporary copy in the dtype of `x`.
 */
export function quantizedLinear(x: Tensor, weight: QuantizedWeight, bias?: Tensor | null): Tensor {
  return quantizedLinearOp({
    x,
    ...readWeight('quantizedLinear', weight),
    bias: bias ?? undefined,
  });
}

/** The largest float8_e4m3. */
const FLOAT8_MAX = 448;

/** Gives 1 in place of 0, for a group that is all zeros. */
const nonzero = (scales: Tensor): Tensor => scales.maskedFill(scales.eq(0), 1);

/** `groups` is `[rows, groups, groupSize]`. The range always includes 0, so that 0 has a code. */
function toInt4(groups: Tensor): [codes: Tensor, scales: Tensor, zeros: Tensor] {
  const low = groups.min(-1, { keepdim: true }).minimum(0);
  const scales = nonzero(groups.max(-1, { keepdim: true }).maximum(0).sub(low).div(15));
  const zeros = low.div(scales).neg().round();
  const codes = groups.div(scales).round().add(zeros).clamp(0, 15).to('int32');
  const words = codes
    .view([groups.shape[0], (groups.shape[1] * groups.shape[2]) / 8, 8])
    .unbind(-1)
    .reduce((word, code, i) => word.bitwiseOr(code.bitwiseLeftShift(4 * i)));
  return [words, scales, zeros.to('uint8')];
}

function toFloat8(groups: Tensor): [codes: Tensor, scales: Tensor] {
  const scales = nonzero(groups.abs().max(-1, { keepdim: true }).div(FLOAT8_MAX));
  return [groups.div(scales).flatten(1).to(FLOAT8), scales];
}

/** Rounds each element of a weight `[outFeatures, inFeatures]` to its nearest code. */
export function quantizeWeight(weight: Tensor, options: QuantizeOptions): QuantizedWeight {
  const where = 'quantizeWeight';
  const given = readOptions(where, options, { weights: KINDS.string, groupSize: GROUP_SIZE });
  const isInt4 = expect(where, 'weights', given.weights, FORMAT) === 'int4';
  const [, columns] = floatOperand(where, 'weight', weight).shape;
  const fits = weight.ndim === 2 && GROUP_SIZE.test(columns);
  expectLayout(where, 'weight', weight, fits, '[outFeatures, a multiple of 8 inFeatures]');
  const groupSize = Math.min(given.groupSize ?? (isInt4 ? 128 : columns), columns);
  return temporaries(() =>
    withMode({ grad: false, autocast: undefined }, () => {
      const [codes, scales, zeros] = (isInt4 ? toInt4 : toFloat8)(inGroups(weight, groupSize));
      return {
        codes: codes.narrow(1, 0, isInt4 ? columns / 8 : columns).contiguous(),
        scales: scales.squeeze(-1),
        zeros: zeros?.squeeze(-1),
        groupSize,
      };
    }),
  );
}
