// What the attention ops promise of their outputs, and what they refuse.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachPath } from '../../selftest/attention.mjs';
import { problemOf, tensorsOf } from '../../selftest/problems.mjs';
import { onEachDevice, onGpu } from '../support/devices.mjs';

const layoutOf = ({ shape, strides, dtype }) => ({ shape, strides, dtype });

function rawResults(description, device) {
  const { dOut, dLse, ...args } = tensorsOf(
    problemOf(
      { queries: 5, keys: 7, heads: 4, kvHeads: 2, dim: 20, valueDim: 3, ...description },
      'float16',
    ),
    device,
  );
  const [out, lse, rngState] = ft.ops.attentionForward(args);
  const results = [
    out,
    lse,
    rngState,
    ...ft.ops.attentionBackward({ ...args, dOut, dLse, out, lse, rngState }),
  ];
  return { inputs: [args.q, args.k, args.v, dOut], results };
}

onEachDevice('the raw attention ops', (device) => {
  const EXPECTED = [
    [
      { dropout: 0.1 },
      [[2, 5, 4, 3], [2, 4, 5], [4], [2, 5, 4, 20], [2, 7, 2, 20], [2, 7, 2, 3], [2, 4, 5]],
    ],
    [
      { layout: 'bhsd', arrangement: 'transposed' },
      [[2, 4, 5, 3], [2, 4, 5], [0], [2, 4, 5, 20], [2, 2, 7, 20], [2, 2, 7, 3], [2, 4, 5]],
    ],
    [
      {
        packed: [
          [1, 3],
          [2, 2],
        ],
      },
      [[9, 4, 3], [4, 9], [0], [9, 4, 20], [10, 2, 20], [10, 2, 3], [4, 9]],
    ],
  ];
  for (const [description, shapes] of EXPECTED) {
    it(`give unpadded outputs of their own, as on 'meta', for ${JSON.stringify(description)}`, () => {
      onEachPath(device, () => {
        const { inputs, results } = rawResults(description, device);
        assert.deepEqual(
          results.map(({ shape }) => shape),
          shapes,
        );
        assert.deepEqual(
          results.map(layoutOf),
          rawResults(description, 'meta').results.map(layoutOf),
        );
        const before = inputs.map((input) => input.dataSync());
        for (const result of results) result.fill_(77);
        assert.deepEqual(
          inputs.map((input) => input.dataSync()),
          before,
        );
      });
    });
  }

  it('lay the result out as q is, so that transposing it back needs no copy', () => {
    const q = ft.randn([2, 5, 3, 8], { device }).transpose(1, 2);
    assert.ok(ft.attention(q, q, q, { layout: 'bhsd' }).transpose(1, 2).isContiguous());
  });

  it('follow autocast', () => {
    const q = ft.randn([1, 5, 3, 8], { device, requiresGrad: true });
    const { out, lse } = ft.autocast('bfloat16', () => ft.attentionWithLse(q, q, q));
    out.sum().backward();
    assert.deepEqual([out.dtype, lse.dtype, q.grad.dtype], ['bfloat16', 'float32', 'float32']);
  });
});

