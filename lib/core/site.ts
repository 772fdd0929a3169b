// Finding the user's line behind a call into the library.
import { join, sep } from 'node:path';
import { fileURLToPath } from 'node:url';
import type { Fake } from '../backend/storage';
import { originalOf, type Position } from './source-map';

export type Site = Fake['site'];

const OWN_FOLDERS = ['dist', 'lib'].map((folder) => join(__dirname, '..', '..', folder) + sep);

/** `at name (place)` or `at place`. The place may have parentheses of its own. */
const FRAME = /^\s*at (?:async )?(?:.*? \((.+):(\d+):(\d+)\)|(.+):(\d+):(\d+))$/;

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

/** The innermost frame outside this package, in the source that it was built from. */
export function userPosition(site: Site): Position | undefined {
  for (const frame of String(site.stack).split('\n')) {
    const [place, line, column] = FRAME.exec(frame)?.slice(1).filter(Boolean) ?? [];
    if (!place || place.startsWith('node:')) continue;
    const file = place.startsWith('file://') ? fileURLToPath(place) : place;
    if (!OWN_FOLDERS.some((folder) => file.startsWith(folder)))
      return originalOf({ file, line: Number(line), column: Number(column) });
  }
  return undefined;
}

/** `userPosition` as `file:line:column`. */
export function userLine(site: Site): string {
  const position = userPosition(site);
  return position ? `${position.file}:${position.line}:${position.column}` : 'an unknown line';
}
