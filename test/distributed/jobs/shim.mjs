// Calls the MPI shim directly, as the only rank.
import assert from 'node:assert/strict';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { DTYPES } from '../../../dist/backend/view.js';
import { seeded } from '../../../selftest/random.mjs';
import { wrongValues } from '../../support/wrong-values.mjs';

/** For each phase of MPI's life, the exports that accepted some arguments. */
export function fuzz(folder) {
  // As lib/backend/world/mpi.ts does.
  Object.assign(process.env, { OMPI_MCA_memory: '^patcher', UCX_MEM_EVENTS: 'no' });
  const shim = createRequire(import.meta.url)(join(folder, 'flashtrace_mpi.node'));
  const random = seeded(3);
  const small = () => random.int(0, 6);
  const plausible = {
    init: () => [60],
    group: () => [Int32Array.from({ length: random.int(0, 3) }, () => random.int(-1, 2))],
    start: () => [small(), 0, 1, small(), new Uint8Array(8), new Uint8Array(8), 0, 0],
    wait: () => [small()],
  };
  const any = () => random.pick([0, 1, 2, Uint8Array.of(0), ...wrongValues()]);

  /** `ending` is the export that would end the phase, and so waits its turn. */
  function accepting(ending) {
    const accepted = new Set();
    for (const name of Object.keys(shim).filter((name) => name !== ending)) {
      for (let round = 0; round < 500; round++) {
        const args = plausible[name]?.() ?? Array.from({ length: small() }, any);
        try {
          shim[name](...args.map((value) => (random.next() < 0.2 ? any() : value)));
          accepted.add(name);
        } catch (error) {
          assert.equal(error.code, 'INVALID_ARGUMENT', error.stack);
        }
      }
    }
    return [...accepted];
  }

  const before = accepting('init');
  for (const timeout of wrongValues().filter((value) => value !== 0.5))
    assert.throws(() => shim.init(timeout), { code: 'INVALID_ARGUMENT' });
  shim.init(60);
  const during = accepting('finalize');
  const [terms, sum] = [Float32Array.of(1.5, -2), new Float32Array(2)];
  const bytes = [terms, sum].map(({ buffer }) => new Uint8Array(buffer));
  shim.wait(shim.start(0, 0, 1, DTYPES.indexOf('float32'), ...bytes, 0, 0));
  shim.finalize();
  return { before, during, sum: [...sum], after: accepting('wait') };
}
