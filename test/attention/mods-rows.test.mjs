import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertNear } from '../support/higher-order.mjs';
import { assertClose } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice('what a mod reads', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const draw = sampler(device);
  const leaves = (...shapes) => shapes.map((shape) => draw(shape, { requiresGrad: true }));
  const SHAPE = [1, 37, 2, 16];
  const [ROWS, COLUMNS] = [
    [-1, 1],
    [1, -1],
  ].map((shape) => () => ft.arange(37, { device }).view(shape));

  for (const [name, term] of Object.entries({
    'a dot product of rows': (x, y) => x.mul(y).sum(-1),
    'a weighted distance between rows': (x, y, w) => x.sub(y).square().mul(w).mean(-1).neg(),
    'a detached row': (x, y, w) => x.detach().mul(y.add(w)).tanh().sum(-1),
    'a sum of a row over all its dims': (x, y) => x.mul(y).sum(x.ndim > 1 ? -1 : undefined),
    'a count over rows': (x, y) => x.gt(y).sum(-1),
  })) {
    it(`may be ${name}`, () => {
      const all = leaves(SHAPE, SHAPE, SHAPE, [37, 3], [37, 3], [3]);
      const [q, k, v, left, right, weights] = all;
      const termAt = (i, j) => term(left.at(i), right.at(j), weights);
      const [fused, plain] = [
        { scoreMod: (score, b, h, i, j) => score.add(termAt(i, j)) },
        { bias: termAt(ROWS(), COLUMNS()).to('float32') },
      ].map((options) => {
        const out = ft.attention(q, k, v, options);
        const loss = all.reduce((sum, x) => sum.add(x.sum()), out.sin().sum());
        return [out, ...ft.grad(loss, all)];
      });
      assertNear(fused, plain, name, 2 ** -16);
    });
  }

  it('may be bits of whole numbers', () => {
    const [q, k, v] = leaves(SHAPE, SHAPE, SHAPE);
    const sees = (i, j) => i.bitwiseXor(j).bitwiseRightShift(2).bitwiseAnd(j.bitwiseOr(1)).eq(0);
    const [fused, plain] = [
      { maskMod: (b, h, i, j) => sees(i, j) },
      { bias: sees(ROWS(), COLUMNS()) },
    ].map((options) => [ft.attention(q, k, v, options)]);
    assertNear(fused, plain, 'bits', 2 ** -18);
  });

  it('may be a table that ends where the keys that count do', () => {
    const [q, k] = [1, 300].map((length) => ft.zeros([2, length, 1, 1], { device }));
    const v = ft.arange(300, { dtype: 'float32', device }).view([1, 300, 1, 1]).expand(k.shape);
    const keeps = ft.tensor([true, false, true, true], { device });
    const attend = (lengths) =>
      ft.attention(q, k, v, { kvLengths: ints(lengths), maskMod: (b, h, i, j) => keeps.at(j) });
    assertClose(attend([4, 3]), [5 / 3, 1]);
    assertClose(attend([1, 4]), [0, 5 / 3]);
    assertFails(() => attend([5, 3]).toArray(), 'INDEX_OUT_OF_RANGE');
  });

  it('is refused where a row is too long, or is more than summed', () => {
    const [q, short, long] = leaves(SHAPE, [37, 3], [37, 129]);
    const attend = (term) => () =>
      ft.attention(q, q, q, { scoreMod: (s, b, h, i) => s.add(term(i)) });
    assertFails(
      attend((i) => long.at(i).sum()),
      'SHAPE_MISMATCH',
      /at most 128/,
    );
    for (const change of [(x) => x.cumsum(0), (x) => x.flip(0), (x) => x.narrow(0, 1, 2)])
      assertFails(
        attend((i) => change(short.at(i)).sum()),
        'TRACING',
        /no scalar form/,
      );
    assertFails(
      attend((i) => short.at(i)),
      'INVALID_ARGUMENT',
      /the result must be a scalar/,
    );
  });
});
