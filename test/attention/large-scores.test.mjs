// Scores so large that a float32 `lse` loses the log of the row's total. The matrix has more.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { evaluate, checkerFor, onEachPath } from '../../selftest/attention.mjs';
import { FLOATS, problemOf } from '../../selftest/problems.mjs';
import { verifyMods } from '../support/attention-mods.mjs';
import { onEachDevice } from '../support/devices.mjs';

const TOLERANCES = { float32: 1e-5, float16: 2e-3, bfloat16: 1.6e-2 };

/** Each takes a maker of random tensors. They give scores near 1e9, no two of which are alike. */
const OPTIONS = {
  'a large scale': () => ({ scale: 4.1e7 }),
  'a negative one, with a mask': () => ({ scale: -4.1e7, causal: true }),
  'a bias and ALiBi': (draw) => ({
    scale: 4.1e7,
    bias: draw([300]).mul(1e8),
    alibiSlopes: draw([2]).mul(1e6),
  }),
  'a large softcap': () => ({ scale: 4.1e7, softcap: 3e9 }),
  'a score mod': () => ({
    scale: 4.1e7,
    scoreMod: (score, b, h, q, k) => score.div(3e9).tanh().mul(3.3e9).add(k.sub(q).mul(1.1e6)),
  }),
};

onEachDevice('attention at large scores', (device) => {
  const draw = (shape, dtype) => ft.randn(shape, { device, dtype });

  // A score that the two passes round differently would be off by a factor of e^64.
  for (const dtype of FLOATS) {
    for (const [title, optionsOf] of Object.entries(OPTIONS)) {
      it(`has weights that sum to 1 in the backward pass, under ${title}, in ${dtype}`, () => {
        const hasMod = 'scoreMod' in optionsOf(draw);
        const sizes = [
          [3, 64],
          [70, 64],
          ...(hasMod
            ? []
            : [
                [70, 128],
                [3, 256],
                [70, 256],
              ]),
        ];
        const check = (path) => {
          for (const [queries, dim] of sizes) {
            ft.manualSeed(0);
            const [q, k, v] = [queries, 300, 300].map((length) => draw([1, length, 2, dim], dtype));
            v.requiresGrad = true;
            const [dv] = ft.grad(ft.attention(q, k, v, optionsOf(draw)).sum(), v);
            const error = dv.to('float32').sum(1).div(queries).sub(1).abs().max().item();
            assert.ok(error < TOLERANCES[dtype], `${path}, ${queries} queries of ${dim}: ${error}`);
          }
        };
        onEachPath(device, check, ft.attentionPaths(device).slice(0, hasMod ? 2 : undefined));
      });
    }
  }

  for (const hidden of [-1e9, -1e30]) {
    it(`takes a score mod that gives whole rows ${hidden}`, () => {
      const mods = (tables, where) => ({
        scoreMod: (score, b, h, q, k) => where(q.gt(k.add(9)), score, hidden),
      });
      verifyMods({ batch: 1, queries: 40, keys: 150, seed: 0, mods }, 'float16', device);
    });
  }

  it('shares a row with a sink that is as large as its scores', () => {
    onEachPath(device, () => {
      for (const [queries, dtype] of [
        [2, 'float32'],
        [20, 'float32'],
        [20, 'bfloat16'],
      ]) {
        const [q, k, v] = [queries, 299, 299].map((length) =>
          ft.ones([1, length, 1, 8], { device, dtype }),
        );
        const sinks = ft.tensor([2 ** 30], { device, requiresGrad: true });
        const out = ft.attention(q, k, v, { scale: 2 ** 27, sinks });
        const [gradient] = ft.grad(out.sum(), sinks);
        const expected = (-8 * queries * 299) / 300 ** 2;
        assert.ok(
          Math.abs(gradient.item() / expected - 1) < TOLERANCES[dtype],
          `${gradient.item()}`,
        );
      }
    });
  });

  it('gives attentionBackward the right gradients from lse alone', () => {
    for (const scores of [{ logits: 1e9 }, { logits: 0, padding: -1e30 }]) {
      const p = problemOf({ queries: 40, keys: 70, ...scores }, 'float32');
      const raw = ({ dOut, ...args }) => {
        const [out, lse] = ft.ops.attentionForward(args);
        const [dq, dk, dv] = ft.ops.attentionBackward({ ...args, dOut, out, lse });
        return { dq, dk, dv };
      };
      onEachPath(device, (path) => checkerFor(p)(evaluate(p, device, raw), path));
    }
  });

  it("lets attentionBackward take some of the keys, with all the keys' lse", () => {
    const p = problemOf({ queries: 40, keys: 70 }, 'float32');
    const inParts = ({ dOut, q, k, v }) => {
      const [out, lse] = ft.ops.attentionForward({ q, k, v });
      const [keys, values] = [k, v].map((x) => x.split([30, 40], 1));
      const [first, second] = keys.map((part, i) =>
        ft.ops.attentionBackward({ dOut, q, k: part, v: values[i], out, lse }),
      );
      const [dk, dv] = [1, 2].map((i) => ft.cat([first[i], second[i]], 1));
      return { dq: first[0].add(second[0]), dk, dv };
    };
    onEachPath(device, (path) => checkerFor(p)(evaluate(p, device, inParts), path));
  });
});
