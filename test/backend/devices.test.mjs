import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { NO_GPU, onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { inChild } from '../support/process.mjs';

/** Runs in a child process: tries a matrix product on the GPU, and carries on without it. */
async function tryGpu(ft, device) {
  const warnings = [];
  process.removeAllListeners('warning').on('warning', ({ message }) => warnings.push(message));
  const errors = [0, 1].map(() => {
    try {
      const x = ft.ones([2, 2], { device });
      return x.matmul(x).toArray();
    } catch (error) {
      return {
        ours: error instanceof ft.FlashtraceError,
        code: error.code,
        message: error.message,
      };
    }
  });
  const best = [ft.bestDevice(), ft.bestDevice()];
  await new Promise(setImmediate);
  return { errors, best, warnings, total: ft.ones([3], { device: best[0] }).sum().item() };
}

describe('devices', () => {
  for (const backend of ['cuda', 'hip']) {
    it(`say what to do where no '${backend}' can be reached, and the CPU serves`, () => {
      const { errors, best, warnings, total } = inChild(tryGpu, [backend], { env: NO_GPU });
      const remedies = {
        MISSING_ADDON: new RegExp(`npm run build -- --${backend}`),
        NO_DEVICE: /Install (one|amdgpu)|Update the driver|_VISIBLE_DEVICES/,
      };
      assert.deepEqual(
        [errors[0].ours, errors[1], best, warnings, total],
        [true, errors[0], ['cpu', 'cpu'], [], 3],
      );
      assert.match(errors[0].message, remedies[errors[0].code]);
    });
  }

  it('refuse reads from meta', () => {
    const fake = ft.ones([1], { device: 'meta' });
    for (const read of [() => fake.item(), () => fake.to('cpu'), () => ft.memoryStats('meta')])
      assertFails(read, 'DEVICE_MISMATCH', /data/);
  });
});

onGpu('devices', (device) => {
  const [backend] = device.split(':');
  const blas = { cuda: 'cuBLASLt', hip: 'rocBLAS' }[backend];

  it('name a missing BLAS and how to get it, and bestDevice warns once', () => {
    const variable = `FLASHTRACE_${blas.toUpperCase()}`;
    const { errors, best, warnings, total } = inChild(tryGpu, [device], {
      env: { [variable]: '/nonexistent' },
    });
    assert.deepEqual(
      [errors[0].ours, errors[0].code, errors[1], best, total],
      [true, 'MISSING_LIBRARY', errors[0], ['cpu', 'cpu'], 3],
    );
    assert.match(errors[0].message, new RegExp(`${blas}.*install.*${variable}`));
    assert.deepEqual(
      warnings.map((warning) => warning.includes(blas)),
      [true],
    );
  });

  it(`read '${backend}' as the first GPU, and refuse one that is not there`, () => {
    assert.equal(ft.ones([1], { device: backend }).device, `${backend}:0`);
    assertFails(() => ft.ones([1], { device: `${backend}:999` }), 'NO_DEVICE', /:999/);
  });

  it('are never mixed in one op', () => {
    assertFails(
      () => ft.ones([1], { device }).add(ft.ones([1])),
      'DEVICE_MISMATCH',
      /y must be on (cuda|hip)/,
    );
  });
});
