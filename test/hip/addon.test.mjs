// The linked HIP addon, on a machine that needs no AMD GPU.
import assert from 'node:assert/strict';
import { existsSync, readFileSync } from 'node:fs';
import * as ft from 'flashtrace';
import { addonFor, GPU_ADDON_FILES } from '../../dist/backend/addon.js';
import { FLOATS } from '../../selftest/problems.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSoundAttention, CHIPS, codeObjectsIn, kernelsIn, withHip } from '../support/hip.mjs';

withHip('the HIP addon', () => {
  it("has the CPU addon's functions, and all its kernels", () => {
    const [cpu, hip] = ['cpu', 'hip'].map(addonFor);
    assert.deepEqual(Object.keys(hip), Object.keys(cpu));
    assert.deepEqual([hip.kernels, hip.scalarFunctions], [cpu.kernels, cpu.scalarFunctions]);
  });

  it('says why it has no GPU', function () {
    if (existsSync('/dev/kfd')) this.skip();
    assertFails(() => ft.ones([1], { device: 'hip' }), 'NO_DEVICE', /no AMD GPU driver.*Install/);
  });

  for (const chip of CHIPS) {
    describe(`for ${chip}`, () => {
      let kernels;
      before(() => {
        kernels = codeObjectsIn(readFileSync(GPU_ADDON_FILES.hip), chip).flatMap(kernelsIn);
      });

      const dtypeOf = ({ name }) =>
        name.includes('BFloat16') ? 'bfloat16' : name.includes('Float16') ? 'float16' : 'float32';

      for (const dtype of FLOATS) {
        it(`has ${dtype} attention that uses MFMA, spills nothing and fits its LDS`, () => {
          const [dims, variants] = [3, dtype === 'float32' ? 1 : 2];
          for (const [pattern, count] of [
            [/run_pass.*7Forward/, dims * variants],
            [/run_pass.*8Backward/, dims * variants],
            [/attend_split/, dims * 2],
          ]) {
            const found = kernels.filter((it) => pattern.test(it.name) && dtypeOf(it) === dtype);
            assert.equal(found.length, count, `${pattern}`);
            for (const kernel of found) {
              assertSoundAttention(kernel, chip, dtype);
              assert.equal(kernel.scratchBytes, 0, kernel.name);
            }
          }
        });
      }

      it('has no kernel that spills, takes another wavefront or outgrows LDS', () => {
        assert.ok(kernels.length > 100);
        const isSound = (it) => it.spills === 0 && it.lanes === 64 && it.staticLdsBytes <= 65536;
        assert.deepEqual(
          kernels.filter((kernel) => !isSound(kernel)),
          [],
        );
      });
    });
  }
});
