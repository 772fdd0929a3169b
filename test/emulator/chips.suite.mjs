// Attention as other NVIDIA chips would choose to run it, within their limits.
import assert from 'node:assert/strict';
import { inChild } from '../support/process.mjs';

/** Checks both passes and decoding at each padded head dim, and gives the path that the chip takes. */
async function verifyAll(ft, selftest) {
  const { verify } = await import(`${selftest}/attention.mjs`);
  const { problemOf } = await import(`${selftest}/problems.mjs`);
  const [path] = ft.attentionPaths('cuda');
  for (const [dim, dtype] of [
    [64, 'bfloat16'],
    [128, 'float32'],
    [256, 'float16'],
  ])
    for (const queries of [1, 17])
      verify(problemOf({ batch: 1, heads: 1, queries, keys: 20, dim }, dtype), 'cuda', undefined, [
        path,
      ]);
  return path;
}

const selftest = new URL('../../selftest', import.meta.url).href;
const onChip = (chip, fn, ...args) => inChild(fn, args, { env: { EMULATED_CHIP: chip } });

describe('an emulated chip', () => {
  for (const [chip, path] of Object.entries({
    75: 'portable-sm75',
    80: 'portable-sm80',
    89: 'portable-sm86',
    100: 'portable-sm80',
    120: 'portable-sm86',
  }))
    it(`of sm_${chip} runs attention on ${path}`, () => {
      assert.equal(onChip(chip, verifyAll, selftest), path);
    });

  it('refuses tiles that are for a chip with more shared memory', () => {
    const message = onChip(120, (ft) => {
      const q = ft.ones([1, 17, 1, 256], { device: 'cuda', dtype: 'float16', requiresGrad: true });
      try {
        ft.ops.attentionForward({ q, k: q, v: q, path: 'portable-sm80' })[0].sum().backward();
      } catch (error) {
        return error.message;
      }
    });
    assert.match(message, /more shared memory than the chip has/);
  });
});
