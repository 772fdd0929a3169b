// Hands launches to an addon.
import { runtimeOf, type Device, type Runtime } from './device';
import { encode, type Locator } from './kernels/encode';
import { ENUMS, type Enum } from './kernels/enums';
import type { Launch } from './kernels/launch';
import type { Storage } from './storage';
import type { View } from './view';

/** A byte of a storage. */
export interface Place {
  readonly storage: Storage;
  readonly byteOffset: number;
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

export interface ProgramBuffer {
  readonly bytes: number;
  readonly access: Enum<'Access'>;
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
    const table = buffers.flatMap(({ bytes, access }) => [bytes, ENUMS.Access.indexOf(access)]);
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
