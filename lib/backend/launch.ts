// Kernel launches, in the wire format that native/binding/launch.h describes.
import type { Addon } from './addon-types';
import { runtimeOf, type Device, type Runtime } from './device';
import type { Storage } from './storage';
import { BYTES, DTYPES, type View } from './view';

/** A kernel of native/common/kernels.h, with its arguments in the order of native/binding/decode.cc. */
export interface Launch {
  readonly kernel: string;
  readonly tensors: readonly (View | undefined)[];
  /** A string names a scalar function. */
  readonly numbers?: readonly (number | boolean | string)[];
}

/** A byte of a storage. */
export interface Place {
  readonly storage: Storage;
  readonly byteOffset: number;
}

/** Where a storage starts within the buffers of a call. */
export type Locator = (storage: Storage) => { buffer: number; byteOffset: number };

function encode(addon: Addon, launches: readonly Launch[], locate: Locator): Float64Array {
  const words: number[] = [];
  for (const { kernel, tensors, numbers = [] } of launches) {
    words.push(addon.kernels.indexOf(kernel), tensors.length, numbers.length);
    for (const view of tensors) {
      if (!view) {
        words.push(-1);
        continue;
      }
      const { buffer, byteOffset } = locate(view.storage);
      const offset = byteOffset / BYTES[view.dtype] + view.offset;
      words.push(buffer, DTYPES.indexOf(view.dtype), offset, view.shape.length);
      for (const size of view.shape) words.push(size);
      for (const stride of view.strides) words.push(stride);
    }
    for (const value of numbers) {
      words.push(typeof value === 'string' ? addon.scalarFunctions.indexOf(value) : Number(value));
    }
  }
  return new Float64Array(words);
}

/** With `placeOf`, the views' storages are fakes that stand for those places. */
export function launch(
  device: Device,
  launches: readonly Launch[],
  placeOf?: (storage: Storage) => Place,
): void {
  const { addon, ordinal } = runtimeOf(device);
  const ids: number[] = [];
  const words = encode(addon, launches, (storage) => {
    const place = placeOf?.(storage);
    return {
      buffer: ids.push((place?.storage ?? storage).id) - 1,
      byteOffset: place?.byteOffset ?? 0,
    };
  });
  addon.launch(ordinal, words, new Float64Array(ids));
}

/** Launches that are encoded once, and run on any storages. */
export class PreparedLaunch {
  private readonly runtime: Runtime;
  private readonly words: Float64Array;
  private readonly ids: Float64Array;

  /** Each run gives other storages in the place of those of `views`, which must all differ. */
  constructor(device: Device, launches: readonly Launch[], views: readonly View[]) {
    this.runtime = runtimeOf(device);
    this.ids = new Float64Array(views.length);
    const buffers = new Map(views.map(({ storage }, i) => [storage, i]));
    this.words = encode(this.runtime.addon, launches, (storage) => ({
      buffer: buffers.get(storage) as number,
      byteOffset: 0,
    }));
  }

  run(inputs: readonly { storage: Storage }[], outputs: readonly { storage: Storage }[]): void {
    const { ids, runtime, words } = this;
    for (let i = 0; i < inputs.length; i++) ids[i] = inputs[i].storage.id;
    for (let i = 0; i < outputs.length; i++) ids[inputs.length + i] = outputs[i].storage.id;
    runtime.addon.launch(runtime.ordinal, words, ids);
  }
}

/** In the order of `Binding::Access` in native/common/device.h. */
const ACCESSES = ['read', 'overwrite', 'update'] as const;

export interface ProgramBuffer {
  readonly bytes: number;
  readonly access: (typeof ACCESSES)[number];
}

/** Launches that are handed to the addon once, and replayed by one call: on a GPU, as a graph. */
export class Program {
  private readonly id: number;

  constructor(
    private readonly device: Device,
    launches: readonly Launch[],
    buffers: readonly ProgramBuffer[],
    locate: Locator,
  ) {
    const { addon, ordinal } = runtimeOf(device);
    const table = buffers.flatMap(({ bytes, access }) => [bytes, ACCESSES.indexOf(access)]);
    this.id = addon.createProgram(
      ordinal,
      this,
      encode(addon, launches, locate),
      new Float64Array(table),
    );
  }

  /** The same call allocates each storage that has no memory yet. */
  run(places: readonly Place[]): void {
    const { addon, ordinal } = runtimeOf(this.device);
    const table = new Float64Array(2 * places.length);
    const fresh: Storage[] = [];
    places.forEach(({ storage, byteOffset }, index) => {
      table[2 * index] = storage.id;
      table[2 * index + 1] = byteOffset;
      if (storage.id === 0) fresh.push(storage);
    });
    addon.runProgram(ordinal, this.id, table, fresh).forEach((id, index) => (fresh[index].id = id));
  }

  dispose(): void {
    runtimeOf(this.device).addon.releaseProgram(this.id);
  }
}
