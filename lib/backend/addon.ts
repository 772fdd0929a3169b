import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import type { Addon } from './addon-types';
import { collect, expectCollector } from './collector';
import { FlashtraceError, type ErrorCode } from './errors';
import { whyAbsent } from './omitted';

export type BackendName = 'cpu' | 'cuda' | 'hip';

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

export const loadedGpuAddons = (): Addon[] =>
  [...loaded].flatMap(([backend, addon]) => (backend === 'cpu' ? [] : addon));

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
