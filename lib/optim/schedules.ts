// Learning-rate schedules: a factor for each step, and what applies it to an optimizer.
import { badArgument } from '../backend/errors';
import { check, expect, KINDS, readOptions } from '../core/checks';
import { breakGraph } from '../core/mode';
import { compareState, type StateDict } from '../nn/state';
import { tensor } from '../ops/host/data';
import { Optimizer } from './optimizer';

/** From the number of steps taken to a factor on the learning rate. */
export type Schedule = (step: number) => number;

export interface ScheduleOptions {
  /** Over which the factor rises from 0 to 1. They count towards `steps`. */
  warmupSteps?: number;
  /** The factor from `steps` on: 0 by default. */
  finalFactor?: number;
}

/** `fall` goes from 1 to 0 as its argument goes from 0 to 1. */
function warmThenFall(
  where: string,
  steps: number,
  options: unknown,
  fall: (share: number) => number,
): Schedule {
  expect(where, 'steps', steps, KINDS.count);
  const { warmupSteps = 0, finalFactor = 0 } = readOptions(where, options, {
    warmupSteps: KINDS.size,
    finalFactor: KINDS.nonNegative,
  });
  if (warmupSteps > steps)
    throw badArgument(where, 'warmupSteps', `at most steps, ${steps}`, warmupSteps);
  return (step) => {
    if (step < warmupSteps) return step / warmupSteps;
    if (step >= steps) return finalFactor;
    return finalFactor + (1 - finalFactor) * fall((step - warmupSteps) / (steps - warmupSteps));
  };
}

/**
 * A linear warm-up and then half a cosine, as in `transformers`. With a warm-up, the first step's
 * factor is 0.
 */
export function cosineSchedule(steps: number, options?: ScheduleOptions): Schedule {
  return warmThenFall(
    'cosineSchedule',
    steps,
    options,
    (share) => (1 + Math.cos(Math.PI * share)) / 2,
  );
}

/**
 * A linear warm-up and then a linear decay, as in `transformers`. With a warm-up, the first step's
 * factor is 0.
 */
export function linearSchedule(steps: number, options?: ScheduleOptions): Schedule {
  return warmThenFall('linearSchedule', steps, options, (share) => 1 - share);
}

const OPTIMIZER = check<Optimizer>('an optimizer', (value) => value instanceof Optimizer);
const SCHEDULE = check<Schedule>('a function of the step', (value) => typeof value === 'function');

/** Sets each group's rate to the one that it started with, times `schedule(steps taken)`. */
export class LambdaLR {
  readonly #optimizer: Optimizer;
  readonly #schedule: Schedule;
  #baseLrs: readonly number[] = [];
  #steps = 0;

  constructor(optimizer: Optimizer, schedule: Schedule) {
    this.#optimizer = expect('LambdaLR', 'optimizer', optimizer, OPTIMIZER);
    this.#schedule = expect('LambdaLR', 'schedule', schedule, SCHEDULE);
    // Rounded as a state dict will round them, so that a resumed run has the same rates.
    this.#moveTo(
      0,
      optimizer.paramGroups.map(({ lr }) => Math.fround(lr)),
    );
  }

  /** Call it after each of the optimizer's steps, outside any compiled function. */
  step(): void {
    this.#moveTo(this.#steps + 1, this.#baseLrs);
  }

  stateDict(): StateDict {
    return { step: tensor(this.#steps, { dtype: 'int32' }), baseLrs: tensor(this.#baseLrs) };
  }

  loadStateDict(state: StateDict): void {
    breakGraph('loadStateDict');
    compareState(state, new Map(Object.entries(this.stateDict())), true);
    this.#moveTo(
      expect('loadStateDict', 'step', state.step.item(), KINDS.size),
      Array.from(state.baseLrs.dataSync(), (lr) =>
        expect('loadStateDict', 'baseLrs', lr, KINDS.nonNegative),
      ),
    );
  }

  #moveTo(steps: number, baseLrs: readonly number[]): void {
    const factor = expect(
      'LambdaLR',
      `schedule(${steps})`,
      this.#schedule(steps),
      KINDS.nonNegative,
    );
    this.#optimizer.paramGroups.forEach((group, i) => (group.lr = baseLrs[i] * factor));
    [this.#steps, this.#baseLrs] = [steps, baseLrs];
  }
}
