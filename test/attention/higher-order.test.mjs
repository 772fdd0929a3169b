import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertNear, checkHigherDerivatives, like } from '../support/higher-order.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice("attention's higher derivatives", (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const tensors = (...shapes) =>
    shapes.map((shape, i) => sampler(device, i + 1)(shape, { low: -1, high: 1 }));
  const SMALL = [
    [2, 5, 4, 8],
    [2, 7, 2, 8],
    [2, 7, 2, 3],
  ];
  const PACKED = [
    [7, 2, 8],
    [9, 1, 8],
    [9, 1, 8],
  ];
  const cuSeqlens = () => ({ q: ints([1, 3, 3, 6]), kv: ints([0, 4, 5, 8]) });

  /** The shapes of q, k, v and any learned tensors, and the options from those. */
  const CASES = {
    'grouped heads and a scale': [SMALL, () => ({ scale: 0.7 })],
    'a window and a softcap': [SMALL, () => ({ window: [2, 1], softcap: 0.8 })],
    'rows that see no key': [
      [
        [1, 2, 6, 8],
        [1, 2, 3, 8],
        [1, 2, 3, 8],
      ],
      () => ({ layout: 'bhsd', causal: true }),
    ],
    'top-left, ALiBi and lengths': [
      SMALL,
      () => ({ causal: 'top-left', kvLengths: ints([3, 0]), alibiSlopes: tensors([4])[0] }),
    ],
    'a bias and sinks': [
      [...SMALL, [4, 1, 7], [4]],
      (bias, sinks) => ({ bias, sinks, causal: true, deterministic: true }),
    ],
    'segments and a bool bias': [
      SMALL,
      () => ({
        segmentIds: {
          q: ints([
            [0, 0, 1, 1, 2],
            [0, 0, 0, 0, 0],
          ]),
          kv: ints([
            [0, 0, 0, 1, 1, 1, 1],
            [0, 0, 0, 0, 0, 1, 1],
          ]),
        },
        bias: sampler(device)([5, 7], { dtype: 'bool' }),
      }),
    ],
    dropout: [SMALL, () => ({ dropout: 0.4, kvLengths: ints([7, 4]) })],
    'packed sequences': [
      [...PACKED, [7, 9]],
      (bias) => ({
        layout: 'thd',
        cuSeqlens: cuSeqlens(),
        causal: true,
        dropout: 0.3,
        bias,
        alibiSlopes: tensors([3, 2])[0],
      }),
    ],
    mods: [
      [...SMALL, [4, 5], [5, 7]],
      (table, bias) => ({
        scoreMod: (score, b, h, i, j) =>
          ft
            .silu(score)
            .mul(table.at(h, i.sub(j).clamp(0, 4)))
            .mul(i.sub(j).add(1).sqrt()),
        maskMod: (b, h, i, j) => j.le(i).and(j.add(b).remainder(3).ne(1)),
        bias,
      }),
    ],
    'packed mods': [
      [...PACKED, [7, 9]],
      (bias) => ({
        layout: 'thd',
        cuSeqlens: cuSeqlens(),
        bias,
        scoreMod: (score, b, h, i, j) => score.mul(b.add(i).add(j).sin()),
      }),
    ],
    'several blocks': [
      [
        [1, 270, 1, 2],
        [1, 20, 1, 2],
        [1, 20, 1, 2],
        [270, 1],
      ],
      (bias) => ({ window: [260, 3], dropout: 0.2, bias }),
    ],
  };

  for (const [name, [shapes, optionsOf]] of Object.entries(CASES)) {
    it(`with ${name} match finite differences`, () => {
      const attend = (q, k, v, ...learned) => {
        ft.manualSeed(1);
        const { out, lse } = ft.attentionWithLse(q, k, v, optionsOf(...learned));
        return [out, ft.where(lse.eq(-Infinity), 0, lse)];
      };
      ft.scope(() => checkHigherDerivatives(attend, tensors(...shapes), name));
    });
  }

  /** The gradients of a loss on attention's tangent. */
  const stepOf =
    (options, directions) =>
    (...xs) => {
      const [, tangent] = ft.jvp((...qkv) => ft.attention(...qkv, options), xs, directions);
      return ft.grad(tangent.to('float32').pow(2).sum(), xs);
    };
  const leaves = (xs) => xs.map((x) => Object.assign(x, { requiresGrad: true }));

  for (const [name, change] of Object.entries({
    detach: (score, weight) => score.mul(score.detach().sin()).mul(weight()),
    'a detached result': (score, weight) => score.mul(weight()).detach(),
    noGrad: (score, weight) => score.mul(ft.noGrad(() => score.mul(weight()))).add(weight()),
  })) {
    it(`stop at ${name} in a mod`, () => {
      const shape = [1, 1, 5, 4];
      const xs = leaves(tensors(shape, shape, shape, [5]));
      const [q, k, v, table] = xs;
      const scoreMod = (score, b, h, i, j) => change(score, () => table.at(j));
      const scores = change(q.matmul(k.transpose(2, 3)).mul(0.5), () => table);
      const [fused, plain] = [
        ft.flexAttention(q, k, v, { scoreMod }),
        scores.softmax(-1).matmul(v),
      ].map((out) => {
        const cubes = xs.map((x) => x.pow(3).sum()).reduce((a, b) => a.add(b));
        const first = ft.grad(out.pow(2).sum().add(cubes), xs, { createGraph: true });
        return ft.grad(
          first.map((x) => x.pow(2).sum()).reduce((a, b) => a.add(b)),
          xs,
        );
      });
      assertNear(fused, plain, 'float32', 2 ** -16);
    });
  }

  it('count a negative index in a mod from the end', () => {
    const shape = [1, 1, 5, 4];
    const xs = leaves(tensors(shape, shape, shape, [9]));
    const [q, k, v, table] = xs;
    const [wrapped, plain] = [(at) => at, (at) => at.remainder(9)].map((indexOf) => {
      const scoreMod = (score, b, h, i, j) => score.mul(table.at(indexOf(i.sub(j))));
      const loss = ft.flexAttention(q, k, v, { scoreMod }).pow(2).sum();
      const [dq] = ft.grad(loss, [q], { createGraph: true });
      return ft.grad(dq.pow(2).sum(), xs);
    });
    assertNear(wrapped, plain, 'float32', 2 ** -16);
  });

  it('are the same compiled, in bfloat16, and with NaN in unused keys', () => {
    const [q, k, v] = tensors(...SMALL);
    const [options, directions] = [{ kvLengths: ints([6, 4]) }, like([q, k, v], 1)];
    const spoilt = [k, v].map((x) => x.clone());
    for (const x of spoilt) x.select(1, 6).fill_(NaN);
    const halves = (xs) => xs.map((x) => x.to('bfloat16'));
    const half = stepOf(options, halves(directions))(...leaves(halves([q, k, v])));
    const step = stepOf(options, directions);
    const expected = step(...leaves([q, k, v]));
    assertNear(half, expected, 'bfloat16', 2 ** -5);
    const compiled = ft.compile(step, { fullgraph: true });
    for (const run of [step, compiled, compiled])
      assertNear(run(q, ...leaves(spoilt)), expected, 'float32', 2 ** -16);
    assert.equal(compiled.stats.traces, 1);
  });

  it('take memory that is linear in the length', () => {
    for (const wrap of [(fn) => fn, ft.compile]) {
      const [short, long] = [256, 1024].map((length) =>
        ft.scope(() => {
          const xs = tensors(...[0, 1, 2].map(() => [1, length, 1, 2]));
          const step = wrap(stepOf({ causal: true }, like(xs, 1)));
          ft.resetPeakMemoryStats(device);
          const before = ft.memoryStats(device).allocatedBytes;
          step(...leaves(xs));
          return ft.memoryStats(device).peakBytes - before;
        }),
      );
      assert.ok(long < 6 * short, `${short} bytes, and ${long} at four times the length`);
    }
  });
});
