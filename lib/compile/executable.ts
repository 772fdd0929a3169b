// A graph made ready to run. Each stretch of native ops on one device is one program and one call
// into the addon; a TypeScript kernel, such as a transfer, runs between two of them.
import type { Device } from '../backend/device';
import { Program, type ProgramBuffer } from '../backend/launch';
import { Storage } from '../backend/storage';
import type { View } from '../backend/view';
import { launchesOf, runTypeScriptKernel } from '../core/dispatch';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { planArena, Arenas, type ArenaPlan } from './arena';
import { mapArguments, mapViews, structureOf, withoutDeadNodes, type GraphNode } from './graph';
import type { Places } from './inputs';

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

interface Step {
  run(places: Places, arena: (device: Device) => Storage): void;
  dispose(): void;
}

class NativeStep implements Step {
  private readonly device: Device;
  /** The storages that each run binds, after the arena. */
  private readonly bound: Storage[];
  private readonly program: Program;

  /** `unwritten` holds the outputs that no earlier step has touched. */
  constructor(nodes: readonly GraphNode[], plan: ArenaPlan, unwritten: ReadonlySet<Storage>) {
    this.device = nodes[0].device;
    this.bound = [...new Set(nodes.flatMap(({ uses }) => uses))].filter(
      (storage) => !plan.offsets.has(storage),
    );
    const written = new Set(nodes.flatMap(({ writes }) => writes));
    const buffers: ProgramBuffer[] = [
      { bytes: plan.bytes.get(this.device) ?? 0, access: 'update' },
      ...this.bound.map((storage): ProgramBuffer => ({
        bytes: storage.bytes,
        access: unwritten.has(storage) ? 'overwrite' : written.has(storage) ? 'update' : 'read',
      })),
    ];
    const numbers = new Map(this.bound.map((storage, i) => [storage, i + 1]));
    const launches = nodes.flatMap(({ op, args, out }) => launchesOf(op, args, out, this.device));
    this.program = new Program(this.device, launches, buffers, (storage) => ({
      buffer: numbers.get(storage) ?? 0,
      byteOffset: plan.offsets.get(storage) ?? 0,
    }));
  }

  run(places: Places, arena: (device: Device) => Storage): void {
    this.program.run([
      { storage: arena(this.device), byteOffset: 0 },
      ...this.bound.map((storage) => places.of(storage)),
    ]);
  }

  dispose(): void {
    this.program.dispose();
  }
}

class TypeScriptStep implements Step {
  constructor(
    private readonly node: GraphNode,
    private readonly plan: ArenaPlan,
  ) {}

  run(places: Places, arena: (device: Device) => Storage): void {
    const { op, args, out, uses, device } = this.node;
    for (const storage of uses) {
      const byteOffset = this.plan.offsets.get(storage);
      if (byteOffset === undefined) places.of(storage).storage.allocate();
      else places.set(storage, { storage: arena(storage.device), byteOffset });
    }
    const realise = (view: View): Tensor => places.tensor(view);
    temporaries(() =>
      runTypeScriptKernel(
        op,
        mapArguments(args, realise),
        mapViews(out, realise) as Tensor | Tensor[],
        device,
      ),
    );
  }

  dispose(): void {}
}

function stretchesOf(nodes: readonly GraphNode[]): GraphNode[][] {
  const stretches: GraphNode[][] = [];
  nodes.forEach((node, i) => {
    const previous = nodes[i - 1] as GraphNode | undefined;
    if (node.op.launches && previous?.op.launches && previous.device === node.device)
      stretches[stretches.length - 1].push(node);
    else stretches.push([node]);
  });
  return stretches;
}

export class Executable {
  readonly structure: string;
  /** The recording's nodes, but for the dead and the repeated. */
  readonly nodes: readonly GraphNode[];
  /** The name of each thing that a run queues: an op, or several that were fused, joined by `+`. */
  readonly kernels: readonly string[];
  /** Milliseconds spent generating code, or loading it from the disk cache. */
  readonly codeTime: number = 0;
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
    const outlives = (storage: Storage): boolean => outputs.has(storage) || !trace.made(storage);
    const nodes = withoutDeadNodes(trace.nodes, outlives);
    this.outputs = outputs;
    this.nodes = nodes;
    this.kernels = nodes.map(({ op }) => op.name);
    this.structure = structureOf(nodes);
    this.mutated = new Set(
      nodes.flatMap(({ writes }) => writes).filter((storage) => !trace.made(storage)),
    );
    this.plan = planArena(nodes, (storage) => !outlives(storage));

    const unwritten = new Set(outputs);
    this.steps = stretchesOf(nodes).map((stretch) => {
      const step = stretch[0].op.launches
        ? new NativeStep(stretch, this.plan, unwritten)
        : new TypeScriptStep(stretch[0], this.plan);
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
      return collect();
    } finally {
      for (const storage of held) storage.release();
    }
  }

  dispose(): void {
    for (const step of this.steps) step.dispose();
  }
}
