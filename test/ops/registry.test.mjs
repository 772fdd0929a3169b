import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { EXAMPLES, examplesOf, tensorsIn } from '../support/examples.mjs';
import { assertSame, FLOATS } from '../support/numbers.mjs';
import { LAYOUTS } from '../support/tensors.mjs';

const layoutsOf = (result) =>
  tensorsIn(result).map(({ shape, strides, dtype }) => ({ shape, strides, dtype }));

describe('the registry', () => {
  it('has an example of every op', () => {
    const names = Object.keys(ft.ops).filter((name) => !name.startsWith('attention'));
    assert.deepEqual(Object.keys(EXAMPLES).sort(), names.sort());
  });

  it("takes an op's arguments by name or in the schema's order", () => {
    const x = ft.arange(5);
    assert.deepEqual(Object.keys(ft.ops.narrow.schema), ['x', 'dim', 'start', 'length']);
    assertSame(ft.ops.narrow(x, 0, 1, 2), ft.ops.narrow({ length: 2, start: 1, dim: 0, x }));
  });
});

onEachDevice('every op', (device) => {
  afterEach(() => ft.setDeterministic(false));

  for (const name of Object.keys(EXAMPLES)) {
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

    it(`${name} gives the same results and changes to its arguments when compiled`, () => {
      ft.setDeterministic(true);
      for (const layout of ['dense', 'transposed']) {
        const [eager, compiled] = [(fn) => fn, ft.compile].map((wrap) => {
          const all = examplesOf(name, device, { layout });
          return tensorsIn([wrap((list) => list.map((args) => ft.ops[name](args)))(all), all]);
        });
        assert.deepEqual(layoutsOf(compiled), layoutsOf(eager));
        compiled.forEach((tensor, i) => assertSame(tensor, eager[i]));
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
