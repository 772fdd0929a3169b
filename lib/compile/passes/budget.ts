// Keeps a graph's temporaries within `memoryBudget`. It follows fusion, so that a kernel which runs again
// is the very one that ran first: fused otherwise, it could round otherwise.
import { runtimeOf, type Device } from '../../backend/device';
import type { FlashtraceError } from '../../backend/errors';
import { Storage } from '../../backend/storage';
import { withinBudget, type Rewritable, type Schedule } from '../../memory/budget';
import { costOf } from '../../memory/cost';
import { budgetTooSmall, withAdvice } from '../../memory/messages';
import { planArena, type Lifetimes } from '../run/arena';
import { redirected, type Task } from './task';
import type { Temporaries } from './temporaries';

export class Budgeter {
  constructor(
    private readonly tasks: readonly Task[],
    private readonly temporaries: Temporaries,
    private readonly lifetimes: Lifetimes,
  ) {}

  within(budget: number | undefined): readonly Task[] {
    if (budget === undefined) return this.tasks;
    const { tasks, bytes } = this.scheduleFor(budget);
    if (bytes <= budget) return tasks;
    throw budgetTooSmall(budget, bytes, tasks, this.temporaries.has);
  }

  /** For the `error` of a run that could not allocate its temporaries on `device`. */
  explained(error: FlashtraceError, device: Device): FlashtraceError {
    const { addon, ordinal, info } = runtimeOf(device);
    const free = info.memoryBytes - addon.memoryStats(ordinal).allocatedBytes;
    const least = this.scheduleFor(0).bytes;
    return withAdvice(error, { least, free }, this.tasks, this.temporaries.has);
  }

  private scheduleFor(budget: number): Schedule<Task> {
    const { tasks, temporaries, lifetimes } = this;
    const workload: Rewritable<Task> = {
      tasks,
      ...lifetimes,
      costOf: (task) => (task.unrepeatable ? Infinity : costOf(task.launches)),
      another: ({ device, bytes }) => temporaries.add(new Storage(device, bytes)),
      redirected,
      bytesOf: (list) => Math.max(0, ...planArena(list, lifetimes).bytes.values()),
    };
    return withinBudget(workload, budget);
  }
}
