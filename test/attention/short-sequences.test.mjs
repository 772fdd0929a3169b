// xFormers' masks, with lengths that add up to fewer than the rows.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

const { BlockDiagonalMask, BlockDiagonalCausalWithOffsetPaddedKeysMask: PaddedKeys } = ft.attnBias;
const [LENGTHS, PADDING, ROWS, USED] = [[4, 0, 9, 2], 10, 40, 15];
const STARTS = [0, 4, 4, 13];

onEachDevice('sequences that leave rows over', (device) => {
  const draw = () => ft.randn([1, ROWS, 2, 8], { device });
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });

  function withGradients(attend, inputs, dOut) {
    const qkv = inputs.map((x) => Object.assign(x.detach(), { requiresGrad: true }));
    const out = attend(...qkv);
    return [out, ...ft.grad(out, qkv, { gradOutputs: dOut })];
  }

  /** Each sequence on its own, and zeros after them. */
  const oneByOne = (keyStarts, causal) => (q, k, v) => {
    const parts = LENGTHS.map((length, i) => {
      const [keys, values] = [k, v].map((x) => x.narrow(1, keyStarts[i], length));
      return ft.attention(q.narrow(1, STARTS[i], length), keys, values, { causal });
    });
    return ft.cat([...parts, ft.zeros([1, ROWS - USED, 2, 8], { device })], 1);
  };

  const slots = LENGTHS.map((_, i) => i * PADDING);
  const MASKS = {
    'padded keys': [
      (lengths) =>
        PaddedKeys.fromSeqlens({ qSeqlen: lengths, kvPadding: PADDING, kvSeqlen: lengths }),
      oneByOne(slots, true),
    ],
    'padded keys, by position': [
      (lengths) => PaddedKeys.fromSeqlens(lengths, PADDING, lengths),
      oneByOne(slots, true),
    ],
    blocks: [(lengths) => BlockDiagonalMask.fromSeqlens(lengths), oneByOne(STARTS, false)],
    'causal blocks': [
      (lengths) => BlockDiagonalMask.fromSeqlens(lengths).makeCausal(),
      oneByOne(STARTS, true),
    ],
  };

  for (const [name, [maskOf, reference]] of Object.entries(MASKS)) {
    const attend = (lengths) => (q, k, v) =>
      ft.memoryEfficientAttention(q, k, v, { attnBias: maskOf(lengths) });

    it(`give 0 there, with zero gradients, from an array or a tensor: ${name}`, () => {
      const [inputs, dOut] = [[draw(), draw(), draw()], draw()];
      for (const x of [inputs[0], dOut]) x.narrow(1, USED, ROWS - USED).fill_(NaN);
      const expected = withGradients(reference, inputs, dOut).map((x) => x.dataSync());
      for (const lengths of [LENGTHS, ints(LENGTHS)]) {
        const run = () => withGradients(attend(lengths), inputs, dOut);
        for (const results of [run(), ft.compile(run, { fullgraph: true })()]) {
          results.forEach((result, i) =>
            result.dataSync().forEach((value, at) => {
              const right = expected[i][at];
              assert.ok(
                Math.abs(value - right) < 1e-4,
                `result ${i} at ${at}: ${value}, not ${right}`,
              );
            }),
          );
          for (const x of results.slice(0, 2))
            assert.equal(
              x
                .narrow(1, USED, ROWS - USED)
                .abs()
                .sum()
                .item(),
              0,
            );
        }
      }
    });
  }

  it('are refused where they need more rows than there are', () => {
    const attend = (lengths) => () => {
      const attnBias = PaddedKeys.fromSeqlens(lengths, PADDING, LENGTHS);
      ft.memoryEfficientAttention(draw(), draw(), draw(), { attnBias }).dataSync();
    };
    assertFails(attend([10, 10, 10, 11]), 'SHAPE_MISMATCH', /q must be \[1, 41,.*or longer/);
    assertFails(attend(ints([10, 10, 10, 11])), 'INDEX_OUT_OF_RANGE', /cuSeqlens/);
  });
});
