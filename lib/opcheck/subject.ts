// An op and its arguments, as each of opcheck's checks runs them.
import type { Device } from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { Storage } from '../backend/storage';
import { viewOf } from '../backend/view';
import type { NamedTensor } from '../core/dispatch/arguments';
import { commonDevice, listOf, mapTensors, tensorsOf } from '../core/dispatch/arguments';
import type { Arguments, Op, OpFunction } from '../core/dispatch/registry';
import { Tensor } from '../core/tensor';
import { getRngState, setRngState } from '../ops/random/generator';
import { bytesIn } from './memory';

export function labelOf({ name, index }: NamedTensor): string {
  return index === undefined ? name : `${name}[${index}]`;
}

export class Subject {
  readonly device: Device;
  private readonly rngState = getRngState();

  constructor(
    readonly op: Op,
    private readonly fn: OpFunction,
    readonly args: Arguments,
  ) {
    this.device = commonDevice(op, args, tensorsOf(args));
  }

  /**
   * Starts a run: rewinds the random state, and copies the arguments with their layouts and their
   * sharing of memory. None of the copies has `requiresGrad`.
   */
  freshArguments(device = this.device): Arguments {
    this.rewind();
    const copies = new Map<Storage, Storage>();
    return mapTensors(this.args, ({ tensor }) => {
      let storage = copies.get(tensor.storage);
      if (!storage) {
        storage = new Storage(device, tensor.storage.bytes).allocate();
        if (device !== 'meta') storage.write(0, bytesIn(tensor.storage));
        copies.set(tensor.storage, storage);
      }
      return new Tensor({ ...viewOf(tensor), storage });
    });
  }

  rewind(): void {
    setRngState(this.rngState);
  }

  call(args: Arguments): readonly Tensor[] {
    return listOf(this.fn(args));
  }

  failure(finding: string, options?: ErrorOptions): FlashtraceError {
    return new FlashtraceError('OPCHECK', `opcheck ${this.op.name}: ${finding}`, options);
  }

  /** Reports what `run` throws as a finding about `what`. */
  attempt<T>(what: string, run: () => T): T {
    try {
      return run();
    } catch (cause) {
      if (cause instanceof FlashtraceError && cause.code === 'OPCHECK') throw cause;
      throw this.failure(
        `${what} threw: ${cause instanceof Error ? cause.message : String(cause)}`,
        { cause },
      );
    }
  }
}
