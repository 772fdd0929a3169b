import type { Storage } from '../../backend/storage';
import type { StorageTest } from './task';

/** The storages that live only during a run: the trace's own, and those that the passes add. */
export class Temporaries {
  private readonly added = new WeakSet<Storage>();

  constructor(private readonly ofTrace: StorageTest) {}

  readonly has: StorageTest = (storage) => this.added.has(storage) || this.ofTrace(storage);

  add(storage: Storage): Storage {
    this.added.add(storage);
    return storage;
  }
}
