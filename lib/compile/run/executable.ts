// A graph made ready to run. Each segment of native ops on one device is one program and one call
// into the addon; a TypeScript kernel, such as a transfer, runs between two of them.
import { codeCounts } from '../../backend/code';
import type { Device } from '../../backend/device';
import { FlashtraceError } from '../../backend/errors';
import type { Storage } from '../../backend/storage';
import { writesByStorage } from '../../memory/uses';
import type { GraphNode } from '../graph/node';
import { Budgeter } from '../passes/budget';
import { optimise, segmentsOf } from '../passes/optimise';
import { withoutRepeats } from '../passes/repeats';
import { type StorageTest, type Task } from '../passes/task';
import { Temporaries } from '../passes/temporaries';
import { withWeightCopies } from '../passes/weight-copies';
import type { Places } from '../trace/bindings';
import { planArena, type ArenaPlan, type Arenas, type Lifetimes } from './arena';
import { NativeStep, TypeScriptStep, type Step } from './steps';
import { noteCopies, refreshCopies, type CopyPool, type KeptCast } from './weight-copies';

/** What all of one compiled function's executables share. */
export interface BuildSettings {
  readonly arenas: Arenas;
  readonly copies: CopyPool;
  /** Without it, generated code may specialise on sizes. */
  readonly dynamic: boolean;
  readonly memoryBudget?: number;
}

interface Roles {
  /** Of the storages that the nodes make, `results` outlive a run, and the others are temporary. */
  readonly isTemporary: StorageTest;
  readonly results: readonly Storage[];
  /** Slots are numbered as they are met, so the head's ops have made or read all up to this one. */
  readonly lastHeadSlot: number;
}

/** What keeping the weights' copies may add to a step's memory, as a share of their own bytes, and in any case. */
const [ADDED_SHARE, ADDED_BYTES] = [1 / 4, 2 ** 20];

interface Layout {
  readonly tasks: readonly Task[];
  readonly plan: ArenaPlan;
  readonly casts: readonly KeptCast[];
}

/** A step with few activations has room for the copies in its gradients, and is smaller if it casts them. */
function layoutOf(tasks: readonly Task[], lifetimes: Lifetimes, settings: BuildSettings): Layout {
  const plain = { tasks, plan: planArena(tasks, lifetimes), casts: [] };
  if (settings.memoryBudget !== undefined) return plain;
  const keeping = withWeightCopies(tasks, lifetimes.isTemporary, settings.copies);
  if (keeping.casts.length === 0) return plain;
  const plan = planArena(keeping.tasks, lifetimes);
  const sum = (bytes: Iterable<number>): number => [...bytes].reduce((a, b) => a + b, 0);
  const kept = sum(keeping.casts.map(({ copy }) => copy.storage.bytes));
  const added = kept + sum(plan.bytes.values()) - sum(plain.plan.bytes.values());
  return added <= Math.max(ADDED_SHARE * kept, ADDED_BYTES) ? { ...keeping, plan } : plain;
}

export class Executable {
  /** The graph's nodes, but for the repeated. */
  readonly nodes: readonly GraphNode[];
  /** The name of each thing that a run queues: an op, or several that were fused, joined by `+`. */
  readonly kernels: readonly string[];
  /** Milliseconds spent generating code, or loading it from the disk cache. */
  readonly codeTime: number;
  /** Whether its first step is the first kernels on a GPU, as far as they change nothing that a program can see. */
  readonly hasHead: boolean;
  private readonly budgeter: Budgeter;
  private readonly plan: ArenaPlan;
  private readonly casts: readonly KeptCast[];
  private readonly steps: Step[];

  constructor(
    nodes: readonly GraphNode[],
    { isTemporary, results, lastHeadSlot }: Roles,
    private readonly settings: BuildSettings,
  ) {
    const temporaries = new Temporaries(isTemporary);
    this.nodes = withoutRepeats(nodes, temporaries.has);

    const before = codeCounts.milliseconds;
    const tasks = optimise(this.nodes, temporaries, !settings.dynamic);
    this.codeTime = codeCounts.milliseconds - before;
    const [made, unwritten] = [new Set(results), new Set(results)];
    const isResult: StorageTest = (storage) => made.has(storage);
    const isEarly: StorageTest = ({ slot }) => lastHeadSlot >= 0 && slot <= lastHeadSlot;
    const lifetimes = { isTemporary: temporaries.has, isResult, isEarly };
    this.budgeter = new Budgeter(tasks, temporaries, lifetimes);
    const layout = layoutOf(this.budgeter.within(settings.memoryBudget), lifetimes, settings);
    const segments = segmentsOf(layout.tasks);
    this.kernels = segments.flat().map(({ name }) => name);
    [this.plan, this.casts] = [layout.plan, layout.casts];

    // A temporary that several ops write may owe its value to a later one, which fusion has moved up.
    const writers = writesByStorage(nodes);
    const slotsOfCopies = new Map(this.casts.map(({ copy, slot }) => [copy.storage, slot]));
    const isReady: StorageTest = (storage) => {
      if (temporaries.has(storage)) return isEarly(storage) && !writers.get(storage)?.[1];
      const slot = slotsOfCopies.get(storage) ?? storage.slot;
      return slot >= 0 && slot <= lastHeadSlot;
    };
    const isInHead = ({ device, typeScriptNode, ordered, uses, writes }: Task): boolean =>
      !(device === 'cpu' || typeScriptNode || ordered) &&
      uses.every(isReady) &&
      writes.every(temporaries.has) &&
      writes.some(({ slot }) => slot >= 0);
    const count = segments.at(0)?.findIndex((task) => !isInHead(task)) ?? 0;
    this.hasHead = count > 0;
    if (this.hasHead) segments.splice(0, 1, segments[0].slice(0, count), segments[0].slice(count));

    this.steps = segments.map((segment) => {
      const [{ typeScriptNode }] = segment;
      const step = typeScriptNode
        ? new TypeScriptStep(typeScriptNode, this.plan)
        : new NativeStep(segment, this.plan, unwritten);
      for (const storage of segment.flatMap(({ uses }) => uses)) unwritten.delete(storage);
      return step;
    });
  }

  /** Gives memory to each result that a kernel writes. */
  run(places: Places, firstStep = 0, endStep = this.steps.length): void {
    const arena = (device: Device): Storage => this.arenaOn(device);
    refreshCopies(this.casts, places);
    for (let i = firstStep; i < endStep; i++) this.steps[i].run(places, arena);
    if (endStep === this.steps.length) noteCopies(this.casts, places);
  }

  private arenaOn(device: Device): Storage {
    try {
      return this.settings.arenas.get(device, this.plan.bytes.get(device) ?? 0);
    } catch (error) {
      const isFull = error instanceof FlashtraceError && error.code === 'OUT_OF_MEMORY';
      throw isFull ? this.budgeter.explained(error, device) : error;
    }
  }

  dispose(): void {
    for (const step of this.steps) step.dispose();
  }
}
