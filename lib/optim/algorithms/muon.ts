import { badArgument } from '../../backend/errors';
import { KINDS, numberThat, oneOf } from '../../core/checks';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { zerosLike } from '../../ops/creation';
import { splitAs } from '../../ops/sharding/marks';
import type { ParametersOrGroups } from '../groups';
import { Optimizer } from '../optimizer';
import { OPTIMIZER_OPTIONS, tupleOf, type OptimizerOptions, type StepSettings } from '../settings';
import type { OptimizerState } from '../state';

export interface MuonOptions extends OptimizerOptions {
  momentum?: number;
  nesterov?: boolean;
  /** Of the Newton-Schulz polynomial, for the first, third and fifth powers. */
  nsCoefficients?: readonly [number, number, number];
  nsSteps?: number;
  eps?: number;
  /** The rate is multiplied by √max(1, rows / columns), or for the second by 0.2 √max(rows, columns). */
  adjustLrFn?: 'original' | 'match_rms_adamw';
}

type Settings = Required<MuonOptions>;

const DEFAULTS: Settings = {
  ...{ lr: 1e-3, weightDecay: 0.1, momentum: 0.95, nesterov: true, masterWeights: true },
  ...{ nsCoefficients: [3.4445, -4.775, 2.0315], nsSteps: 5, eps: 1e-7, adjustLrFn: 'original' },
};

/** Brings the singular values of a wide matrix near to 1, with products in bfloat16. */
function orthogonalised(wide: Tensor, settings: StepSettings<Settings>): Tensor {
  const [a, b, c] = settings.nsCoefficients;
  const [single, half] = [(x: Tensor) => x.to('float32'), (x: Tensor) => x.to('bfloat16')];
  let x = half(wide.div(wide.mul(wide).sum().sqrt().maximum(settings.eps)));
  for (let i = 0; i < settings.nsSteps; i++) {
    using last = x;
    x = temporaries(() => {
      const gram = last.matmul(last.transpose(0, 1));
      const factor = half(
        single(gram)
          .mul(b)
          .add(single(gram.matmul(gram)).mul(c)),
      );
      return half(single(last).mul(a).add(factor.matmul(last)));
    });
  }
  return single(x);
}

/** PyTorch's Muon and defaults: momentum that is made orthogonal. It takes only matrices. */
export class Muon extends Optimizer<Settings> {
  /** @internal */
  static override readonly kinds = {
    ...OPTIMIZER_OPTIONS,
    momentum: KINDS.nonNegative,
    nesterov: KINDS.boolean,
    nsCoefficients: tupleOf(3, KINDS.finite, 'three finite numbers'),
    nsSteps: numberThat('a whole number from 0 to 99', (n) => KINDS.size.test(n) && n < 100),
    eps: KINDS.nonNegative,
    adjustLrFn: oneOf('original', 'match_rms_adamw'),
  };

  constructor(parameters: ParametersOrGroups<MuonOptions>, options?: MuonOptions) {
    super(parameters, DEFAULTS, options);
    const other = this.parameters.findIndex(({ ndim }) => ndim !== 2);
    if (other < 0) return;
    const expected = 'a matrix (give the others to AdamW)';
    throw badArgument(
      'Muon',
      `parameters[${other}]`,
      expected,
      this.parameters[other],
      'SHAPE_MISMATCH',
    );
  }

  protected override createState(weight: Tensor, _settings: Settings): OptimizerState {
    return { momentumBuffer: zerosLike(weight, { dtype: 'float32' }) };
  }

  protected update(
    weight: Tensor,
    grad: Tensor,
    { momentumBuffer: mean }: OptimizerState,
    settings: StepSettings<Settings>,
  ): void {
    const { lr, weightDecay, momentum, nesterov, adjustLrFn } = settings;
    const [rows, columns] = weight.shape;
    const fresh = grad.mul(1 - momentum);
    mean.mul_(momentum).add_(fresh);
    const turned = (x: Tensor): Tensor => (rows > columns ? x.transpose(0, 1) : x);
    const direction = nesterov ? fresh.add(mean.mul(momentum)) : mean;
    // Each rank needs the whole of a sharded matrix.
    const change = turned(orthogonalised(turned(splitAs(direction, undefined)), settings));
    const gain =
      adjustLrFn === 'original'
        ? Math.sqrt(Math.max(1, rows / columns))
        : 0.2 * Math.sqrt(Math.max(rows, columns));
    weight.sub_(change.mul(gain).add(weight.mul(weightDecay)).mul(lr));
  }
}
