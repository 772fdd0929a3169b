// Fused kernels work on 16-bit values two at a time, and must still give eager mode's bits.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';

const EDGES = [0, -0, 1, -1, NaN, Infinity, -Infinity, 6e-8, -1e-40, 65504, 3e38, 1 + 2 ** -7];

const chain = (x, y, byRow) => [
  x.add(y).neg(),
  x.sub(y).mul(byRow),
  x.mul(y).sub(x.mul(y)),
  x.minimum(y).add(byRow).abs().maximum(x),
  x.mul(0.3).add(y),
];

export function assertPairsAgree(rows, dtype, device) {
  ft.manualSeed(1);
  const most = dtype === 'float16' ? 11 : 90;
  const scale = ft.randint(-most, most, [rows, 1]).to('float32').exp();
  const [x, y] = [0, 1].map(() => ft.randn([rows, EDGES.length ** 2]).mul(scale));
  x.select(0, 0).copy_(ft.tensor(EDGES.flatMap(() => EDGES)));
  y.select(0, 0).copy_(ft.tensor(EDGES.flatMap((edge) => EDGES.map(() => edge))));
  const inputs = [x, y, ft.randn([rows, 1])].map((tensor) => tensor.to(dtype).to(device));
  const expected = chain(...inputs);
  ft.compile(chain)(...inputs).forEach((actual, i) =>
    assert.deepEqual([...actual.dataSync()], [...expected[i].dataSync()], `${dtype}, result ${i}`),
  );
}
