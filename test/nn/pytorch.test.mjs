import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { fixture, unpack } from '../support/fixtures.mjs';
import { assertClose } from '../support/numbers.mjs';

const { functions, multihead } = fixture('layers');

const FUNCTIONS = {
  gelu: ({ x }) => ft.gelu(x.mul(3)),
  geluTanh: ({ x }) => ft.gelu(x.mul(3), { approximate: 'tanh' }),
  // So small an input shows the default eps.
  layerNorm: ({ x, weight, bias }) => ft.layerNorm(x.div(256), [6], { weight, bias }),
  rmsNorm: ({ x, weight }) => ft.rmsNorm(x, [6], { weight, eps: 0.1 }),
  crossEntropy: ({ logits, targets }) => ft.crossEntropy(logits, targets),
};

const mapValues = (object, map) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, map(value, name)]));

/** The result and each gradient must be within `ulps` of float32, at the size of its largest element. */
function check({ inputs, out, grad, grads }, forward, placement, ulps) {
  const compare = (tensor, { shape, values }, label) => {
    assert.deepEqual(tensor.shape, shape);
    assertClose(tensor, values, { ulps, scale: Math.max(...values.map(Math.abs)), label });
  };
  const tensors = mapValues(inputs, (input, name) =>
    unpack(input, {
      ...placement,
      ...(name in grads ? { requiresGrad: true } : { dtype: 'int32' }),
    }),
  );
  const result = forward(tensors);
  compare(result, out, 'out');
  result.backward(unpack(grad, placement));
  for (const name in grads) compare(tensors[name].grad, grads[name], name);
}

onEachDevice("PyTorch's results and gradients", (device) => {
  for (const [name, forward] of Object.entries(FUNCTIONS))
    it(name, () => check(functions[name], forward, { device }, 8));

  for (const [dtype, ulps] of [
    ['float32', 8],
    ['float16', 4 * 2 ** 13],
  ]) {
    if (dtype === 'float32' && device !== 'cpu') continue;
    const layerOf = (options) => {
      const layer = new ft.nn.MultiheadAttention(16, 2, { device, dtype, ...options });
      layer.loadStateDict(mapValues(multihead.state, (value) => unpack(value)));
      return layer;
    };

    it(`MultiheadAttention over one batch-first input, in ${dtype}`, () => {
      check(
        multihead.self,
        ({ query }) => layerOf({ batchFirst: true }).forward(query),
        { device, dtype },
        ulps,
      );
    });

    it(`causal MultiheadAttention over longer keys, in ${dtype}`, () => {
      check(
        multihead.cross,
        ({ query, key }) => layerOf().forward(query, key, key, { isCausal: true }),
        { device, dtype },
        ulps,
      );
    });
  }
});
