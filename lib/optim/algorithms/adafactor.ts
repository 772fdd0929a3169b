import { check, KINDS, numberThat } from '../../core/checks';
import type { Tensor } from '../../core/tensor';
import { zeros, zerosLike } from '../../ops/creation';
import type { ParametersOrGroups } from '../groups';
import { Optimizer } from '../optimizer';
import { OPTIMIZER_OPTIONS, type OptimizerOptions, type StepSettings } from '../settings';
import type { OptimizerState } from '../state';

export interface AdafactorOptions extends OptimizerOptions {
  /** Step t's squared gradient gets the weight t to this power. */
  beta2Decay?: number;
  /** The least size of a gradient, null for float32's epsilon; and the least size of a parameter. */
  eps?: readonly [number | null, number];
  /** The largest root mean square of an update, before the rate. */
  d?: number;
}

type Settings = Required<AdafactorOptions>;

const DEFAULTS: Settings = {
  ...{ lr: 1e-2, weightDecay: 0, masterWeights: true },
  ...{ beta2Decay: -0.8, eps: [null, 1e-3], d: 1 },
};

const KEEP = { keepdim: true };
const rootMeanSquare = (x: Tensor): Tensor => x.mul(x).mean().sqrt();

/** PyTorch's Adafactor and defaults. For a matrix it keeps one second moment for each row and column. */
export class Adafactor extends Optimizer<Settings> {
  /** @internal */
  static override readonly kinds = {
    ...OPTIMIZER_OPTIONS,
    beta2Decay: numberThat('a finite number, 0 or less', (value) => KINDS.nonNegative.test(-value)),
    eps: check(
      'two finite numbers, 0 or more, of which the first may be null',
      (value) =>
        Array.isArray(value) &&
        value.length === 2 &&
        KINDS.nonNegative.test(value[0] ?? 0) &&
        KINDS.nonNegative.test(value[1]),
    ),
    d: numberThat('a finite number, 1 or more', (value) => KINDS.nonNegative.test(value - 1)),
  };

  constructor(parameters: ParametersOrGroups<AdafactorOptions>, options?: AdafactorOptions) {
    super(parameters, DEFAULTS, options);
  }

  protected override createState(weight: Tensor, _settings: Settings): OptimizerState {
    const { shape, device } = weight;
    const step = zeros([], { dtype: 'int32', device });
    if (shape.length < 2) return { step, variance: zerosLike(weight, { dtype: 'float32' }) };
    const [rowVar, colVar] = [-1, -2].map((dim) => zeros(shape.with(dim, 1), { device }));
    return { step, rowVar, colVar };
  }

  protected update(
    weight: Tensor,
    grad: Tensor,
    { step, variance, rowVar, colVar }: OptimizerState,
    { lr, weightDecay, beta2Decay, eps, d }: StepSettings<Settings>,
  ): void {
    const least = eps[0] ?? 2 ** -23;
    const time = step.add_(1).to('float32');
    const share = time.pow(beta2Decay);
    const blend = (mean: Tensor, latest: Tensor): Tensor => mean.add_(latest.sub(mean).mul(share));
    const squares = grad.mul(grad);
    const estimate =
      weight.ndim < 2
        ? blend(variance, squares)
        : blend(rowVar, squares.mean(-1, KEEP))
            .mul(blend(colVar, squares.mean(-2, KEEP)))
            .div(rowVar.mean(-2, KEEP).maximum(least));
    const change = grad.mul(estimate.maximum(least ** 2).rsqrt());
    const size = rootMeanSquare(weight.to('float32')).maximum(eps[1]).mul(lr.minimum(time.rsqrt()));
    const clipped = change.mul(size.div(rootMeanSquare(change).div(d).maximum(1)));
    weight.sub_(weightDecay ? clipped.add(weight.mul(weightDecay).mul(lr)) : clipped);
  }
}
