import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onGpu } from '../support/devices.mjs';
import { modulesOf, planOf, withCompiler } from '../support/fusion.mjs';
import {
  assertLossAgrees,
  assertNormAgrees,
  assertRoundingAgrees,
  lossStep,
  normStep,
  ROUNDINGS,
  roundingStep,
  roundsNorm,
} from '../support/roundings.mjs';

const planFor = (name, sizes = [256, 256]) => planOf(ft.compile(roundingStep(name, sizes, 'cpu')));

describe('a rounding to float8', () => {
  for (const [name, [, kernels]] of Object.entries(ROUNDINGS))
    it(`is part of the kernel before it, for ${name}`, () => {
      const { names } = planFor(name);
      for (const kernel of kernels) assert.ok(names.includes(kernel), `${names}`);
    });

  it('takes on a norm but for its statistics, unless that would move as many bytes', () => {
    for (const norm of ['rmsNorm', 'layerNorm']) {
      const namesIn = (dtype) => planOf(ft.compile(normStep(norm, [256, 256], dtype, 'cpu'))).names;
      assert.deepEqual(['bfloat16', 'float32'].map(namesIn).map(roundsNorm), [true, false]);
    }
  });

  it('stays a kernel of its own where the rows are not multiples of 8', () => {
    assert.ok(
      !planFor('a SwiGLU', [256, 260]).names.some((name) => name.includes('+float8Blocks')),
    );
  });
});

withCompiler('the kernels that round to float8', () => {
  it("compile for Turing, and for Hopper's own conversion", () => {
    const plans = [planFor('a SwiGLU'), planOf(ft.compile(lossStep([256, 256], 'cpu')))];
    const sources = plans
      .flatMap((plan) => plan.sources)
      .filter(({ name }) => name === 'blocks.cu');
    for (const architecture of ['sm_75', 'sm_90'])
      assert.ok(modulesOf(sources, { backend: 'cuda', architecture }).length >= 3);
  });
});

onGpu('a fused rounding to float8', (device) => {
  it("takes on cross-entropy's gradient", () => {
    for (const sizes of [
      [259, 264],
      [600, 5000],
    ])
      assertLossAgrees(sizes, device);
  });

  it('takes on a norm', () => {
    assertNormAgrees('rmsNorm', [259, 264], device);
    assertNormAgrees('layerNorm', [1030, 648], device);
  });

  for (const name of Object.keys(ROUNDINGS))
    it(`has eager mode's bits for ${name}`, () => {
      for (const sizes of [
        [256, 256],
        [259, 264],
        [1030, 648],
      ])
        assertRoundingAgrees(name, sizes, device);
    });
});
