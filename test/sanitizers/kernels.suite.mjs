import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import * as ft from 'flashtrace';
import { describeSmallMatrix } from '../emulator/matrix.mjs';

describe('the addon under test', () => {
  it('is built with both sanitizers, and uses the instruction set that was asked for', () => {
    const { architecture } = ft.deviceInfo('cpu');
    assert.equal(architecture, process.env.FLASHTRACE_SIMD ?? architecture);
    const loaded = Object.keys(createRequire(import.meta.url).cache);
    const addon = readFileSync(loaded.find((file) => file.endsWith('flashtrace.node')));
    for (const symbol of ['__asan_report_store', '__ubsan_handle_'])
      assert.ok(addon.includes(symbol), `it never calls ${symbol}`);
  });
});

describeSmallMatrix('cpu');
