// The addons' interface.

export interface DeviceInfo {
  readonly name: string;
  /** The instruction set in use, such as `avx2`, `sm_90` or `gfx942`. */
  readonly architecture: string;
  /** Threads or multiprocessors. */
  readonly processors: number;
  readonly memoryBytes: number;
}

export interface MemoryStats {
  /** Held by tensors, including unreachable ones that have not been collected yet. */
  readonly allocatedBytes: number;
  readonly peakBytes: number;
  /** Allocated or cached. */
  readonly reservedBytes: number;
}

export interface SourceFile {
  readonly name: string;
  readonly text: string;
}

export interface LoadedKernel {
  readonly id: number;
  /** Of each thread. */
  readonly registers: number;
}

/**
 * What native/binding/addon.cc exports. Storages and programs are numbers. Each lives until it is
 * released or its `owner` is collected.
 */
export interface Addon {
  readonly kernels: readonly string[];
  readonly scalarFunctions: readonly string[];
  setCollector(collect: (full: boolean) => void): void;
  /** Calls `during`, and gives the objects again, with holes for those that were collected meanwhile. */
  holdWeakly<T extends object>(objects: readonly T[], during: () => void): (T | undefined)[];
  deviceCount(): number;
  deviceInfo(device: number): DeviceInfo;
  memoryStats(device: number): MemoryStats;
  resetPeak(device: number): void;
  setBatchInvariant(device: number, enabled: boolean): void;
  allocate(device: number, owner: object, bytes: number): number;
  release(storage: number): void;
  /** Host memory that `write` goes on reading until the device is next waited for. */
  allocatePinned(device: number, bytes: number): ArrayBuffer;
  write(device: number, storage: number, byteOffset: number, from: Uint8Array): void;
  read(device: number, storage: number, byteOffset: number, into: Uint8Array): void;
  readLater(device: number, storage: number): Promise<ArrayBuffer>;
  synchronize(device: number): void;
  /** These three are `Background` of native/binding/background.h. */
  holdWork(afterMilliseconds: number): void;
  startHeldWork(device: number): Promise<void> | undefined;
  /** Gives a function that issues the work for so long, and says whether any is left. */
  leaveHeldWork(): ((milliseconds: number) => boolean) | undefined;
  mark(device: number): void;
  takeMarks(device: number): number[];
  launch(device: number, launches: Float64Array, storages: Float64Array): void;
  /** `buffers` holds (bytes, access) for each. */
  createProgram(
    device: number,
    owner: object,
    launches: Float64Array,
    buffers: Float64Array,
  ): number;
  /** `places` holds (storage, byte offset) for each buffer. A storage of 0 is allocated for the next owner. */
  runProgram(device: number, program: number, places: Float64Array, owners: object[]): number[];
  releaseProgram(program: number): void;
  /** These two load the vendor's library, with no device, or throw MISSING_LIBRARY. */
  openProducts(): void;
  openCollectives(): void;
  compilerVersion(): string;
  /** Each unit is a source and then its headers. They compile side by side. */
  compile(units: readonly (readonly SourceFile[])[], architecture: string): Uint8Array[];
  loadKernels(device: number, image: Uint8Array, entries: readonly string[]): LoadedKernel[];
  /** These four are `Groups` of native/common/collective.h. */
  busId(device: number): string;
  makeWorldId(device: number): Uint8Array;
  joinWorld(device: number, id: Uint8Array, rank: number, size: number, timeout: number): void;
  splitWorld(device: number, color: number, key: number): number;
}
