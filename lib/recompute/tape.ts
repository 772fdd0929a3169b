// The ops that a checkpointed function ran, kept so that they can run again without it.
import { FlashtraceError } from '../backend/errors';
import { Storage } from '../backend/storage';
import { withoutDeadNodes, type GraphNode } from '../compile/graph/node';
import type { Saved } from '../core/autograd/history';
import { save } from '../core/autograd/record';
import { outputStorage, perform } from '../core/dispatch/dispatch';
import type { Signature } from '../core/dispatch/signature';
import { mode, withMode } from '../core/mode';
import type { OpRecorder } from '../core/recorders';
import { temporaries } from '../core/scope';
import { Tensor } from '../core/tensor';
import { usesByStorage } from '../memory/uses';

/** `uses` and `offsets` have one entry for each input, and then for each output. */
interface TapeNode extends Pick<GraphNode, 'op' | 'uses' | 'writes'> {
  readonly signature: Signature;
  readonly offsets: readonly number[];
}

function placeholderFor({ device, bytes }: Storage): Storage {
  return new Storage(device, bytes);
}

/** Records the ops on placeholders, and holds what they read from outside. */
export class Tape implements OpRecorder {
  private nodes: TapeNode[] = [];
  /** By placeholder. For a random generator it is a copy, from before the first draw. */
  readonly inputs = new Map<Storage, Saved>();
  private readonly placeholders = new WeakMap<Storage, Storage>();
  private readonly generators = new Set<Storage>();
  /** The version that each generator has, unless something but these ops has set it. */
  private readonly versions = new Map<Storage, number>();
  private readonly outer = mode.tape as Tape | undefined;

  record(signature: Signature, inputs: readonly Tensor[], outputs: readonly Tensor[]): void {
    const { op, mutated } = signature;
    const draws = (place: number): boolean => signature.inputs[place].name === 'generator';
    const generator = op.custom ? undefined : mutated.filter(draws).map((i) => inputs[i])[0];
    if (generator) {
      this.holdGenerator(generator);
      this.versions.set(generator.storage, generator.storage.version + 1);
    }
    for (const input of inputs)
      if (!this.placeholders.has(input.storage)) this.hold(input.storage, input);
    for (const { storage } of outputs) this.placeholders.set(storage, placeholderFor(storage));
    const tensors = [...inputs, ...outputs];
    const uses = tensors.map(({ storage }) => this.placeholders.get(storage) as Storage);
    const writes = uses.filter((_, place) => place >= inputs.length || mutated.includes(place));
    this.nodes.push({ op, signature, uses, writes, offsets: tensors.map(({ offset }) => offset) });
    this.outer?.record(signature, inputs, outputs);
  }

  /** The placeholder of a storage that one of the ops made. */
  madeAs(storage: Storage): Storage | undefined {
    const placeholder = this.placeholders.get(storage);
    return placeholder && !this.inputs.has(placeholder) ? placeholder : undefined;
  }

  expectUnchangedInputs(): void {
    for (const { tensor, version } of this.inputs.values()) {
      if (tensor.storage.version === version) continue;
      throw new FlashtraceError(
        'AUTOGRAD',
        `checkpoint: fn changed a ${tensor.summary()} from outside it in place, and its ops would do so again in the backward pass. Change it outside, or change a clone()`,
      );
    }
  }

  /** Forgets the ops and the inputs that `wanted` do not depend on. */
  trim(wanted: ReadonlySet<Storage>): void {
    this.nodes = withoutDeadNodes(this.nodes, (storage) => wanted.has(storage), false);
    const used = usesByStorage(this.nodes);
    for (const [placeholder, { tensor }] of this.inputs) {
      if (used.has(placeholder)) continue;
      tensor.dispose();
      this.inputs.delete(placeholder);
    }
  }

  /** Runs the ops on new storages. `made` is given each of those, after the last op that uses it. */
  replay(made: (placeholder: Storage, storage: Storage) => void): void {
    const uses = usesByStorage(this.nodes);
    const storages = new Map<Storage, Storage>();
    const storageFor = (placeholder: Storage): Storage => {
      const input = this.inputs.get(placeholder)?.tensor;
      if (!input) return outputStorage(placeholder.device, placeholder.bytes);
      return (this.generators.has(placeholder) ? copyOf(input) : input).storage;
    };
    const realise = ({ signature, uses: used, offsets }: TapeNode): Tensor[] => {
      const types = [
        ...signature.inputs.map(({ tensor }) => tensor.type),
        ...signature.outputs.map(({ type }) => type),
      ];
      return used.map((placeholder, i) => {
        const storage = storages.get(placeholder) ?? storageFor(placeholder).retain();
        storages.set(placeholder, storage);
        return new Tensor({ storage, offset: offsets[i] }, types[i]);
      });
    };
    try {
      this.nodes.forEach((node, time) => {
        const { signature, uses: used } = node;
        temporaries(() => {
          const inputs = realise(node);
          const outputs = inputs.splice(signature.inputs.length);
          perform(signature, inputs, outputs);
        });
        for (const placeholder of used) {
          const storage = storages.get(placeholder);
          if (!storage || uses.get(placeholder)?.at(-1) !== time) continue;
          made(placeholder, storage);
          storages.delete(placeholder);
          storage.release();
        }
      });
    } finally {
      for (const storage of storages.values()) storage.release();
    }
  }

  private hold(storage: Storage, tensor: Tensor): Storage {
    const placeholder = placeholderFor(storage);
    this.placeholders.set(storage, placeholder);
    this.inputs.set(placeholder, save(`a ${tensor.summary()} that fn reads`, tensor));
    return placeholder;
  }

  private holdGenerator(generator: Tensor): void {
    const { storage } = generator;
    if (this.versions.get(storage) === storage.version) return;
    this.versions.set(storage, storage.version);
    this.outer?.holdGenerator(generator);
    withMode({ tape: this.outer }, () =>
      temporaries(() => void this.generators.add(this.hold(storage, copyOf(generator)))),
    );
  }
}

/** Of all of its storage, so that the ops' views fit it. */
function copyOf({ storage }: Tensor): Tensor {
  const shape = [storage.bytes / Int32Array.BYTES_PER_ELEMENT];
  return new Tensor({ storage, offset: 0, shape, strides: [1], dtype: 'int32' }).clone();
}
