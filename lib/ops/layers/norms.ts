import { badArgument, formatShape } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { firstGradient } from '../../core/autograd/record';
import {
  expect,
  expectFloating,
  expectShape,
  expectTensor,
  KINDS,
  readOptions,
} from '../../core/checks';
import { listOf } from '../../core/dispatch/arguments';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { mode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { countOf, sameShape } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { dense } from '../layout/copies';
import { alongDim } from '../sharding/rules';
import { expectLayout, floatOperand } from '../shared/operands';
import { widened } from '../shared/precision';

/** Gives the gradients of x, and of the weight and the bias where their dtypes are given. */
const normBackward = register({
  name: 'normBackward',
  schema: {
    grad: 'tensor',
    x: 'tensor',
    weight: 'tensor?',
    rstd: 'tensor',
    mean: 'tensor?',
    weightDtype: 'dtype?',
    biasDtype: 'dtype?',
  },
  prepare: ({ grad }) => ({ grad: dense(grad) }),
  meta: ({ x, weightDtype, biasDtype }): Spec[] => [
    { shape: x.shape, dtype: x.dtype },
    ...[weightDtype, biasDtype].map((dtype) => ({
      shape: dtype ? x.shape.slice(-1) : [0],
      dtype: dtype ?? x.dtype,
    })),
  ],
  launches: ({ grad, x, weight, rstd, mean, weightDtype, biasDtype }, [dx, dWeight, dBias]) => ({
    kernel: 'NormBackward',
    x,
    dOut: grad,
    weight,
    rstd,
    mean,
    dx,
    dWeight: weightDtype && dWeight,
    dBias: biasDtype && dBias,
  }),
});

/** What `normBackward` gives, in ops that have derivatives, for a backward pass that is recorded. */
function recordedGradients(
  given: Tensor,
  { x, weight, eps }: { x: Tensor; weight?: Tensor; eps: number },
  centred: boolean,
): Record<'x' | 'weight' | 'bias', Tensor> {
  const mean = (rows: Tensor): Tensor => rows.mean(-1, { keepdim: true });
  const centre = (rows: Tensor): Tensor => (centred ? rows.sub(mean(rows)) : rows);
  const [grad, apart] = [given.to('float32'), centre(x.to('float32'))];
  const rstd = mean(apart.mul(apart)).add(eps).rsqrt();
  const normed = apart.mul(rstd);
  const scaled = weight ? grad.mul(weight) : grad;
  const dx = centre(scaled)
    .sub(normed.mul(mean(scaled.mul(normed))))
    .mul(rstd);
  return { x: dx, weight: grad.mul(normed), bias: grad };
}

/** Over the last dim. Gives the result, then each row's 1 / deviation and, if `centred`, its mean. */
function normOp(name: string, centred: boolean) {
  return register({
    name,
    schema: { x: 'tensor', weight: 'tensor?', bias: 'tensor?', eps: 'nonNegative' },
    prepare: ({ x, weight, bias }) => ({ x: dense(x), weight: dense(weight), bias: dense(bias) }),
    meta({ x, weight, bias }): Spec[] {
      expectFloating(name, 'x', x);
      if (x.ndim === 0)
        throw badArgument(name, 'x', 'a tensor with at least one dim', x, 'SHAPE_MISMATCH');
      for (const [label, parameter] of Object.entries({ weight, bias })) {
        if (parameter) expectFloating(name, label, parameter);
        if (parameter) expectShape(name, label, parameter, x.shape.slice(-1), "x's last dim");
      }
      const statistic: Spec = { shape: x.shape.slice(0, -1), dtype: 'float32' };
      return [
        { shape: x.shape, dtype: widened(x.dtype) },
        statistic,
        ...(centred ? [statistic] : []),
      ];
    },
    sharding: alongDim,
    launches: (args, [out, rstd, mean]) => ({ kernel: 'Norm', ...args, out, rstd, mean }),
    saves: ['x', 'weight', 'out[1]', 'out[2]'],
    backward(grads, { x, weight, bias, eps, out: [, rstd, mean] }, needs) {
      const grad = firstGradient(name, grads);
      if (mode.grad) return recordedGradients(grad, { x, weight, eps }, centred);
      const weightDtype = needs.weight ? weight?.dtype : undefined;
      const biasDtype = needs.bias ? bias?.dtype : undefined;
      const [dx, dWeight, dBias] = normBackward({
        grad,
        x,
        weight,
        rstd,
        mean,
        weightDtype,
        biasDtype,
      });
      return { x: dx, weight: dWeight, bias: dBias };
    },
  });
}

const layerNormOp = normOp('layerNorm', true);
const rmsNormOp = normOp('rmsNorm', false);

export interface NormOptions {
  weight?: Tensor;
  bias?: Tensor;
  eps?: number;
}

export const RMS_NORM_EPS = 2 ** -23;
export const LAYER_NORM_EPS = 1e-5;

function normalise(
  op: typeof layerNormOp,
  x: Tensor,
  normalizedShape: number | Shape | undefined,
  { weight, bias, eps }: NormOptions & { eps: number },
): Tensor {
  const { name } = op;
  expectTensor(name, 'x', x);
  const shape = expect(
    name,
    'normalizedShape',
    listOf(normalizedShape ?? weight?.shape ?? x.shape.slice(-1)),
    KINDS.shape,
  );
  if (shape.length === 0 || !sameShape(x.shape.slice(-shape.length), shape)) {
    throw badArgument(
      name,
      'x',
      `a tensor whose shape ends in ${formatShape(shape)}`,
      x,
      'SHAPE_MISMATCH',
    );
  }
  return temporaries(() => {
    if (shape.length === 1) return op({ x, weight, bias, eps })[0];
    const flat = (label: string, parameter?: Tensor): Tensor | undefined =>
      parameter && (expectShape(name, label, parameter, shape), parameter.flatten());
    return op({
      x: x.flatten(-shape.length),
      weight: flat('weight', weight),
      bias: flat('bias', bias),
      eps,
    })[0].view(x.shape);
  });
}

const RMS_OPTIONS = { weight: KINDS.tensor, eps: KINDS.nonNegative };

/** Normalises over the last dims, which `normalizedShape` gives: by default, the weight's or the last. */
export function layerNorm(
  x: Tensor,
  normalizedShape?: number | Shape,
  options?: NormOptions,
): Tensor {
  const { eps = LAYER_NORM_EPS, ...parameters } = readOptions('layerNorm', options, {
    ...RMS_OPTIONS,
    bias: KINDS.tensor,
  });
  return normalise(layerNormOp, x, normalizedShape, { ...parameters, eps });
}

/** `layerNorm` with no centring and no bias. */
export function rmsNorm(
  x: Tensor,
  normalizedShape?: number | Shape,
  options?: Omit<NormOptions, 'bias'>,
): Tensor {
  const { eps = RMS_NORM_EPS, weight } = readOptions('rmsNorm', options, RMS_OPTIONS);
  return normalise(rmsNormOp, x, normalizedShape, { weight, eps });
}

export interface GroupNormOptions {
  /** Each has an element for each channel. */
  weight?: Tensor;
  bias?: Tensor;
  eps?: number;
}

/** Normalises each sample of `[batch, channels, ...]` over each of `numGroups` groups of channels. */
export function groupNorm(x: Tensor, numGroups: number, options?: GroupNormOptions): Tensor {
  const name = 'groupNorm';
  const spec = { weight: KINDS.tensor, bias: KINDS.tensor, eps: KINDS.nonNegative };
  const { weight, bias, eps = LAYER_NORM_EPS } = readOptions(name, options, spec);
  const [batch, channels, ...spatial] = floatOperand(name, 'x', x).shape;
  const fits = channels % expect(name, 'numGroups', numGroups, KINDS.count) === 0;
  expectLayout(name, 'x', x, fits, `[batch, a multiple of ${numGroups} channels, ...]`);
  for (const [key, tensor] of Object.entries({ weight, bias }))
    if (tensor) expectShape(name, key, floatOperand(name, key, tensor, x), [channels]);
  return temporaries(() => {
    const length = (channels / numGroups) * countOf(spatial);
    const groups = x.to('float32').reshape([batch, numGroups, length]);
    const byChannel = (tensor: Tensor): Tensor => tensor.view([channels, ...spatial.map(() => 1)]);
    const normal = layerNorm(groups, [length], { eps }).view(x.shape);
    const scaled = weight ? normal.mul(byChannel(weight)) : normal;
    return (bias ? scaled.add(byChannel(bias)) : scaled).to(widened(x.dtype));
  });
}
