import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachPath } from '../../selftest/attention.mjs';
import { FLOATS, problemOf, tensorsOf } from '../../selftest/problems.mjs';
import { runNode } from '../support/process.mjs';

describe('the emulator', () => {
  it("is what the [gpu] tests run on, as 'hip'", () => {
    assert.deepEqual([ft.bestDevice(), ft.deviceInfo('hip').architecture], ['hip:0', 'gfx942']);
  });

  it("fails the matrix where a fault is planted in float16's MFMA layout, and only there", () => {
    const { stdout } = runNode(
      [
        'node_modules/mocha/bin/_mocha',
        '--no-config',
        '--timeout',
        '0',
        '--reporter',
        'json',
      ].concat(['--grep', 'dim: 59.*causal: true }', 'test/emulator/amd.suite.mjs']),
      { env: { EMULATOR_PLANT_FAULT: '1' } },
    );
    const { passes, failures } = JSON.parse(stdout);
    const dtypes = (tests) => tests.map(({ fullTitle }) => /b?float\d+/.exec(fullTitle)[0]);
    assert.deepEqual([dtypes(passes), dtypes(failures)], [['float32', 'bfloat16'], ['float16']]);
    assert.match(failures[0].err.message, /out is off by/);
  });
});

describe("the raw attention ops on 'hip'", () => {
  function layoutsOn(device, problem) {
    const layouts = [];
    const record = () => {
      const { dOut, dLse, ...args } = tensorsOf(problem, device);
      const sizes = { returnSDmask: true, maxSeqlenQ: 5, maxSeqlenK: 7 };
      const forward = ft.ops.attentionForward({ ...args, ...sizes });
      const [out, lse, rngState] = forward;
      const backward = ft.ops.attentionBackward({ ...args, dOut, dLse, out, lse, rngState });
      for (const { shape, strides, dtype } of [...forward, ...backward])
        layouts.push({ shape, strides, dtype });
    };
    onEachPath(device, record, ft.attentionPaths(device).slice(-1));
    return layouts;
  }

  const packed = [
    [1, 5],
    [7, 2],
  ];
  for (const options of [{ dropout: 0.1 }, { layout: 'bhsd', bias: [-1, -1] }, { packed }]) {
    it(`give the shapes, strides and dtypes of 'cuda', for ${JSON.stringify(options)}`, () => {
      for (const dtype of FLOATS) {
        const sizes = { queries: 5, keys: 7, heads: 2, kvHeads: 1, dim: 20, valueDim: 3 };
        const problem = problemOf({ ...sizes, ...options }, dtype);
        const layouts = layoutsOn('hip', problem);
        assert.ok(layouts.length >= 8);
        assert.deepEqual(layouts, layoutsOn('cuda', problem));
      }
    });
  }
});
