import * as gallery from '../../examples/gallery.mjs';
import { FLOATS } from '../../selftest/problems.mjs';
import { verifyMods } from '../support/attention-mods.mjs';
import { onEachDevice } from '../support/devices.mjs';

const [LENGTH, HEADS] = [290, 2];
const ids = Array.from({ length: LENGTH }, (_, i) => (i > 20) + (i > 270));

const CASES = {
  document: [(t) => gallery.document(t.ids), { ids: { values: ids } }],
  prefixLm: [() => gallery.prefixLm(140)],
  slidingWindow: [() => gallery.slidingWindow(25)],
  dilatedWindow: [() => gallery.dilatedWindow(100, 2)],
  neighbourhood: [() => gallery.neighbourhood(17, 3)],
  relativePosition: [
    (t) => gallery.relativePosition(t.table),
    { table: { shape: [HEADS, LENGTH], learned: true } },
  ],
  alibi: [
    (t) => gallery.alibi(t.slopes),
    { slopes: { shape: [HEADS], gain: 0.02, learned: true } },
  ],
  softcap: [() => gallery.softcap(2)],
};

onEachDevice('the gallery of mods', (device) => {
  Object.entries(CASES).forEach(([name, [mods, tables]], seed) => {
    const dtype = FLOATS[seed % FLOATS.length];
    const sizes = { batch: 1, queries: LENGTH, heads: HEADS, kvHeads: 1, dim: seed % 2 ? 16 : 72 };
    it(`${name} agrees with float64 in ${dtype}`, () =>
      verifyMods({ ...sizes, seed, mods, tables }, dtype, device));
  });
});
