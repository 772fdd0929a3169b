// A graph made ready to run. Each segment of native ops on one device is one program and one call
// into the addon; a TypeScript kernel, such as a transfer, runs between two of them.
import { codeCounts } from '../../backend/code';
import type { Device } from '../../backend/device';
import type { Storage } from '../../backend/storage';
import type { GraphNode } from '../graph/node';
import { optimise } from '../passes/optimise';
import { withoutRepeats } from '../passes/repeats';
import type { StorageTest } from '../passes/task';
import { Temporaries } from '../passes/temporaries';
import type { Places } from '../trace/bindings';
import { planArena, type ArenaPlan, type Arenas } from './arena';
import { NativeStep, TypeScriptStep, type Step } from './steps';

/** What all of one compiled function's executables share. */
export interface BuildSettings {
  readonly arenas: Arenas;
  /** Without it, generated code may specialise on sizes. */
  readonly dynamic: boolean;
}

export class Executable {
  /** The graph's nodes, but for the repeated. */
  readonly nodes: readonly GraphNode[];
  /** The name of each thing that a run queues: an op, or several that were fused, joined by `+`. */
  readonly kernels: readonly string[];
  /** Milliseconds spent generating code, or loading it from the disk cache. */
  readonly codeTime: number;
  private readonly plan: ArenaPlan;
  private readonly steps: Step[];

  /** Of the storages that the nodes make, `results` outlive a run, and the others are temporary. */
  constructor(
    nodes: readonly GraphNode[],
    { isTemporary, results }: { isTemporary: StorageTest; results: readonly Storage[] },
    private readonly settings: BuildSettings,
  ) {
    const temporaries = new Temporaries(isTemporary);
    this.nodes = withoutRepeats(nodes, temporaries.has);

    const before = codeCounts.milliseconds;
    const segments = optimise(this.nodes, temporaries, !settings.dynamic);
    this.codeTime = codeCounts.milliseconds - before;
    this.kernels = segments.flat().map(({ name }) => name);
    this.plan = planArena(segments.flat(), temporaries.has);

    const unwritten = new Set(results);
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
  run(places: Places): void {
    const arena = (device: Device): Storage =>
      this.settings.arenas.get(device, this.plan.bytes.get(device) ?? 0);
    for (const step of this.steps) step.run(places, arena);
  }

  dispose(): void {
    for (const step of this.steps) step.dispose();
  }
}
