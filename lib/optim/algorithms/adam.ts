import { badArgument } from '../../backend/errors';
import { KINDS } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Tensor } from '../../core/tensor';
import { zeros, zerosLike } from '../../ops/creation';
import { dense } from '../../ops/layout/copies';
import { shardwise } from '../../ops/sharding/rules';
import type { ParametersOrGroups } from '../groups';
import { groupedBy, Optimizer } from '../optimizer';
import {
  OPTIMIZER_OPTIONS,
  showDefaults,
  tupleOf,
  type OptimizerOptions,
  type StepSettings,
} from '../settings';
import type { OptimizerState, Update } from '../state';

const adamStep = register({
  name: 'adamStep',
  schema: {
    weights: 'tensors',
    grads: 'tensors',
    means: 'tensors',
    squares: 'tensors',
    masters: 'tensors',
    steps: 'tensors',
    lr: 'tensor',
    beta1: 'probability',
    beta2: 'probability',
    eps: 'nonNegative',
    weightDecay: 'nonNegative',
    decoupled: 'boolean',
    /** A bool scalar. Where it is true nothing changes. */
    skip: 'tensor?',
    /** A float32 scalar. Each gradient is multiplied by it, and rounded to its weight's dtype. */
    gradScale: 'tensor?',
  },
  mutates: ['weights', 'means', 'squares', 'masters', 'steps'],
  prepare: ({ grads }) => ({ grads: grads.map(dense) }),
  meta({ weights, grads, means, squares, masters, steps }) {
    for (const [name, list] of Object.entries({
      grads,
      means,
      squares,
      steps,
      ...(masters.length > 0 && { masters }),
    })) {
      if (list.length !== weights.length)
        throw badArgument(
          'adamStep',
          name,
          `one for each of the ${weights.length} weights`,
          list.length,
        );
    }
    return [];
  },
  sharding: shardwise,
  launches: ({ weights, grads, means, squares, masters, steps, ...settings }) => ({
    kernel: 'Adam',
    tensors: weights.map((weight, i) => ({
      weight,
      grad: grads[i],
      mean: means[i],
      square: squares[i],
      master: masters[i],
      step: steps[i],
    })),
    ...settings,
  }),
});

export interface AdamOptions extends OptimizerOptions {
  betas?: readonly [number, number];
  eps?: number;
}

type Settings = Required<AdamOptions>;

const DEFAULTS = { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, masterWeights: true } as const;

/** PyTorch's Adam and defaults, as one fused kernel. `weightDecay` is added to the gradient. */
export class Adam extends Optimizer<Settings> {
  /** @internal */
  static override readonly kinds = {
    ...OPTIMIZER_OPTIONS,
    betas: tupleOf(2, KINDS.probability, 'two numbers, each from 0 up to, but not including, 1'),
    eps: KINDS.nonNegative,
  };

  declare readonly betas: readonly [number, number];
  declare readonly eps: number;
  declare readonly weightDecay: number;

  constructor(parameters: ParametersOrGroups<AdamOptions>, options?: AdamOptions) {
    const isDecoupled = new.target === AdamW || new.target.prototype instanceof AdamW;
    const defaults = { ...DEFAULTS, weightDecay: isDecoupled ? 0.01 : 0 };
    super(parameters, defaults, options);
    showDefaults(this, ['betas', 'eps', 'weightDecay']);
  }

  protected override createState(weight: Tensor, _settings: Settings): OptimizerState {
    return {
      step: zeros([], { dtype: 'int32', device: weight.device }),
      expAvg: zerosLike(weight, { dtype: 'float32' }),
      expAvgSq: zerosLike(weight, { dtype: 'float32' }),
    };
  }

  protected update(
    weight: Tensor,
    grad: Tensor,
    state: OptimizerState,
    settings: StepSettings<Settings>,
  ): void {
    const stored = { values: grad.to(weight.dtype), scale: undefined };
    this.#launch([{ weight, grad: stored, state }], settings, undefined);
  }

  /** @internal In one launch, unless a subclass has its own `update`. */
  protected override updateAll(
    updates: readonly Update[],
    settings: StepSettings<Settings>,
    skip: Tensor | undefined,
  ): void {
    if (this.update === Adam.prototype.update) this.#launch(updates, settings, skip);
    else super.updateAll(updates, settings, skip);
  }

  #launch(
    updates: readonly Update[],
    { lr, weightDecay, betas: [beta1, beta2], eps }: StepSettings<Settings>,
    skip: Tensor | undefined,
  ): void {
    const kindOf = ({ grad, state }: Update): number =>
      2 * (grad.scale?.storage.serial ?? 0) + Number('masterWeight' in state);
    for (const group of groupedBy(updates, kindOf).values()) {
      const column = (name: string): Tensor[] => group.map(({ state }) => state[name]);
      adamStep({
        weights: group.map(({ weight }) => weight),
        grads: group.map(({ grad }) => grad.values),
        means: column('expAvg'),
        squares: column('expAvgSq'),
        masters: 'masterWeight' in group[0].state ? column('masterWeight') : [],
        steps: column('step'),
        lr,
        beta1,
        beta2,
        eps,
        weightDecay,
        decoupled: this instanceof AdamW,
        skip,
        gradScale: group[0].grad.scale,
      });
    }
  }
}

/** Adam whose `weightDecay` (0.01) shrinks the weights directly. */
export class AdamW extends Adam {}
