// The parts of a replay: native programs, and the TypeScript kernels between them.
import type { Device } from '../../backend/device';
import { viewsOf } from '../../backend/kernels/launch';
import { launch, Program, type Place, type ProgramBuffer } from '../../backend/launch';
import type { Storage } from '../../backend/storage';
import { BYTES, viewOf, type View } from '../../backend/view';
import { runTypeScriptKernel } from '../../core/dispatch/kernels';
import { mode } from '../../core/mode';
import type { Timer } from '../../core/recorders';
import { temporaries } from '../../core/scope';
import { Tensor } from '../../core/tensor';
import { mapArguments, mapViews, type GraphNode } from '../graph/node';
import { type Task } from '../passes/task';
import type { Places } from '../trace/bindings';
import type { ArenaPlan } from './arena';

type ArenaOf = (device: Device) => Storage;

export interface Step {
  run(places: Places, arena: ArenaOf): void;
  dispose(): void;
}

/** A storage with no slot belongs to the graph itself, and needs no binding. */
function boundPlace(storage: Storage, places: Places): Place {
  return storage.slot < 0 ? { storage, byteOffset: 0 } : (places[storage.slot] as Place);
}

/** Where `storage` is for this run, with memory. */
function placeOf(storage: Storage, plan: ArenaPlan, places: Places, arena: ArenaOf): Place {
  const [byteOffset, owner] = [
    plan.offsets.get(storage) ?? 0,
    plan.lenders.get(storage) ?? storage,
  ];
  if (plan.offsets.has(owner)) return { storage: arena(storage.device), byteOffset };
  const place = boundPlace(owner, places);
  return { storage: place.storage.allocate(), byteOffset: place.byteOffset + byteOffset };
}

export class NativeStep implements Step {
  private readonly device: Device;
  /** The storages that each run binds, after the arena. */
  private readonly bound: Storage[];
  private readonly program: Program;

  /** `unwritten` holds the outputs that no earlier step has touched. */
  constructor(
    private readonly tasks: readonly Task[],
    private readonly plan: ArenaPlan,
    unwritten: ReadonlySet<Storage>,
  ) {
    this.device = tasks[0].device;
    this.bound = [...new Set(tasks.flatMap(({ uses }) => uses))].filter(
      (storage) => !plan.offsets.has(storage),
    );
    const written = new Set(tasks.flatMap(({ writes }) => writes));
    const buffers: ProgramBuffer[] = [
      { bytes: plan.bytes.get(this.device) ?? 0, access: 'update' },
      ...this.bound.map((storage): ProgramBuffer => ({
        bytes: storage.bytes,
        access: unwritten.has(storage) ? 'overwrite' : written.has(storage) ? 'update' : 'read',
      })),
    ];
    const numbers = new Map(this.bound.map((storage, i) => [storage, i + 1]));
    const launches = tasks.flatMap(({ launches }) => launches);
    this.program = new Program(this.device, launches, buffers, (storage) => ({
      buffer: numbers.get(plan.lenders.get(storage) ?? storage) ?? 0,
      byteOffset: plan.offsets.get(storage) ?? 0,
    }));
  }

  run(places: Places, arena: ArenaOf): void {
    if (mode.timer) return this.runTimed(mode.timer, places, arena);
    this.program.run([
      { storage: arena(this.device), byteOffset: 0 },
      ...this.bound.map((storage) => boundPlace(storage, places)),
    ]);
  }

  /** The same kernels one by one, since a graph has no place for timers between them. */
  private runTimed(timer: Timer, places: Places, arena: ArenaOf): void {
    const { device, plan } = this;
    for (const { name, launches, writes } of this.tasks) {
      const inputs = viewsOf(launches).filter(({ storage }) => !writes.includes(storage));
      timer.time({ name, device, inputs }, () =>
        launch(device, launches, (storage) => placeOf(storage, plan, places, arena)),
      );
    }
  }

  dispose(): void {
    this.program.dispose();
  }
}

export class TypeScriptStep implements Step {
  constructor(
    private readonly node: GraphNode,
    private readonly plan: ArenaPlan,
  ) {}

  run(places: Places, arena: ArenaOf): void {
    const { op, args, out, device } = this.node;
    const versions = new Map<Storage, number>();
    const realise = (view: View): Tensor => {
      const { storage, byteOffset } = placeOf(view.storage, this.plan, places, arena);
      versions.set(storage, storage.version);
      const offset = byteOffset / BYTES[view.dtype] + view.offset;
      return new Tensor({ ...viewOf(view, { offset }), storage });
    };
    try {
      temporaries(() =>
        runTypeScriptKernel(
          op,
          mapArguments(args, realise),
          mapViews(out, realise) as Tensor | Tensor[],
          device,
        ),
      );
    } finally {
      // Each mutation was counted when it was recorded, and histories have been saved since.
      for (const [storage, version] of versions) storage.version = version;
    }
  }

  dispose(): void {}
}
