// Loss scaling. The scale, the test for overflow and the skipping all stay on the device.
import type { Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import {
  expect,
  expectFloating,
  expectTensor,
  KINDS,
  numberThat,
  readOptions,
} from '../core/checks';
import { fitsInt32 } from '../core/dtype';
import { breakGraph, untraced, withMode } from '../core/mode';
import { keep, temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { compareState, type StateDict } from '../nn/state';
import { full } from '../ops/creation';
import { where } from '../ops/pointwise/binary';
import { multiplyAll, sumOfSquares } from './lists';
import { Optimizer } from './optimizer';

export interface GradScalerOptions {
  /** 2¹⁶ by default. */
  initScale?: number;
  /** 2 by default. */
  growthFactor?: number;
  /** 0.5 by default. */
  backoffFactor?: number;
  /** So many steps in a row without an overflow make the scale grow. 2000 by default. */
  growthInterval?: number;
  /** False scales nothing, and leaves `step` as the optimizer's own. */
  enabled?: boolean;
}

const SCALE = numberThat(
  'a finite number above 0',
  (value) => KINDS.finite.test(value) && Math.fround(value) > 0,
);

/** Below it the scale's reciprocal overflows, and every later step would be skipped. */
const LEAST_SCALE = 2 ** -126;

const OPTIONS = {
  initScale: SCALE,
  growthFactor: numberThat(
    'a finite number above 1',
    (value) => KINDS.finite.test(value) && value > 1,
  ),
  backoffFactor: numberThat('a number between 0 and 1', (value) => value > 0 && value < 1),
  growthInterval: numberThat(
    'a whole number from 1 to 2^31 - 1',
    (value) => fitsInt32(value) && value > 0,
  ),
  enabled: KINDS.boolean,
};

interface State {
  readonly scale: Tensor;
  /** Good steps since the scale last changed. */
  readonly growthTracker: Tensor;
  /** Whether any gradient has overflowed since the last `update`. */
  readonly overflowed: Tensor;
}

/** How far an optimizer has come since the last `update`. */
interface Progress {
  /** Whether its gradients overflowed. Undefined once it has stepped. */
  overflow: Tensor | undefined;
}

function expectOptimizer(where: string, optimizer: unknown): void {
  if (!(optimizer instanceof Optimizer))
    throw badArgument(where, 'optimizer', 'one of ft.optim, such as AdamW', optimizer);
}

function calledAgain(method: string, earlier: string): FlashtraceError {
  return new FlashtraceError(
    'INVALID_ARGUMENT',
    `${method}: ${earlier} has already been called for this optimizer since the last update()`,
  );
}

/**
 * Scales the loss so that float16 gradients do not underflow, and skips the steps in which they
 * overflow. Its state and that decision stay on the device, so a compiled step is still one graph.
 *
 * Gradients count as overflowed when their unscaled sum of squares is not finite in float32. A
 * skipped step leaves the weights and the optimizer's state as they were. The parameters must be
 * float32 or bfloat16, since unscaling a float16 gradient would lose it again.
 */
export class GradScaler {
  readonly growthFactor: number;
  readonly backoffFactor: number;
  readonly growthInterval: number;
  readonly enabled: boolean;
  #state: State;
  /** The state starts on the CPU, and moves once, to the device of the first loss or gradient. */
  #placed = false;
  readonly #progress = new Map<Optimizer, Progress>();

  constructor(options?: GradScalerOptions) {
    const read = readOptions('GradScaler', options, OPTIONS);
    this.growthFactor = read.growthFactor ?? 2;
    this.backoffFactor = read.backoffFactor ?? 0.5;
    this.growthInterval = read.growthInterval ?? 2000;
    this.enabled = read.enabled ?? true;
    this.#state = untraced(() => ({
      scale: keep(full([], read.initScale ?? 2 ** 16)),
      growthTracker: keep(full([], 0, { dtype: 'int32' })),
      overflowed: keep(full([], false)),
    }));
  }

  /** The loss times the scale, to call `backward` on. */
  scale(loss: Tensor): Tensor {
    expectFloating('scale', 'loss', expectTensor('scale', 'loss', loss));
    if (!this.enabled) return loss;
    const { scale } = this.#stateFor(loss.device);
    // A copy, since the product saves it and `update` may come before the backward pass.
    return temporaries(() => loss.to('float32').mul(scale.to(loss.device).clone()));
  }

  /** Divides the optimizer's gradients by the scale, in place, as for clipping. Else `step` does. */
  unscale_(optimizer: Optimizer): void {
    expectOptimizer('unscale_', optimizer);
    if (!this.enabled) return;
    const progress = this.#progress.get(optimizer);
    if (progress) throw calledAgain('unscale_', progress.overflow ? 'unscale_' : 'step');
    this.#unscale('unscale_', optimizer);
  }

  /** The optimizer's step, which changes nothing where a gradient has overflowed. */
  step(optimizer: Optimizer): void {
    expectOptimizer('step', optimizer);
    if (!this.enabled) return optimizer.step();
    const progress = this.#progress.get(optimizer) ?? this.#unscale('step', optimizer);
    const { overflow } = progress;
    if (!overflow) throw calledAgain('step', 'step');
    optimizer.stepUnless(overflow);
    overflow.dispose();
    progress.overflow = undefined;
  }

  /** Ends an iteration: shrinks the scale after an overflow, and grows it after enough good steps. */
  update(newScale?: number): void {
    if (newScale !== undefined) expect('update', 'newScale', newScale, SCALE);
    if (!this.enabled) return;
    for (const { overflow } of this.#progress.values()) overflow?.dispose();
    this.#progress.clear();
    const { scale, growthTracker, overflowed } = this.#state;
    withMode({ grad: false, autocast: undefined }, () =>
      temporaries(() => {
        if (newScale !== undefined) scale.fill_(newScale);
        else {
          const streak = where(overflowed, 0, growthTracker.add(1));
          const due = streak.ge(this.growthInterval);
          const grown = scale.mul(this.growthFactor);
          const kept = where(due.and(grown.lt(Infinity)), grown, scale);
          const shrunk = scale.mul(this.backoffFactor).maximum(LEAST_SCALE);
          scale.copy_(where(overflowed, shrunk, kept));
          growthTracker.copy_(where(due, 0, streak));
        }
        overflowed.fill_(false);
      }),
    );
  }

  /** This waits for the device, so in a compiled function it is a graph break. */
  getScale(): number {
    return this.enabled ? this.#state.scale.item() : 1;
  }

  /** `scale` and `growthTracker`, which share the scaler's memory; nothing where it is not enabled. */
  stateDict(): StateDict {
    return Object.fromEntries(this.#saved().map(([name, value]) => [name, value.detach()]));
  }

  /** Copies in place, so that compiled steps go on as they are. */
  loadStateDict(state: StateDict): void {
    breakGraph('loadStateDict');
    if (!this.enabled) return;
    const targets = new Map(this.#saved());
    compareState(state, targets, true);
    expect('loadStateDict', 'scale', state.scale.item(), SCALE);
    untraced(() => targets.forEach((target, name) => target.copy_(state[name])));
  }

  #saved(): [string, Tensor][] {
    const { scale, growthTracker } = this.#state;
    return this.enabled ? Object.entries({ scale, growthTracker }) : [];
  }

  #stateFor(device: Device): State {
    if (this.#placed || device === 'meta') return this.#state;
    this.#placed = true;
    const moved = (tensor: Tensor): Tensor =>
      untraced(() => {
        using old = tensor;
        return keep(old.to(device));
      });
    const { scale, growthTracker, overflowed } = this.#state;
    return (this.#state = {
      scale: moved(scale),
      growthTracker: moved(growthTracker),
      overflowed: moved(overflowed),
    });
  }

  #unscale(method: string, optimizer: Optimizer): Progress {
    const grads = optimizer.parameters.flatMap((parameter, i) => {
      const grad = parameter.peekGrad();
      if (grad?.dtype !== 'float16') return grad ?? [];
      const expected =
        'float32 or bfloat16, since unscaled float16 gradients underflow (use autocast)';
      throw badArgument(method, `parameters[${i}]`, expected, parameter, 'DTYPE_MISMATCH');
    });
    const { scale, overflowed } = this.#stateFor(optimizer.parameters[0].device);
    const overflow = withMode({ grad: false, autocast: undefined }, () =>
      temporaries(() => {
        if (grads.length === 0) return full([], false, { device: scale.device });
        multiplyAll(grads, scale.newFull([], 1).div(scale));
        const found = sumOfSquares(grads).lt(Infinity).not();
        overflowed.copy_(overflowed.or(found.to(scale.device)));
        return found;
      }),
    );
    const progress = { overflow: keep(overflow) };
    this.#progress.set(optimizer, progress);
    return progress;
  }
}
