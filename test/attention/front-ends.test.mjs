// Each front end against the reference, with the meaning that its original documents.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { droppedIn, evaluate, checkerFor } from '../../selftest/attention.mjs';
import { problemOf } from '../../selftest/problems.mjs';
import { onEachDevice } from '../support/devices.mjs';

const swap = (x) => x.transpose(1, 2);

onEachDevice("attention's front ends", (device) => {
  /** `call` must give the description's `out`, and through it the gradients. */
  function matches(title, description, call, edit = () => {}) {
    it(title, () => {
      const p = problemOf({ queries: 20, keys: 27, dim: 16, ...description }, 'float16');
      edit(p);
      const checkResults = checkerFor(p, p.dropout && droppedIn(evaluate(p, 'cpu').sDmask));
      const bothPasses = ({ dOut, ...args }) => {
        const [q, k, v] = [args.q, args.k, args.v].map((x) =>
          Object.assign(x.detach(), { requiresGrad: true }),
        );
        const out = call({ ...args, q, k, v });
        const [dq, dk, dv] = ft.grad(out, [q, k, v], { gradOutputs: dOut });
        return { out, dq, dk, dv };
      };
      checkResults(evaluate(p, device, bothPasses), 'eager');
      checkResults(evaluate(p, device, ft.compile(bothPasses, { fullgraph: true })), 'compiled');
    });
  }

  const everything = {
    causal: true,
    window: [9, -1],
    scale: 0.3,
    softcap: 4,
    alibi: 'each',
    dropout: 0.2,
    heads: 4,
    kvHeads: 2,
  };
  const flashOptions = ({ alibiSlopes }) => ({
    causal: true,
    windowSize: [9, -1],
    softmaxScale: 0.3,
    softcap: 4,
    alibiSlopes,
    dropoutP: 0.2,
    deterministic: true,
  });
  const packed = [
    [5, 20],
    [9, 14],
  ];

  matches(
    'attention',
    { ...everything, packed, segments: 3, sinks: true, bias: [-1], kvLengths: [7, 14] },
    (a) => {
      const {
        q,
        k,
        v,
        segmentIdsQ,
        segmentIdsKv,
        cuSeqlensQ,
        cuSeqlensKv,
        dLse,
        kvStarts,
        ...same
      } = a;
      assert.ok(!dLse && !kvStarts);
      return ft.attention(q, k, v, {
        ...same,
        segmentIds: { q: segmentIdsQ, kv: segmentIdsKv },
        cuSeqlens: { q: cuSeqlensQ, kv: cuSeqlensKv },
      });
    },
  );

  describe('flash-attn', () => {
    matches('flashAttnFunc', everything, (a) => ft.flashAttnFunc(a.q, a.k, a.v, flashOptions(a)));
    matches('flashAttnQkvpackedFunc', { keys: 20 }, ({ q, k, v }) =>
      ft.flashAttnQkvpackedFunc(ft.stack([q, k, v], 2)),
    );
    matches('flashAttnKvpackedFunc', everything, (a) =>
      ft.flashAttnKvpackedFunc(a.q, ft.stack([a.k, a.v], 2), flashOptions(a)),
    );
    matches('flashAttnVarlenFunc', { ...everything, packed }, (a) =>
      ft.flashAttnVarlenFunc(a.q, a.k, a.v, a.cuSeqlensQ, a.cuSeqlensKv, flashOptions(a)),
    );
    matches('flashAttnVarlenKvpackedFunc', { packed }, (a) =>
      ft.flashAttnVarlenKvpackedFunc(a.q, ft.stack([a.k, a.v], 1), a.cuSeqlensQ, a.cuSeqlensKv),
    );

    it('flashAttnVarlenQkvpackedFunc, and returnAttnProbs', () => {
      const qkv = ft.randn([12, 3, 2, 8], { device });
      const offsets = ft.tensor([0, 5, 12], { dtype: 'int32', device });
      const [out, lse, sDmask] = ft.flashAttnVarlenQkvpackedFunc(qkv, offsets, {
        returnAttnProbs: true,
        maxSeqlen: 7,
      });
      assert.deepEqual(
        [out.shape, lse.shape, sDmask.shape],
        [
          [12, 2, 8],
          [2, 12],
          [2, 2, 7, 7],
        ],
      );
      assert.deepEqual(
        out.dataSync(),
        ft.flashAttnVarlenFunc(...qkv.unbind(1), offsets, offsets).dataSync(),
      );
      assert.throws(
        () => ft.flashAttnVarlenQkvpackedFunc(qkv, offsets, { returnAttnProbs: true }),
        /maxSeqlen/,
      );
    });
  });

  describe('scaledDotProductAttention', () => {
    const sdpa = ({ q, k, v }, options) =>
      swap(ft.scaledDotProductAttention(swap(q), swap(k), swap(v), options));
    matches('aligns isCausal top-left', { causal: 'top-left', scale: 0.4, dropout: 0.3 }, (a) =>
      sdpa(a, { isCausal: true, scale: 0.4, dropoutP: 0.3 }),
    );
    matches('adds a float mask', { bias: [-1, 1, -1, -1] }, (a) => sdpa(a, { attnMask: a.bias }));
    matches('keeps where a bool mask is true', { bias: [-1, -1], biasDtype: 'bool' }, (a) =>
      sdpa(a, { attnMask: a.bias }),
    );
    matches('groups heads with enableGqa', { heads: 6, kvHeads: 2 }, (a) =>
      sdpa(a, { enableGqa: true }),
    );
    matches('broadcasts one key head', { heads: 3, kvHeads: 1 }, (a) =>
      sdpa(a, { attnMask: null }),
    );
    it('takes different numbers of key and value heads', () => {
      const draw = (heads) => ft.randn([2, heads, 5, 8], { device, requiresGrad: true });
      const [q, k, v] = [12, 2, 3].map(draw);
      const heads = ft.arange(12, { device });
      const repeated = (x) =>
        x
          .transpose(0, 1)
          .at(heads.floorDiv(12 / x.shape[1]))
          .transpose(0, 1);
      const [actual, expected] = [
        ft.scaledDotProductAttention(q, k, v, { enableGqa: true }),
        ft.scaledDotProductAttention(q, repeated(k), repeated(v)),
      ].map((out) => [out, ...ft.grad(out.pow(2).sum(), [q, k, v])]);
      actual.forEach((x, i) => assert.ok(x.sub(expected[i]).abs().max().item() < 1e-5));
      assert.throws(() => ft.scaledDotProductAttention(q, draw(12), v), /v must .* enableGqa/);
      assert.throws(
        () => ft.scaledDotProductAttention(q, k, draw(5), { enableGqa: true }),
        /v must .* divides q's 12/,
      );
    });
    it('gives zeros, and zero gradients, at a dropoutP of 1', () => {
      const x = ft.randn([1, 2, 70, 8], { device, dtype: 'bfloat16', requiresGrad: true });
      const out = ft.scaledDotProductAttention(x, x, x, { dropoutP: 1 });
      for (const result of [out, ...ft.grad(out.sum(), x)])
        assert.equal(result.abs().max().item(), 0);
    });
    matches('takes matrices', { batch: 1, heads: 1 }, ({ q, k, v }) =>
      ft.scaledDotProductAttention(q.squeeze(), k.squeeze(), v.squeeze()).view(q.shape),
    );
    matches('takes several batch dims', { batch: 6, bias: [-1, 1, 1, -1] }, ({ q, k, v, bias }) => {
      const fold = (x) => x.view([2, 3, ...x.shape.slice(1)]);
      return swap(
        ft
          .scaledDotProductAttention(...[q, k, v].map(swap).map(fold), { attnMask: fold(bias) })
          .flatten(0, 1),
      );
    });
  });

  describe('memoryEfficientAttention', () => {
    const { attnBias } = ft;
    const efficient = ({ q, k, v }, bias, rest) =>
      ft.memoryEfficientAttention(q, k, v, { attnBias: bias, ...rest });
    matches(
      'takes a tensor bias, p and scale',
      { bias: [-1, -1, -1, -1], dropout: 0.1, scale: 0.5 },
      (a) => efficient(a, a.bias, { p: 0.1, scale: 0.5 }),
    );
    matches('LowerTriangularMask', { causal: 'top-left' }, (a) =>
      efficient(a, new attnBias.LowerTriangularMask()),
    );
    matches('LowerTriangularMask with a bias', { causal: 'top-left', bias: [-1] }, (a) =>
      efficient(a, new attnBias.LowerTriangularMask().addBias(a.bias)),
    );
    matches('LowerTriangularFromBottomRightMask', { causal: true }, (a) =>
      efficient(a, new attnBias.LowerTriangularFromBottomRightMask()),
    );
    matches('takes rank 3', { heads: 1 }, ({ q, k, v }) =>
      ft.memoryEfficientAttention(q.squeeze(2), k.squeeze(2), v.squeeze(2)).unsqueeze(2),
    );
    matches('takes groups, in rank 5', { heads: 6, kvHeads: 2 }, ({ q, k, v }) => {
      const spread = (x) => x.unsqueeze(3).expand([-1, -1, -1, 3, -1]);
      return ft
        .memoryEfficientAttention(q.view([2, 20, 2, 3, 16]), spread(k), spread(v))
        .flatten(2, 3);
    });

    // These masks allow no stray rows, so the ones that `problemOf` adds are cut off and put back.
    const blocks =
      (makeBias) =>
      ({ q, k, v }) => {
        const inner = {
          q: q.narrow(0, 2, q.shape[0] - 5),
          k: k.narrow(0, 1, k.shape[0] - 6),
          v: v.narrow(0, 1, v.shape[0] - 6),
        };
        const out = efficient(
          Object.fromEntries(Object.entries(inner).map(([name, x]) => [name, x.unsqueeze(0)])),
          makeBias(),
        );
        return ft.cat([q.newFull([2, 2, 16], 0), out.squeeze(0), q.newFull([3, 2, 16], 0)]);
      };
    const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
    matches(
      'BlockDiagonalMask',
      { packed },
      blocks(() => attnBias.BlockDiagonalMask.fromSeqlens(...packed)),
    );
    matches(
      'BlockDiagonalCausalMask',
      { packed, causal: 'top-left' },
      blocks(() =>
        attnBias.BlockDiagonalCausalMask.fromSeqlens({
          qSeqlen: ints(packed[0]),
          kvSeqlen: packed[1],
        }),
      ),
    );
    matches(
      'makeCausal',
      { packed, causal: 'top-left' },
      blocks(() => attnBias.BlockDiagonalMask.fromSeqlens(...packed).makeCausal()),
    );
    matches(
      'makeCausalFromBottomright',
      { packed, causal: true },
      blocks(() => attnBias.BlockDiagonalMask.fromSeqlens(...packed).makeCausalFromBottomright()),
    );
    for (const [kind, lengths] of Object.entries({ arrays: (values) => values, tensors: ints })) {
      const padded = () =>
        attnBias.BlockDiagonalCausalWithOffsetPaddedKeysMask.fromSeqlens({
          qSeqlen: lengths([3, 20]),
          kvPadding: 15,
          kvSeqlen: lengths([11, 15]),
        });
      matches(
        `padded keys, from ${kind}`,
        {
          packed: [
            [3, 20],
            [15, 15],
          ],
          kvLengths: [11, 15],
          causal: true,
        },
        blocks(padded),
      );
    }
  });

  describe('splashAttention', () => {
    const splash = ({ q, k, v }, settings, options) =>
      swap(
        ft.splashAttention(
          swap(q),
          swap(k),
          swap(v),
          new ft.SplashAttentionConfig(settings),
          options,
        ),
      );
    matches(
      'is causal and unscaled by default',
      { causal: 'top-left', scale: 1, kvHeads: 1 },
      (a) => splash(a),
    );
    matches(
      'looks both ways in a window when not causal',
      { keys: 20, window: [4, 4], scale: 1, softcap: 5, segments: 2 },
      (a) =>
        splash(
          a,
          { slideWindowSize: 4, blockQ: 128 },
          { causal: false, softcap: 5, segmentIds: a.segmentIdsQ },
        ),
    );
    matches(
      'starts its window at the first key',
      { window: [11, -1], scale: 1, segments: 2 },
      (a) =>
        splash(
          a,
          { slideWindowSize: 4 },
          { causal: false, segmentIds: [a.segmentIdsQ, a.segmentIdsKv] },
        ),
      // The same band, written from the bottom-right diagonal, 7 keys further on, as a bias.
      (p) =>
        Object.assign(p, {
          biasShape: [20, 27],
          biasDtype: 'bool',
          bias: Array.from({ length: 540 }, (_, i) => Number((i % 27) - Math.floor(i / 27) <= 4)),
        }),
    );

    it('has a configuration that is a value', () => {
      const make = (slideWindowSize) =>
        new ft.SplashAttentionConfig({ slideWindowSize, blockKv: 512 });
      assert.ok(make(3).equals(ft.SplashAttentionConfig.fromJSON(JSON.stringify(make(3)))));
      assert.ok(
        make(3).equals(ft.SplashAttentionConfig.fromJSON(make(3).toJSON())) &&
          !make(3).equals(make(4)),
      );
      assert.throws(() => (make(3).blockQ = 1), TypeError);

      const x = ft.randn([1, 2, 9, 8], { device });
      const attend = ft.compile((config) => ft.splashAttention(x, x, x, config));
      const [first, again, other] = [3, 3, 1].map((size) => attend(make(size)).dataSync());
      assert.equal(attend.stats.traces, 2);
      assert.deepEqual(again, first);
      assert.notDeepEqual(other, first);
    });
  });

  it('MultiheadAttention takes masks and dropout as PyTorch does', () => {
    const layer = new ft.nn.MultiheadAttention(16, 2, {
      batchFirst: true,
      dropout: 0.5,
      device,
    }).eval();
    const x = ft.randn([2, 6, 16], { device });
    const near = (a, b) => assert.ok(a.sub(b).abs().max().item() < 1e-5);
    const index = ft.arange(6, { device });
    const future = index.gt(index.unsqueeze(1));
    near(layer.forward(x, x, x, { attnMask: future }), layer.forward(x, x, x, { isCausal: true }));
    near(
      layer.forward(x, x, x, { attnMask: ft.where(future, -Infinity, 0).expand([4, 6, 6]) }),
      layer.forward(x, x, x, { isCausal: true }),
    );
    near(
      layer.forward(x, x, x, { keyPaddingMask: index.ge(4).expand([2, 6]) }),
      layer.forward(x, x.narrow(1, 0, 4)),
    );
    assert.notDeepEqual(layer.train().forward(x).dataSync(), layer.eval().forward(x).dataSync());
  });
});
