import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { collect, expectCollector } from './collector';
import { FlashtraceError, type ErrorCode } from './errors';
import { whyAbsent } from './omitted';

export type BackendName = 'cpu' | 'cuda' | 'hip';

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
  allocate(device: number, owner: object, bytes: number): number;
  release(storage: number): void;
  write(device: number, storage: number, byteOffset: number, from: Uint8Array): void;
  read(device: number, storage: number, byteOffset: number, into: Uint8Array): void;
  readLater(device: number, storage: number): Promise<ArrayBuffer>;
  synchronize(device: number): void;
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

export const ROOT = join(__dirname, '..', '..');
const load = createRequire(__filename);

/** A local build, where there is one, comes before the release's. */
function gpuAddonFile(backend: BackendName): string {
  const name = `flashtrace_${backend}.node`;
  const built = join(ROOT, `build-${backend}`, 'Release', name);
  const prebuilt = join(ROOT, 'prebuilds', `${process.platform}-${process.arch}`, 'gpu', name);
  return [built, prebuilt].find(existsSync) ?? built;
}

export const GPU_ADDON_FILES = { cuda: gpuAddonFile('cuda'), hip: gpuAddonFile('hip') };

/** An addon links one major version of ROCm, so the release has a second one beside that for ROCm 6. */
function forRocm7(): string | undefined {
  return [GPU_ADDON_FILES.hip.replace(/\.node$/, '_rocm7.node')].find(existsSync);
}

const LACKS_ROCM = /^libamdhip64\.so\.(\d+): cannot open/;

function loadAddon(backend: BackendName): unknown {
  if (backend === 'cpu') return (load('node-gyp-build') as (root: string) => unknown)(ROOT);
  const file = GPU_ADDON_FILES[backend];
  if (!existsSync(file)) throw new Error(whyAbsent(backend));
  try {
    return load((backend === 'hip' && forRocm7()) || file);
  } catch (error) {
    if (forRocm7() && LACKS_ROCM.test((error as Error).message)) return load(file);
    throw error;
  }
}

const REMEDIES: Record<BackendName, string> = {
  cpu: `With a C++ compiler installed, run "npm run build" in ${ROOT}`,
  cuda: `With the CUDA toolkit and CMake installed, run "npm run build -- --cuda" in ${ROOT}`,
  hip: `With ROCm and CMake installed, run "npm run build -- --hip" in ${ROOT}`,
};

function remedyFor(backend: BackendName, reason: string): string {
  const runtime = LACKS_ROCM.exec(reason);
  if (!runtime) return REMEDIES[backend];
  return `It needs ROCm ${forRocm7() ? '6 or 7' : runtime[1]} on the loader's path. For another version, run "npm run build -- --hip" in ${ROOT}`;
}

/** `explain` gives a sentence to add to an addon's `DISTRIBUTED` error, which names the rank at fault. */
export const distributedErrors: { explain?: () => string | undefined } = {};

/** The addons throw plain errors with a `code`. */
export function translated(error: unknown): unknown {
  if (error instanceof FlashtraceError || !(error instanceof Error && 'code' in error))
    return error;
  const more = error.code === 'DISTRIBUTED' && distributedErrors.explain?.();
  return new FlashtraceError(error.code as ErrorCode, error.message + (more ? `. ${more}` : ''));
}

export function translating<T>(native: object): T {
  const entries = Object.entries(native).map(([name, member]: [string, unknown]) => {
    if (typeof member !== 'function') return [name, member];
    const method = member as (...args: unknown[]) => unknown;
    const call = (...args: unknown[]): unknown => {
      try {
        return method(...args);
      } catch (error) {
        throw translated(error);
      }
    };
    return [name, call];
  });
  return Object.fromEntries(entries) as T;
}

const loaded = new Map<BackendName, Addon>();

export function addonFor(backend: BackendName): Addon {
  let addon = loaded.get(backend);
  if (addon) return addon;
  expectCollector();
  try {
    addon = translating<Addon>(loadAddon(backend) as object);
  } catch (cause) {
    const reason = (cause as Error).message.trim().split('\n')[0];
    const message = `the ${backend} addon did not load: ${reason}. ${remedyFor(backend, reason)}`;
    throw new FlashtraceError('MISSING_ADDON', message, { cause });
  }
  addon.setCollector(collect);
  loaded.set(backend, addon);
  return addon;
}
