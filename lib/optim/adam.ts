import { badArgument } from '../backend/errors';
import { check, KINDS, readOptions } from '../core/checks';
import { register } from '../core/dispatch';
import type { Tensor } from '../core/tensor';
import { dense } from '../ops/copies';
import { shardwise } from '../ops/sharding/rules';
import type { ParametersOrGroups } from './groups';
import {
  Optimizer,
  OPTIMIZER_OPTIONS,
  type OptimizerOptions,
  type StepSettings,
  type Update,
} from './optimizer';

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
  launches: ({
    weights,
    grads,
    means,
    squares,
    masters,
    steps,
    lr,
    beta1,
    beta2,
    eps,
    weightDecay,
    decoupled,
    skip,
  }) => ({
    kernel: 'Adam',
    tensors: [
      lr,
      skip,
      ...weights.flatMap((weight, i) => [
        weight,
        grads[i],
        means[i],
        squares[i],
        masters[i],
        steps[i],
      ]),
    ],
    numbers: [beta1, beta2, eps, weightDecay, decoupled],
  }),
});

export interface AdamOptions extends OptimizerOptions {
  betas?: readonly [number, number];
  eps?: number;
}

const OPTIONS = {
  ...OPTIMIZER_OPTIONS,
  betas: check<readonly [number, number]>(
    'two numbers, each from 0 up to, but not including, 1',
    (value) =>
      Array.isArray(value) &&
      value.length === 2 &&
      KINDS.probability.test(value[0]) &&
      KINDS.probability.test(value[1]),
  ),
  eps: KINDS.nonNegative,
};

/** PyTorch's Adam and defaults, as one fused kernel. `weightDecay` is added to the gradient. */
export class Adam extends Optimizer {
  readonly betas: readonly [number, number];
  readonly eps: number;
  readonly weightDecay: number;

  constructor(parameters: ParametersOrGroups, options?: AdamOptions) {
    const read = readOptions(new.target.name, options, OPTIONS);
    super(parameters, read);
    this.betas = [...(read.betas ?? [0.9, 0.999])];
    this.eps = read.eps ?? 1e-8;
    this.weightDecay = read.weightDecay ?? (this instanceof AdamW ? 0.01 : 0);
    Object.freeze(this.betas);
  }

  /** @internal */
  protected describeState({ shape }: Tensor): ReturnType<Optimizer['describeState']> {
    return {
      step: { shape: [], dtype: 'int32' },
      expAvg: { shape, dtype: 'float32' },
      expAvgSq: { shape, dtype: 'float32' },
    };
  }

  /** @internal */
  protected update(
    updates: readonly Update[],
    { lr, weightDecay = this.weightDecay, skip }: StepSettings,
  ): void {
    const {
      betas: [beta1, beta2],
      eps,
    } = this;
    for (const mastered of [false, true]) {
      const group = updates.filter(({ state }) => 'masterWeight' in state === mastered);
      if (group.length === 0) continue;
      const column = (name: string): Tensor[] => group.map(({ state }) => state[name]);
      adamStep({
        weights: group.map(({ weight }) => weight),
        grads: group.map(({ grad }) => grad),
        means: column('expAvg'),
        squares: column('expAvgSq'),
        masters: mastered ? column('masterWeight') : [],
        steps: column('step'),
        lr,
        beta1,
        beta2,
        eps,
        weightDecay,
        decoupled: this instanceof AdamW,
        skip,
      });
    }
  }
}

/** Adam whose `weightDecay` (0.01) shrinks the weights directly. */
export class AdamW extends Adam {}
