import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const { nn } = ft;

function assertSpread(tensor, { mean = 0, std, bound = Infinity }) {
  const error = (4 * std) / Math.sqrt(tensor.numel());
  assert.ok(Math.abs(tensor.mean().item() - mean) < error, 'the mean');
  assert.ok(Math.abs(tensor.sub(mean).pow(2).mean().sqrt().item() - std) < error, 'the deviation');
  assert.ok(tensor.sub(mean).abs().max().item() <= bound, 'the bound');
}

const within = (bound) => ({ std: bound / Math.sqrt(3), bound });

onEachDevice('layers', (device) => {
  it("start from PyTorch's distributions", () => {
    ft.manualSeed(1);
    const linear = new nn.Linear(64, 200, { device });
    assert.deepEqual([linear.weight.shape, linear.bias.shape], [[200, 64], [200]]);
    for (const parameter of linear.parameters()) assertSpread(parameter, within(1 / 8));
    assertSpread(new nn.Embedding(100, 100, { device }).weight, { std: 1 });
    assert.deepEqual(new nn.LayerNorm(2, { device }).parameters().map(valuesOf), [
      [1, 1],
      [0, 0],
    ]);
    assert.deepEqual(new nn.RMSNorm(2, { elementwiseAffine: false }).parameters(), []);
  });

  it('are refilled by the initialisers', () => {
    ft.manualSeed(2);
    const { weight } = new nn.Linear(96, 288, { device });
    assertSpread(nn.init.xavierUniform_(weight, { gain: 2 }), within(1 / 4));
    assertSpread(nn.init.kaimingUniform_(weight), within(1 / 4));
    assertSpread(nn.init.uniform_(weight, { a: 1, b: 5 }), { mean: 3, ...within(2) });
    assertSpread(nn.init.normal_(weight, { mean: -1, std: 3 }), { mean: -1, std: 3 });
    assertSame(nn.init.constant_(weight, 7), ft.full(weight.shape, 7));
  });

  it('apply their functions in a Sequential', () => {
    const model = new nn.Sequential(
      new nn.Linear(8, 8),
      new nn.GELU({ approximate: 'tanh' }),
      [new nn.LayerNorm(8, { eps: 0.5 }), new nn.SiLU()],
      new nn.RMSNorm(8, { eps: 0.25 }),
      new nn.ReLU(),
      new nn.Dropout(0.25),
    ).to(device);
    for (const parameter of model.parameters()) nn.init.normal_(parameter);
    const x = sampler(device)([4, 8]);
    const hidden = ft.gelu(ft.linear(x, model[0].weight, model[0].bias), { approximate: 'tanh' });
    const normed = ft.layerNorm(hidden, 8, {
      weight: model[2].weight,
      bias: model[2].bias,
      eps: 0.5,
    });
    const expected = ft.relu(
      ft.rmsNorm(ft.silu(normed), 8, { weight: model[4].weight, eps: 0.25 }),
    );
    assertSame(model.eval().forward(x), expected);
    assertSame(
      (ft.manualSeed(3), model.train().forward(x)),
      (ft.manualSeed(3), ft.dropout(expected, { p: 0.25 })),
    );
  });

  it('refuse a dtype that cannot be learned', () => {
    for (const Layer of [nn.Linear, nn.Embedding, nn.MultiheadAttention])
      assertFails(
        () => new Layer(2, 2, { device, dtype: 'int32' }),
        'DTYPE_MISMATCH',
        /dtype must be floating/,
      );
    for (const Layer of [nn.LayerNorm, nn.RMSNorm])
      assertFails(
        () => new Layer(2, { device, dtype: 'bool' }),
        'DTYPE_MISMATCH',
        /dtype must be floating/,
      );
  });
});
