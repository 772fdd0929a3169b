// What the last build left out, and why, as scripts/build.mjs recorded it.
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

type Part = 'cuda' | 'hip' | 'mpi';

const RECORD = join(__dirname, '..', '..', 'build', 'omitted.json');

/** Why the file of an addon does not exist. */
export function whyAbsent(part: Part): string {
  const record = existsSync(RECORD) ? readFileSync(RECORD, 'utf8') : '{}';
  const reason = (JSON.parse(record) as Partial<Record<Part, string>>)[part];
  return reason === undefined ? 'it has not been built' : `the build left it out: ${reason}`;
}
