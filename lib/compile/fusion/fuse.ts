// Replaces runs of pointwise ops and row reductions by generated kernels.
import { modulesOf, targetOf } from '../../backend/code';
import { runtimeOf, type Device } from '../../backend/device';
import { FlashtraceError, warnOnce } from '../../backend/errors';
import { bundled } from '../../ir/bundle';
import { Hopper } from '../../ir/product';
import { withEpilogues } from '../passes/epilogues';
import { withGroupedLookups } from '../passes/grouped-lookups';
import { withoutJoins } from '../passes/joins';
import { withLateNorms } from '../passes/late-norms';
import { withLookupSums } from '../passes/lookup-sums';
import { withBlockedOutputLayers } from '../passes/output-layer';
import { withProductSums } from '../passes/product-sums';
import { withRecomputation } from '../passes/recompute';
import { withSkinnyRuns } from '../passes/skinny';
import { joinedTask, type StorageTest, type Task } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import { expressionsOf } from './expressions';
import { GeneratedKernel, rowKernel, type Kernels } from './kernel';
import { productKernels } from './products';
import { addRoundingKernels } from './roundings';
import { schedule } from './schedule';

/** In the order to run them: the generated kernels, and the tasks that stay as they are. */
export function planFusion(
  given: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
  specialised: boolean,
  chip: Hopper | undefined,
): (Task | GeneratedKernel)[] {
  const blocked = withBlockedOutputLayers(given, temporaries, isLocal);
  let tasks = withoutJoins(blocked, isLocal);
  if (chip) tasks = withGroupedLookups(tasks, isLocal, chip);
  tasks = withRecomputation(tasks, temporaries, isLocal);
  if (chip) tasks = withProductSums(tasks, temporaries, isLocal, chip);
  if (chip) tasks = withLateNorms(tasks, temporaries, isLocal, chip);
  tasks = withSkinnyRuns(withEpilogues(tasks, isLocal, chip));
  const units = schedule(withLookupSums(tasks, isLocal));
  const plan = expressionsOf(units, temporaries, isLocal);
  const kernels = chip ? productKernels(plan, isLocal, chip) : (new Map() as Kernels);
  addRoundingKernels(kernels, plan, temporaries, isLocal, specialised);
  return plan.flatMap<Task | GeneratedKernel>(({ unit, expression, keepsTask }, place) => {
    if (kernels.has(place)) return kernels.get(place) ?? [];
    if (keepsTask || !expression || !unit.group) return unit.tasks;
    return expression.steps.length > 0 ? rowKernel(unit.group, expression, specialised) : [];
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
  const { architecture, processors } = runtimeOf(device).info;
  const chip = architecture === 'sm_90' ? new Hopper(processors) : undefined;
  const plan = planFusion(tasks, temporaries, isLocal, specialised, chip);
  const kernels = plan.filter((item) => item instanceof GeneratedKernel);
  try {
    const sources = kernels.map(({ source }) => source);
    const modules = modulesOf(sources, targetOf(device));
    let next = 0;
    const ready = (item: Task | GeneratedKernel): Task =>
      item instanceof GeneratedKernel ? item.task(modules[next++], device, temporaries) : item;
    return bundled(plan.map(ready), joinedTask);
  } catch (error) {
    if (!(error instanceof FlashtraceError) || error.code !== 'MISSING_LIBRARY') throw error;
    withoutCompiler.add(device);
    warnOnce('fusion', `Compiled functions run unfused, and so more slowly: ${error.message}`);
    return tasks;
  }
}
