// One trace of a compiled function: the conditions under which it holds, and how to run it.
import type { Storage } from '../backend/storage';
import { viewOf, type View } from '../backend/view';
import { expectSyncResult } from '../core/mode';
import { keep } from '../core/scope';
import type { Tensor } from '../core/tensor';
import type { CompiledBackward } from './backward';
import { Executable, type Workshop } from './executable';
import { sameAliasing, sameGradient, sameGradientSharing, type Guard } from './guards';
import { gradInputs, Places, resolve, type Inputs } from './inputs';
import type { GradSlot, Trace } from './trace';
import { Skeleton } from './tree';

export interface GradEffect extends Pick<GradSlot, 'owner' | 'initial'> {
  /** What the gradient is afterwards; undefined where it is the same tensor as before. */
  readonly final: View | null | undefined;
}

export function effectOf({ owner, initial, current }: GradSlot): GradEffect {
  const same = initial && current === (initial[0] ?? null);
  return { owner, initial, final: same ? undefined : current && viewOf(current) };
}

/** What a body returned, taken while its tensors were alive. */
export class Outcome {
  readonly skeleton: Skeleton;
  readonly tensors: Tensor[] = [];
  readonly views: readonly (View & { readonly detached: boolean })[];

  constructor(result: unknown) {
    this.skeleton = new Skeleton(expectSyncResult('compile', result), this.tensors);
    for (const tensor of this.tensors) tensor.expectUsable('compile', 'a result');
    this.views = this.tensors.map((tensor) => ({
      ...viewOf(tensor),
      detached: tensor.epoch === undefined,
    }));
  }
}

export class Variant {
  readonly executable: Executable;
  readonly guards: readonly Guard[];
  private readonly standIns: readonly Tensor[];
  private readonly grads: readonly GradEffect[];
  private readonly skeleton: Skeleton;
  private readonly results: Outcome['views'];

  constructor(
    trace: Trace,
    outcome: Outcome,
    private readonly backward: CompiledBackward | undefined,
    workshop: Workshop,
  ) {
    this.skeleton = outcome.skeleton;
    this.results = outcome.views;
    this.standIns = trace.standIns;
    this.grads = [...trace.gradSlots.values()].map(effectOf);
    const read = this.grads.filter(({ initial }) => initial);
    const present = read.filter(({ initial }) => initial?.length).map(({ owner }) => owner);
    this.guards = [
      ...trace.guards,
      sameAliasing(trace.captured, trace.inputs),
      ...read.map(({ owner }) => sameGradient(owner, trace.inputs)),
      ...(present.length > 0 ? [sameGradientSharing(present, trace.captured, trace.inputs)] : []),
    ];
    const views = [...this.results, ...this.grads.flatMap(({ final }) => final ?? [])];
    this.executable = new Executable(
      trace,
      [...views.map(({ storage }) => storage), ...(backward?.saved ?? [])],
      workshop,
    );
  }

  /** Why it cannot serve a call whose arguments have the signature that it was traced with. */
  failure(inputs: Inputs): string | undefined {
    for (const guard of this.guards) {
      const failure = guard.failure(inputs);
      if (failure) return failure;
    }
    return undefined;
  }

  run(inputs: Inputs): unknown {
    const places = new Places();
    inputs.bind(this.standIns, places);
    for (const { owner, initial, final } of this.grads) {
      if (initial) gradInputs(resolve(owner, inputs)).bind(initial, places);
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
