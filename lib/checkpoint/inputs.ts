// All that a checkpointed function reads from outside, kept so that it can run again on the same values.
import { FlashtraceError } from '../backend/errors';
import { Storage } from '../backend/storage';
import type { Saved } from '../core/history';
import { mode, untraced } from '../core/mode';
import { save } from '../core/record';
import { keep } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { usage } from '../core/usage';
import { watchingGenerators } from '../ops/generator';

interface Held {
  readonly saved: Saved;
  readonly requiresGrad: boolean;
}

interface Start {
  readonly state: Tensor;
  readonly version: number;
}

/** Makes a disposed handle work again, as a leaf, and gives the way to undo that. */
function revive(tensor: Tensor, { saved, requiresGrad }: Held): () => void {
  const { isLeaf } = tensor;
  tensor.storage.retain();
  tensor.point(saved.tensor);
  tensor.disposed = false;
  tensor.isLeaf = requiresGrad;
  return () => {
    // Not `dispose`, which in a trace spares what the trace did not make.
    if (!tensor.disposed) tensor.storage.release();
    tensor.disposed = true;
    tensor.isLeaf = isLeaf;
  };
}

export class CheckpointInputs {
  /** Later storages have higher serials. */
  private readonly firstOwn = new Storage('meta', 0).serial;
  private readonly held = new Map<Tensor, Held>();
  /** For each random generator that the function draws from, where it stood before. */
  private readonly starts = new Map<Tensor, Start>();

  isOutside({ storage }: Tensor): boolean {
    return storage.serial < this.firstOwn;
  }

  /** Calls `fn`, and holds what it uses. */
  watch<T>(fn: () => T): T {
    const outer = usage.watcher;
    const traced = mode.tracer !== undefined;
    let holding = false;
    usage.watcher = (tensor) => {
      outer?.(tensor);
      // A compiled function that is traced within `fn` has fakes of its own.
      if (holding || traced !== (mode.tracer !== undefined)) return;
      if (this.held.has(tensor) || !this.isOutside(tensor)) return;
      holding = true;
      const saved = save(`a ${tensor.summary()} that fn reads`, tensor);
      this.held.set(tensor, { saved, requiresGrad: tensor.requiresGrad });
      holding = false;
    };
    const noteStart = (generator: Tensor): void => {
      const state = traced ? generator.clone() : untraced(() => generator.clone());
      this.starts.set(generator, { state: keep(state), version: generator.storage.version });
    };
    let result: T;
    try {
      result = watchingGenerators(noteStart, fn);
    } finally {
      usage.watcher = outer;
    }
    for (const [generator, { state, version }] of this.starts) {
      this.held.get(generator)?.saved.tensor.dispose();
      this.held.delete(generator);
      if (generator.storage.version !== version) continue;
      state.dispose();
      this.starts.delete(generator);
    }
    return result;
  }

  expectUnchanged(): void {
    for (const { saved } of this.held.values()) {
      if (saved.tensor.storage.version === saved.version) continue;
      throw new FlashtraceError(
        'AUTOGRAD',
        `checkpoint: fn changed a ${saved.tensor.summary()} from outside it in place, and would do so again in the backward pass. Change it outside, or change a clone()`,
      );
    }
  }

  /** The handles that keep it all. The caller frees them. */
  saved(): Saved[] {
    return [
      ...Array.from(this.held.values(), ({ saved }) => saved),
      ...Array.from(this.starts.values(), ({ state }) => ({
        name: 'the random state',
        tensor: state,
        version: state.storage.version,
      })),
    ];
  }

  /** Calls `fn` with the tensors and the random state that it had, and then puts back the present ones. */
  replay<T>(fn: () => T): T {
    const undoes: (() => void)[] = [];
    try {
      for (const [tensor, held] of this.held)
        if (tensor.disposed) undoes.push(revive(tensor, held));
      for (const [generator, { state }] of this.starts) {
        const present = generator.clone();
        generator.copy_(state);
        undoes.push(() => generator.copy_(present));
      }
      return fn();
    } finally {
      for (const undo of undoes) undo();
    }
  }
}
