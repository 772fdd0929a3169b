// Finding the user's line behind a call into the library.
import { join, sep } from 'node:path';
import type { Fake } from '../backend/storage';

const OWN_FOLDERS = ['dist', 'lib'].map((folder) => join(__dirname, '..', '..', folder) + sep);

/** Cheap: V8 formats the stack only when it is read. */
export function captureSite(): Fake['site'] {
  const site = {};
  const limit = Error.stackTraceLimit;
  Error.stackTraceLimit = 40;
  Error.captureStackTrace(site);
  Error.stackTraceLimit = limit;
  return site;
}

/** `file:line:column` of the innermost frame outside this package. */
export function userLine(site: Fake['site']): string {
  for (const frame of (site.stack ?? '').split('\n').slice(1)) {
    const place = /(?:\(|at )([^(]+:\d+:\d+)\)?$/.exec(frame)?.[1];
    if (
      place &&
      !place.startsWith('node:') &&
      !OWN_FOLDERS.some((folder) => place.includes(folder))
    )
      return place;
  }
  return 'an unknown line';
}
