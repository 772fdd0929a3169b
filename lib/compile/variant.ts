// One trace of a compiled function: the conditions under which it holds, and how to run it.
import type { Storage } from '../backend/storage';
import { viewOf, type View } from '../backend/view';
import { keep } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { CompiledBackward } from './backward';
import { Executable, type Workshop } from './executable';
import { Places, type Inputs } from './inputs';
import { gradInputs, resolve, Trace, type GradSlot } from './trace';
import { Skeleton } from './tree';

interface GradEffect extends Pick<GradSlot, 'owner' | 'initial'> {
  /** What the gradient is afterwards; undefined where it is the same tensor as before. */
  readonly final: View | null | undefined;
}

function effectOf({ owner, initial, current }: GradSlot): GradEffect {
  const same = initial && current === (initial.standIns[0] ?? null);
  return { owner, initial, final: same ? undefined : current && viewOf(current) };
}

export class Variant {
  readonly executable: Executable;
  private readonly standIns: readonly Tensor[];
  private readonly guards: readonly (() => boolean)[];
  /** A number for each captured tensor and storage, to tell when an argument is one of them. */
  private readonly captured: ReadonlyMap<Tensor | Storage, number>;
  private readonly aliasing: string;
  private readonly grads: readonly GradEffect[];
  private skeleton!: Skeleton;
  private results!: readonly (View & { readonly detached: boolean })[];
  private backward: CompiledBackward | undefined;

  /** Traces `body`, which takes the stand-ins for `inputs`. */
  constructor(body: (standIns: readonly Tensor[]) => unknown, inputs: Inputs, workshop: Workshop) {
    const trace = new Trace(inputs);
    trace.run(() => {
      const results: Tensor[] = [];
      this.skeleton = new Skeleton(body(trace.standIns), results);
      for (const result of results) result.expectUsable('compile', 'a result');
      this.results = results.map((result) => ({
        ...viewOf(result),
        detached: result.epoch === undefined,
      }));
      this.backward = CompiledBackward.of(trace, results, workshop);
    });
    this.standIns = trace.standIns;
    this.guards = trace.guards;
    this.captured = new Map(
      [...trace.captured]
        .flatMap((tensor) => [tensor, tensor.storage])
        .map((thing, i) => [thing, i]),
    );
    this.aliasing = this.aliasingOf(inputs);
    this.grads = [...trace.gradSlots.values()].map(effectOf);
    const views = [...this.results, ...this.grads.flatMap(({ final }) => final ?? [])];
    this.executable = new Executable(
      trace,
      [...views.map(({ storage }) => storage), ...(this.backward?.saved ?? [])],
      workshop,
    );
  }

  private aliasingOf({ tensors }: Inputs): string {
    return tensors
      .map((tensor) => this.captured.get(tensor) ?? this.captured.get(tensor.storage))
      .join();
  }

  /** Whether it serves a call whose arguments have the signature that it was traced with. */
  holds(inputs: Inputs): boolean {
    return (
      this.guards.every((guard) => guard()) &&
      this.aliasingOf(inputs) === this.aliasing &&
      this.grads.every(
        ({ owner, initial }) =>
          !initial || gradInputs(resolve(owner, inputs)).signature() === initial.signature,
      )
    );
  }

  run(inputs: Inputs): unknown {
    const places = new Places();
    inputs.bind(this.standIns, places);
    for (const { owner, initial, final } of this.grads) {
      if (initial) gradInputs(resolve(owner, inputs)).bind(initial.standIns, places);
      else if (final) this.recycle(resolve(owner, inputs).storedGrad, final.storage, places);
    }
    return this.executable.run(places, () => {
      const results = this.results.map((view) => {
        const result = places.tensor(view);
        if (view.detached) result.epoch = undefined;
        return result;
      });
      this.backward?.attach(results, inputs, places);
      // All are made before any old one is freed, since a new gradient may show an old one's memory.
      const grads = this.grads.map(({ final }) => final && keep(places.tensor(final)));
      grads.forEach(
        (grad, i) => grad === undefined || resolve(this.grads[i].owner, inputs).storeGrad(grad),
      );
      return this.skeleton.filled(results);
    });
  }

  /** A gradient that nobody has seen gives its memory to the next, which keeps the graph's addresses. */
  private recycle(old: Tensor | null, output: Storage, places: Places): void {
    if (!old || old.exposed || old.disposed || !this.executable.outputs.has(output)) return;
    const { storage } = old;
    if (
      storage.holders === 1 &&
      storage.bytes === output.bytes &&
      storage.device === output.device
    ) {
      places.set(output, { storage, byteOffset: 0 });
    }
  }
}
