import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { definitions } from '../../dist/core/dispatch/registry.js';
import { onEachDevice } from '../support/devices.mjs';
import { ALL_EXAMPLES, examplesOf, tensorsIn } from '../support/examples.mjs';
import { assertSame, FLOATS } from '../support/numbers.mjs';
import { LAYOUTS } from '../support/tensors.mjs';

const layoutsOf = (result) =>
  tensorsIn(result).map(({ shape, strides, dtype }) => ({ shape, strides, dtype }));

describe('the registry', () => {
  it('has an example of every built-in op', () => {
    const names = Object.keys(ft.ops).filter((name) => !definitions.get(ft.ops[name]).custom);
    assert.deepEqual(Object.keys(ALL_EXAMPLES).sort(), names.sort());
  });

  it("takes an op's arguments by name or in the schema's order", () => {
    const x = ft.arange(5);
    assert.deepEqual(Object.keys(ft.ops.narrow.schema), ['x', 'dim', 'start', 'length']);
    assertSame(ft.ops.narrow(x, 0, 1, 2), ft.ops.narrow({ length: 2, start: 1, dim: 0, x }));
  });
});

onEachDevice('every op', (device) => {
  for (const name of Object.keys(ALL_EXAMPLES)) {
    it(`${name} passes opcheck`, () => {
      for (const [dtype, layout] of [
        ['float32', 'dense'],
        ['float16', 'transposed'],
        ['bfloat16', 'expanded'],
      ])
        for (const args of examplesOf(name, device, { dtype, layout }))
          ft.opcheck(ft.ops[name], args);
    });

    // A meta tensor has nothing to transfer.
    if (name !== 'transfer')
      it(`${name} has the same shapes, strides and dtypes on the meta device`, () => {
        for (const dtype of FLOATS)
          for (const layout of LAYOUTS) {
            const [real, fake] = [device, 'meta'].map((place) =>
              examplesOf(name, place, { dtype, layout }).map((args) => ft.ops[name](args)),
            );
            assert.deepEqual(layoutsOf(fake), layoutsOf(real));
            assert.ok(tensorsIn(fake).every((tensor) => tensor.device === 'meta'));
          }
      });
  }
});

describe("an output that serves only an op's own backward pass", () => {
  it('refuses a gradient', () => {
    const x = ft.randn([2, 3], { requiresGrad: true });
    const [, rstd] = ft.ops.layerNorm({ x, eps: 1e-5 });
    const [, lse] = ft.ops.crossEntropy({ logits: x, targets: ft.arange(2), ignoreIndex: -100 });
    for (const output of [rstd, lse])
      assert.throws(() => output.sum().backward(), {
        code: 'AUTOGRAD',
        message: /only the first output/,
      });
  });
});
