import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { inChild } from '../support/process.mjs';

/** Runs in a child process: tries a matrix product on the GPU, and carries on without it. */
async function tryGpu(ft) {
  const warnings = [];
  process.removeAllListeners('warning').on('warning', ({ message }) => warnings.push(message));
  const errors = [0, 1].map(() => {
    try {
      const x = ft.ones([2, 2], { device: 'cuda' });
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
  it('say what to do where no GPU can be reached, and the CPU serves', () => {
    const { errors, best, warnings, total } = inChild(tryGpu, [], {
      env: { CUDA_VISIBLE_DEVICES: '' },
    });
    const remedies = {
      MISSING_ADDON: /npm run build -- --cuda/,
      NO_DEVICE: /Install one|Update the driver|CUDA_VISIBLE_DEVICES/,
    };
    assert.deepEqual(
      [errors[0].ours, errors[1], best, warnings, total],
      [true, errors[0], ['cpu', 'cpu'], [], 3],
    );
    assert.match(errors[0].message, remedies[errors[0].code]);
  });

  it('refuse hip by name, and reads from meta', () => {
    assertFails(() => ft.ones([1], { device: 'hip' }), 'NOT_SUPPORTED', /'hip'/);
    const fake = ft.ones([1], { device: 'meta' });
    for (const read of [() => fake.item(), () => fake.to('cpu'), () => ft.memoryStats('meta')])
      assertFails(read, 'DEVICE_MISMATCH', /data/);
  });
});

onGpu('devices', (device) => {
  it('name a missing cuBLASLt and how to get it, and bestDevice warns once', () => {
    const { errors, best, warnings, total } = inChild(tryGpu, [], {
      env: { FLASHTRACE_CUBLASLT: '/nonexistent' },
    });
    assert.deepEqual(
      [errors[0].ours, errors[0].code, errors[1], best, total],
      [true, 'MISSING_LIBRARY', errors[0], ['cpu', 'cpu'], 3],
    );
    assert.match(errors[0].message, /cuBLASLt.*install.*FLASHTRACE_CUBLASLT/);
    assert.deepEqual(
      warnings.map((warning) => warning.includes('cuBLASLt')),
      [true],
    );
  });

  it("read 'cuda' as the first GPU, and refuse one that is not there", () => {
    assert.equal(ft.ones([1], { device: 'cuda' }).device, 'cuda:0');
    assertFails(() => ft.ones([1], { device: 'cuda:999' }), 'NO_DEVICE', /cuda:999/);
  });

  it('are never mixed in one op', () => {
    assertFails(
      () => ft.ones([1], { device }).add(ft.ones([1])),
      'DEVICE_MISMATCH',
      /y must be on cuda/,
    );
  });
});