describe("attention's refusals", () => {
  const x = (...shape) => ft.zeros(shape);
  const ints = (...shape) => ft.zeros(shape, { dtype: 'int32' });
  const q = x(2, 5, 4, 8);
  const attend = (options) => () => ft.attention(q, q, q, options);
  const gone = x(2, 5, 4, 8);
  gone.dispose();

  const REFUSALS = [
    [() => ft.attention(q, q), 'INVALID_ARGUMENT', /v must be a tensor, but got undefined/],
    [() => ft.attention(q, gone, q), 'DISPOSED', /k \(a float32 tensor/],
    [
      () => ft.attention(x(5, 8), q, q),
      'SHAPE_MISMATCH',
      /q must be \[batch, length, heads, headDim\], but got a float32 tensor \[5, 8\]/,
    ],
    [
      () => ft.attention(q, x(2, 5, 3, 8), x(2, 5, 3, 8)),
      'SHAPE_MISMATCH',
      /k must .* heads that divides q's 4/,
    ],
    [() => ft.attention(q, x(2, 5, 4, 9), q), 'SHAPE_MISMATCH', /k must .* head dim of 8/],
    [() => ft.attention(q, q, x(2, 6, 4, 8)), 'SHAPE_MISMATCH', /v must .* k's shape/],
    [
      () => ft.attention(...Array(3).fill(x(1, 1, 1, 577))),
      'SHAPE_MISMATCH',
      /head dim from 1 to 576/,
    ],
    [() => ft.attention(q, q.to('float16'), q), 'DTYPE_MISMATCH', /k must be float32, like q/],
    [
      () => ft.attention(...Array(3).fill(ints(1, 1, 1, 8))),
      'DTYPE_MISMATCH',
      /q must be floating/,
    ],
    [() => ft.attention(q, q.to('meta'), q), 'DEVICE_MISMATCH', /k must be on cpu/],
    [attend({ layout: 'sbhd' }), 'INVALID_ARGUMENT', /layout must be 'bshd', 'bhsd' or 'thd'/],
    [attend({ causal: 1 }), 'INVALID_ARGUMENT', /causal must be/],
    [attend({ scale: NaN }), 'INVALID_ARGUMENT', /scale must be a finite number/],
    [attend({ window: [-2, 0] }), 'INVALID_ARGUMENT', /window must be/],
    [attend({ softcap: -1 }), 'INVALID_ARGUMENT', /softcap must be/],
    [attend({ dropout: 1.5 }), 'INVALID_ARGUMENT', /dropout must be/],
    [
      attend({ isCausal: true }),
      'INVALID_ARGUMENT',
      /one of layout, scale, causal.* got 'isCausal'/,
    ],
    [attend({ bias: x(3, 5) }), 'SHAPE_MISMATCH', /bias must .* \[2, 4, 5, 5\]/],
    [attend({ bias: ints(5) }), 'DTYPE_MISMATCH', /bias must be floating or bool/],
    [attend({ sinks: x(5) }), 'SHAPE_MISMATCH', /sinks must be of shape \[4\]/],
    [attend({ alibiSlopes: x(3, 4) }), 'SHAPE_MISMATCH', /alibiSlopes must be of shape \[2, 4\]/],
    [attend({ kvLengths: x(2) }), 'DTYPE_MISMATCH', /kvLengths must be int32/],
    [attend({ segmentIds: ints(2, 5) }), 'INVALID_ARGUMENT', /segmentIds must be \{ q, kv \}/],
    [
      attend({ segmentIds: { q: ints(2, 5), kv: ints(5) } }),
      'SHAPE_MISMATCH',
      /segmentIds.kv must be of shape \[2, 5\]/,
    ],
    [
      attend({ cuSeqlens: { q: ints(3), kv: ints(3) } }),
      'INVALID_ARGUMENT',
      /cuSeqlens must be given with layout 'thd'/,
    ],
    [attend({ descale: {} }), 'NOT_SUPPORTED', /descale is only for float8_e4m3 inputs/],
    [
      () => ft.flashAttnFunc(x(2, 4, 5, 8), x(2, 4, 7, 8), x(2, 4, 7, 8)),
      'SHAPE_MISMATCH',
      /flashAttnFunc: .* would fit the layout \[batch, heads, length, headDim\]/,
    ],
    [
      () => ft.memoryEfficientAttention(x(2, 4, 5, 8), x(2, 4, 7, 8), x(2, 4, 7, 8)),
      'SHAPE_MISMATCH',
      /transpose\(1, 2\)/,
    ],
    [
      () => ft.scaledDotProductAttention(q, x(2, 7, 4, 8), x(2, 7, 4, 8)),
      'SHAPE_MISMATCH',
      /would fit the layout \[batch, length, heads, headDim\]/,
    ],
    [
      () => ft.splashAttention(q, x(2, 7, 4, 8), x(2, 7, 4, 8), new ft.SplashAttentionConfig()),
      'SHAPE_MISMATCH',
      /transpose\(1, 2\)/,
    ],
    [
      () => ft.scaledDotProductAttention(x(1, 4, 5, 8), x(1, 2, 5, 8), x(1, 2, 5, 8)),
      'SHAPE_MISMATCH',
      /enableGqa/,
    ],
    [
      () => ft.flashAttnQkvpackedFunc(q),
      'SHAPE_MISMATCH',
      /qkv must be \[batch, length, 3, heads, headDim\]/,
    ],
    [
      () => ft.flashAttnWithKvcache(q, q, q, { k: q }),
      'INVALID_ARGUMENT',
      /v must be given with k/,
    ],
    [
      () =>
        ft.memoryEfficientAttention(q, q, q, {
          attnBias: ft.attnBias.BlockDiagonalMask.fromSeqlens([2, 3]),
        }),
      'SHAPE_MISMATCH',
      /q must be \[1, 5, heads, headDim\]/,
    ],
    [() => new ft.SplashAttentionConfig({ mesh: {} }), 'INVALID_ARGUMENT', /mesh must be a mesh/],
    [() => ft.setAttentionPath('cudnn'), 'INVALID_ARGUMENT', /path must be 'auto'/],
    [
      () =>
        ft
          .attention(q, q, q, { alibiSlopes: ft.ones([4], { requiresGrad: true }) })
          .sum()
          .backward(),
      'AUTOGRAD',
      /no gradient for alibiSlopes/,
    ],
  ];
  for (const [attempt, code, message] of REFUSALS) {
    it(`${code}: ${message.source}`, () =>
      assert.throws(attempt, { name: 'FlashtraceError', code, message }));
  }
});

onGpu('setAttentionPath', (device) => {
  it('makes a compiled function trace again', () => {
    const x = ft.randn([1, 9, 1, 64], { device, dtype: 'float16' });
    const attend = ft.compile(() => ft.attention(x, x, x));
    onEachPath(device, () => [attend(), attend()]);
    assert.equal(attend.stats.traces, ft.attentionPaths(device).length);
  });
});
