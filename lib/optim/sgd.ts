import { badArgument } from '../backend/errors';
import { KINDS, readOptions } from '../core/checks';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { where } from '../ops/binary';
import type { ParametersOrGroups } from './groups';
import {
  Optimizer,
  OPTIMIZER_OPTIONS,
  type OptimizerOptions,
  type StepSettings,
  type Update,
} from './optimizer';

export interface SgdOptions extends OptimizerOptions {
  momentum?: number;
  nesterov?: boolean;
}

/** The host does not know `skip`, so the change is made either way. */
function undoneIf(skip: Tensor, { weight, state }: Update, change: () => void): void {
  const targets = [weight, ...Object.values(state)];
  const before = targets.map((target) => target.clone());
  change();
  targets.forEach((target, i) => target.copy_(where(skip, before[i], target)));
}

export class SGD extends Optimizer {
  readonly momentum: number;
  readonly nesterov: boolean;
  readonly weightDecay: number;

  constructor(parameters: ParametersOrGroups, options?: SgdOptions) {
    const read = readOptions('SGD', options, {
      ...OPTIMIZER_OPTIONS,
      momentum: KINDS.nonNegative,
      nesterov: KINDS.boolean,
    });
    if (read.nesterov && !read.momentum)
      throw badArgument('SGD', 'momentum', 'above 0 with nesterov', read.momentum);
    super(parameters, read);
    this.momentum = read.momentum ?? 0;
    this.nesterov = read.nesterov ?? false;
    this.weightDecay = read.weightDecay ?? 0;
  }

  /** @internal */
  protected describeState({ shape }: Tensor): ReturnType<Optimizer['describeState']> {
    return this.momentum ? { momentumBuffer: { shape, dtype: 'float32' } } : {};
  }

  /** @internal */
  protected update(
    updates: readonly Update[],
    { lr, weightDecay = this.weightDecay, skip }: StepSettings,
  ): void {
    for (const update of updates) {
      const apply = (): void => this.updateOne(update, lr, weightDecay);
      temporaries(() => (skip ? undoneIf(skip, update, apply) : apply()));
    }
  }

  private updateOne({ weight, grad, state }: Update, lr: Tensor, weightDecay: number): void {
    const { masterWeight: master, momentumBuffer: velocity } = state as Partial<Update['state']>;
    const current = master ? where(master.to(weight.dtype).eq(weight), master, weight) : weight;
    let direction = grad.to('float32');
    if (weightDecay) direction = direction.add(current.mul(weightDecay));
    if (velocity) {
      velocity.mul_(this.momentum).add_(direction);
      direction = this.nesterov ? direction.add(velocity.mul(this.momentum)) : velocity;
    }
    current.sub_(direction.mul(lr));
    if (master) weight.copy_(master.copy_(current));
  }
}
