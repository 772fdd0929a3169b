// Replaces runs of pointwise ops and row reductions by generated kernels.
import { modulesOf, targetOf } from '../../backend/code';
import type { Device } from '../../backend/device';
import { FlashtraceError, warnOnce } from '../../backend/errors';
import { bundled } from '../../ir/bundle';
import { withEpilogues } from '../passes/epilogues';
import { withoutJoins } from '../passes/joins';
import { withRecomputation } from '../passes/recompute';
import { withSkinnyRuns } from '../passes/skinny';
import { joinedTask, type StorageTest, type Task } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import { expressionsOf } from './expressions';
import { FusedKernel } from './kernel';
import { schedule } from './schedule';

/** In the order to run them: a kernel for each group, and the tasks that stay as they are. */
export function planFusion(
  tasks: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
  specialised: boolean,
): (Task | FusedKernel)[] {
  const recomputed = withRecomputation(withoutJoins(tasks, isLocal), temporaries, isLocal);
  const units = schedule(withSkinnyRuns(withEpilogues(recomputed, isLocal)));
  return expressionsOf(units, temporaries, isLocal).flatMap<Task | FusedKernel>((own, place) => {
    const { tasks, group } = units[place];
    if (!own || !group) return tasks;
    return own.steps.length > 0 ? new FusedKernel(group, own, specialised) : [];
  });
}

const withoutCompiler = new Set<Device>();

/** `tasks` are native, and on one GPU. `isLocal` says which storages nothing else looks at. */
export function fused(
  tasks: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
  specialised: boolean,
): readonly Task[] {
  const [{ device }] = tasks;
  if (withoutCompiler.has(device)) return tasks;
  const plan = planFusion(tasks, temporaries, isLocal, specialised);
  const kernels = plan.filter((item) => item instanceof FusedKernel);
  try {
    const sources = kernels.map(({ source }) => source);
    const modules = modulesOf(sources, targetOf(device));
    let next = 0;
    const ready = (item: Task | FusedKernel): Task =>
      item instanceof FusedKernel ? item.task(modules[next++], device, temporaries) : item;
    return bundled(plan.map(ready), joinedTask);
  } catch (error) {
    if (!(error instanceof FlashtraceError) || error.code !== 'MISSING_LIBRARY') throw error;
    withoutCompiler.add(device);
    warnOnce('fusion', `Compiled functions run unfused, and so more slowly: ${error.message}`);
    return tasks;
  }
}
