// Finding the user's line behind a call into the library.
import { join, sep } from 'node:path';
import { fileURLToPath } from 'node:url';
import type { Fake } from '../backend/storage';
import { originalOf, type Position } from './source-map';

export type Site = NonNullable<Fake['site']>;

const OWN_FOLDERS = ['dist', 'lib'].map((folder) => join(__dirname, '..', '..', folder) + sep);

/** `at name (place)` or `at place`. The place may have parentheses of its own. */
const FRAME = /^\s*at (?:async )?(?:.*? \((.+):(\d+):(\d+)\)|(.+):(\d+):(\d+))$/;

/** It formats nothing. The site keeps its frames' functions and receivers alive. */
export function captureSite(): Site {
  const site = {};
  const limit = Error.stackTraceLimit;
  Error.stackTraceLimit = 40;
  Error.captureStackTrace(site);
  Error.stackTraceLimit = limit;
  return site;
}

let shared: { site?: Site } | undefined;

/** Runs `fn`, all of whose allocations come from one line of the user's, so that one site serves them. */
export function fromOneSite<T>(fn: () => T): T {
  const outer = shared;
  shared = {};
  try {
    return fn();
  } finally {
    shared = outer;
  }
}

/** Walking the stack costs about as much as tracing an op. */
export function allocationSite(): Site {
  return shared ? (shared.site ??= captureSite()) : captureSite();
}

/** Whether the file is one of this package's. */
export function isOwn(file: string): boolean {
  return OWN_FOLDERS.some((folder) => file.startsWith(folder));
}

/** The top folder, such as `ops`, of one of this package's files. */
export function layerOf(file: string): string | undefined {
  const root = OWN_FOLDERS.find((folder) => file.startsWith(folder));
  return root && file.slice(root.length).split(sep)[0];
}

/** A stack names a CommonJS file by its path, and an ES module by its URL. */
export function pathOf(script: string): string {
  return script.startsWith('file://') ? fileURLToPath(script) : script;
}

/**
 * @internal Its calls, innermost first, at their places in the code that runs. V8 formats a stack at its first
 * read, so there are none for a site that has been read as text.
 */
export function framesOf(site: Site): readonly NodeJS.CallSite[] {
  // eslint-disable-next-line @typescript-eslint/unbound-method
  const format = Error.prepareStackTrace;
  Error.prepareStackTrace = (_, frames) => frames;
  try {
    return Array.isArray(site.stack) ? (site.stack as NodeJS.CallSite[]) : [];
  } finally {
    Error.prepareStackTrace = format;
  }
}

const isForeign = (frame: NodeJS.CallSite): boolean => !isOwn(frame.getFileName() ?? '');

/** As an error would print it, since a loader maps its lines in `prepareStackTrace`. */
function textOf(site: Site): string {
  const frames = site instanceof Error ? [] : framesOf(site).filter(isForeign).slice(0, 8);
  if (typeof site.stack === 'string') return site.stack;
  const text: unknown = Error.prepareStackTrace?.(new Error(), frames);
  return typeof text === 'string' ? text : ['', ...(frames as unknown[])].join('\n at ');
}

/** The innermost frame outside this package, in the source that it was built from. */
export function userPosition(site: Site): Position | undefined {
  for (const frame of textOf(site).split('\n')) {
    const [place, line, column] = FRAME.exec(frame)?.slice(1).filter(Boolean) ?? [];
    if (!place || place.startsWith('node:')) continue;
    const file = pathOf(place);
    if (!isOwn(file)) return originalOf({ file, line: Number(line), column: Number(column) });
  }
  return undefined;
}

export function formatPosition(position: Position | undefined): string {
  return position ? `${position.file}:${position.line}:${position.column}` : 'an unknown line';
}

/** `userPosition` as `file:line:column`. */
export function userLine(site: Site): string {
  return formatPosition(userPosition(site));
}
