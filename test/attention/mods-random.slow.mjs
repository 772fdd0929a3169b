import { FLOATS } from '../../selftest/problems.mjs';
import { randomModded, verifyMods } from '../support/attention-mods.mjs';
import { onEachDevice } from '../support/devices.mjs';

onEachDevice('random mods', (device) => {
  // A GPU compiles several kernels for each.
  const runs = Number(process.env.FLASHTRACE_MOD_RUNS ?? (device === 'cpu' ? 36 : 8));
  for (let seed = 0; seed < runs; seed++) {
    const dtype = FLOATS[Math.floor(seed / 2) % FLOATS.length];
    it(`agree with float64 for seed ${seed}, in ${dtype}`, () =>
      verifyMods(randomModded(seed), dtype, device));
  }
});
