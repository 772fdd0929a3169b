// GPU code that is compiled at run time: from source to an image, and from that to kernels.
import { createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { addonFor, ROOT, type BackendName } from './addon';
import type { LoadedKernel, SourceFile } from './addon-types';
import { readImage, writeImage } from './code-cache';
import { backendOf, runtimeOf, type Device } from './device';

/** What code is compiled for. Compiling needs no such device. */
export interface Target {
  readonly backend: BackendName;
  readonly architecture: string;
}

export function targetOf(device: Device): Target {
  const { architecture } = runtimeOf(device).info;
  return { backend: backendOf(device) as BackendName, architecture };
}

/** The only headers that a source can include are the package's own, by their path under native/. */
const INCLUDE = /^#include "((?:common|gpu|cuda|hip)(?:\/\w+)+\.(?:h|cuh))"/gm;
const headers = new Map<string, SourceFile>();

function withHeaders(source: SourceFile): SourceFile[] {
  const files = new Set([source]);
  for (const { text } of files) {
    for (const [, name] of text.matchAll(INCLUDE)) {
      const header = headers.get(name) ?? {
        name,
        text: readFileSync(join(ROOT, 'native', name), 'utf8'),
      };
      headers.set(name, header);
      files.add(header);
    }
  }
  return [...files];
}

export class Module {
  private readonly loaded = new Map<string, LoadedKernel[]>();

  constructor(readonly image: Uint8Array) {}

  /** `entries` are the names of `extern "C"` kernels. */
  kernels(device: Device, entries: readonly string[]): LoadedKernel[] {
    const key = `${device} ${entries.join()}`;
    const { addon, ordinal } = runtimeOf(device);
    const kernels = this.loaded.get(key) ?? addon.loadKernels(ordinal, this.image, entries);
    this.loaded.set(key, kernels);
    return kernels;
  }
}

const compilerSources = new Map<BackendName, Buffer>();

/** The file that sets the compiler's options, so that a release with other ones finds no stale image. */
function compilerSourceOf(backend: BackendName): Buffer {
  const source =
    compilerSources.get(backend) ?? readFileSync(join(ROOT, 'native', backend, 'compiler.cc'));
  compilerSources.set(backend, source);
  return source;
}

const modules = new Map<string, Module>();

/** How many sources this thread has compiled, how many it has found on disk, and the time for both. */
export const codeCounts = { compiled: 0, cached: 0, milliseconds: 0 };

/**
 * A module for each source: from this process, from the disk cache, or compiled, all at once. It
 * throws MISSING_LIBRARY without the compiler, and BAD_SOURCE with the compiler's log.
 */
export function modulesOf(
  sources: readonly SourceFile[],
  { backend, architecture }: Target,
): Module[] {
  const start = performance.now();
  const addon = addonFor(backend);
  const nameOf = ({ text }: SourceFile): string => `${architecture} ${text}`;
  const missing = new Map<string, SourceFile[]>();
  for (const source of sources) {
    if (modules.has(nameOf(source))) continue;
    const files = withHeaders(source);
    const key = createHash('sha256')
      .update(compilerSourceOf(backend))
      .update(
        JSON.stringify([addon.compilerVersion(), architecture, files.map(({ text }) => text)]),
      )
      .digest('hex');
    const image = readImage(key);
    if (image) modules.set(nameOf(source), new Module(image));
    else missing.set(key, files);
    codeCounts.cached += image ? 1 : 0;
  }
  if (missing.size > 0) {
    const images = addon.compile([...missing.values()], architecture);
    [...missing].forEach(([key, [source]], i) => {
      writeImage(key, images[i]);
      modules.set(nameOf(source), new Module(images[i]));
    });
    codeCounts.compiled += images.length;
  }
  codeCounts.milliseconds += performance.now() - start;
  return sources.map((source) => modules.get(nameOf(source)) as Module);
}
