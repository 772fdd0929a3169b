// Runs the functions of test/distributed/jobs on real processes.
import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { hasShim } from '../../dist/backend/world/mpi.js';
import { ROOT } from './process.mjs';

const isOpenMpi = /Open MPI|OpenRTE/.test(spawnSync('mpirun', ['--version']).stdout ?? '');
const hasMpi = isOpenMpi && hasShim();

if (process.env.FLASHTRACE_REQUIRE_MPI && !hasMpi)
  throw new Error("FLASHTRACE_REQUIRE_MPI is set, and Open MPI's mpirun or the shim is missing");

/** A suite that needs Open MPI and the shim, reported as skipped without them. */
export function withMpi(title, suite) {
  (hasMpi ? describe : describe.skip)(`${title} [mpi]`, suite);
}

/** More ranks than cores, which talk through shared memory alone: `vader` in Open MPI 4 and 5. */
const FLAGS =
  '--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1';

export function mpirun(size, args, env) {
  return spawnSync('mpirun', [...FLAGS.split(' '), '-n', String(size), process.execPath, ...args], {
    cwd: ROOT,
    env: { ...process.env, FLASHTRACE_THREADS: '1', FLASHTRACE_TIMEOUT: '60', ...env },
    encoding: 'utf8',
    timeout: 110_000,
  });
}

/** Runs `job`, as 'file.function', however that ends. `results` has what each rank's call gave. */
export function attempt(size, job, args = [], env = {}) {
  const folder = mkdtempSync(join(tmpdir(), 'flashtrace-ranks-'));
  try {
    const run = mpirun(size, ['test/support/rank.mjs', folder, job, JSON.stringify(args)], env);
    const results = [];
    for (const name of readdirSync(folder))
      results[Number(name)] = JSON.parse(readFileSync(join(folder, name), 'utf8'));
    return { ...run, results };
  } finally {
    rmSync(folder, { recursive: true });
  }
}

export function onRanks(size, job, ...args) {
  const { status, stderr, results } = attempt(size, job, args);
  assert.equal(status, 0, stderr);
  assert.equal(results.length, size);
  return results;
}

export const WITHIN_1E_5 = () => 1e-5;

/** Ranks add the same float32 terms as one process does, in another order. */
export function assertClose(
  actual,
  expected,
  what = 'a value',
  toleranceAt = (value) => 2e-5 * (1 + Math.abs(value)),
) {
  assert.equal(actual.length, expected.length, what);
  expected.forEach((value, i) => {
    const isClose = actual[i] === value || Math.abs(actual[i] - value) <= toleranceAt(value);
    if (!isClose) assert.fail(`${what} at ${i} is ${actual[i]}, and not ${value}`);
  });
}
