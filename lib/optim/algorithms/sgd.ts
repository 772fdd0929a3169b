import { badArgument } from '../../backend/errors';
import { KINDS } from '../../core/checks';
import type { Tensor } from '../../core/tensor';
import { zerosLike } from '../../ops/creation';
import type { ParametersOrGroups } from '../groups';
import { Optimizer } from '../optimizer';
import {
  OPTIMIZER_OPTIONS,
  showDefaults,
  withOptions,
  type OptimizerOptions,
  type StepSettings,
} from '../settings';
import type { OptimizerState } from '../state';

export interface SgdOptions extends OptimizerOptions {
  momentum?: number;
  nesterov?: boolean;
}

type Settings = Required<SgdOptions>;

const DEFAULTS = { lr: 1e-3, weightDecay: 0, momentum: 0, nesterov: false, masterWeights: true };

export class SGD extends Optimizer<Settings> {
  /** @internal */
  static override readonly kinds = {
    ...OPTIMIZER_OPTIONS,
    momentum: KINDS.nonNegative,
    nesterov: KINDS.boolean,
  };

  declare readonly momentum: number;
  declare readonly nesterov: boolean;
  declare readonly weightDecay: number;

  constructor(parameters: ParametersOrGroups<SgdOptions>, options?: SgdOptions) {
    const defaults = withOptions('SGD', DEFAULTS, options, SGD.kinds);
    if (defaults.nesterov && !defaults.momentum)
      throw badArgument('SGD', 'momentum', 'above 0 with nesterov', options?.momentum);
    super(parameters, defaults);
    showDefaults(this, ['momentum', 'nesterov', 'weightDecay']);
  }

  protected override createState(weight: Tensor, { momentum }: Settings): OptimizerState {
    return momentum ? { momentumBuffer: zerosLike(weight, { dtype: 'float32' }) } : {};
  }

  protected update(
    weight: Tensor,
    grad: Tensor,
    { momentumBuffer: velocity }: OptimizerState,
    { lr, weightDecay, momentum, nesterov }: StepSettings<Settings>,
  ): void {
    let direction = weightDecay ? grad.add(weight.mul(weightDecay)) : grad;
    if (momentum) {
      velocity.mul_(momentum).add_(direction);
      direction = nesterov ? direction.add(velocity.mul(momentum)) : velocity;
    }
    weight.sub_(direction.mul(lr));
  }
}
