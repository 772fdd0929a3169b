import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** Gives each test of a suite an empty folder. Returns a function from a name to its path there. */
export function scratchFolder() {
  let folder;
  beforeEach(() => (folder = mkdtempSync(join(tmpdir(), 'flashtrace-'))));
  afterEach(() => rmSync(folder, { recursive: true }));
  return (...names) => join(folder, ...names);
}
