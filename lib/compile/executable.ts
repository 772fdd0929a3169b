// A graph made ready to run. Each stretch of native ops on one device is one program and one call
// into the addon; a TypeScript kernel, such as a transfer, runs between two of them.
import { codeCounts } from '../backend/code';
import { Storage } from '../backend/storage';
import { Arenas, planArena, type ArenaPlan } from './arena';
import { structureOf, withoutDeadNodes, type GraphNode } from './graph';
import type { Places } from './inputs';
import { optimise } from './optimise';
import { withoutRepeats } from './passes/repeats';
import { Temporaries } from './passes/temporaries';
import { NativeStep, TypeScriptStep, type Step } from './steps';

/** The ops that a trace, or a stretch of one, has recorded. */
export interface Recording {
  readonly nodes: readonly GraphNode[];
  /** Whether one of those ops allocated it. */
  made(storage: Storage): boolean;
}

/** What all of one compiled function's executables share. */
export class Workshop {
  readonly arenas = new Arenas();

  /** Without `dynamic`, generated code may specialise on sizes. */
  constructor(readonly dynamic: boolean) {}
}

export class Executable {
  readonly structure: string;
  /** The recording's nodes, but for the dead and the repeated. */
  readonly nodes: readonly GraphNode[];
  /** The name of each thing that a run queues: an op, or several that were fused, joined by `+`. */
  readonly kernels: readonly string[];
  /** Milliseconds spent generating code, or loading it from the disk cache. */
  readonly codeTime: number;
  /** The trace's own storages that outlive a run. */
  readonly outputs: ReadonlySet<Storage>;
  private readonly mutated: ReadonlySet<Storage>;
  private readonly plan: ArenaPlan;
  private readonly steps: Step[];

  /** `wanted` are the storages that the caller will look at. */
  constructor(
    trace: Recording,
    wanted: readonly Storage[],
    private readonly workshop: Workshop,
  ) {
    const outputs = new Set(wanted.filter((storage) => trace.made(storage)));
    const temporaries = new Temporaries((storage) => trace.made(storage) && !outputs.has(storage));
    const nodes = withoutDeadNodes(trace.nodes, (storage) => !temporaries.has(storage));
    this.outputs = outputs;
    // Taken before repeats are merged, since sizes that happen to be equal can make one.
    this.structure = structureOf(nodes);
    this.nodes = withoutRepeats(nodes, temporaries.has);
    this.mutated = new Set(
      nodes.flatMap(({ writes }) => writes).filter((storage) => !trace.made(storage)),
    );

    const before = codeCounts.milliseconds;
    const stretches = optimise(this.nodes, temporaries, !workshop.dynamic);
    this.codeTime = codeCounts.milliseconds - before;
    this.kernels = stretches.flat().map(({ name }) => name);
    this.plan = planArena(stretches.flat(), temporaries.has);

    const unwritten = new Set(outputs);
    this.steps = stretches.map((stretch) => {
      const [{ hosted }] = stretch;
      const step = hosted
        ? new TypeScriptStep(hosted, this.plan)
        : new NativeStep(stretch, this.plan, unwritten);
      for (const storage of stretch.flatMap(({ uses }) => uses)) unwritten.delete(storage);
      return step;
    });
  }

  /** Runs, giving new memory to each output that has no place yet, and then calls `collect`. */
  run<T>(places: Places, collect: () => T): T {
    const held = [...this.outputs].map((output) => {
      const place = places.get(output) ?? {
        storage: new Storage(output.device, output.bytes),
        byteOffset: 0,
      };
      places.set(output, place);
      return place.storage.retain();
    });
    try {
      for (const storage of this.mutated) places.of(storage).storage.version += 1;
      for (const step of this.steps)
        step.run(places, (device) =>
          this.workshop.arenas.get(device, this.plan.bytes.get(device) ?? 0),
        );
      // An empty output that no kernel writes has had no memory yet.
      for (const storage of held) storage.allocate();
      return collect();
    } finally {
      for (const storage of held) storage.release();
    }
  }

  dispose(): void {
    for (const step of this.steps) step.dispose();
  }
}
