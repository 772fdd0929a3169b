// Where attention's tensors lie, and what it must never touch.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { evaluate, checkerFor, onEachPath, verify } from '../../selftest/attention.mjs';
import { ARRANGEMENT_NAMES, FLOATS, problemOf } from '../../selftest/problems.mjs';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { inChild } from '../support/process.mjs';

function passes(q, k, v, options) {
  const leaves = [q, k, v].map((x) => Object.assign(x.detach(), { requiresGrad: true }));
  const out = ft.attention(...leaves, options);
  return [out, ...ft.grad(out, leaves, { gradOutputs: q })];
}

/** The largest difference, over the largest magnitude. */
function distance(a, b) {
  return ft.noGrad(() => a.to('float32').sub(b).abs().max().div(b.abs().max()).item());
}

onEachDevice("attention's memory", (device) => {
  for (const dtype of FLOATS) {
    for (const arrangement of ARRANGEMENT_NAMES) {
      for (const layout of ['bshd', 'bhsd']) {
        it(`takes ${arrangement} ${layout} inputs and gradients, in ${dtype}`, () =>
          verify(problemOf({ arrangement, layout, queries: 70, causal: true }, dtype), device));
      }
    }

    for (const [dim, valueDim] of [
      [1, 1],
      [20, 20],
      [59, 111],
      [80, 80],
      [111, 3],
      [64, 256],
      [160, 32],
      [255, 255],
    ]) {
      it(`takes head dims of ${dim} and ${valueDim}, in ${dtype}`, () =>
        verify(problemOf({ dim, valueDim, batch: 1, queries: 70 }, dtype), device));
    }

    it(`takes expanded keys, and the expanded gradient of a sum, in ${dtype}`, () => {
      const p = problemOf({ kvHeads: 1, queries: 70 }, dtype);
      p.dOut.fill(1);
      const checkResults = checkerFor(p);
      const summed = ({ q, k, v }) => {
        for (const leaf of [q, k, v]) leaf.requiresGrad = true;
        const out = ft.attention(q, k.expand(q.shape), v.expand(q.shape));
        out.sum().backward();
        return { out, dq: q.grad, dk: k.grad, dv: v.grad };
      };
      onEachPath(device, (path) => checkResults(evaluate(p, device, summed), path));
    });

    // `problemOf` fills all such rows with NaN.
    it(`keeps NaN in unused keys and stray packed rows out of the results, in ${dtype}`, () => {
      for (const dim of [64, 128, 256]) {
        verify(
          problemOf({ dim, queries: 20, keys: 140, kvLengths: [3, 131], kvStarts: [1, 70] }, dtype),
          device,
        );
        verify(
          problemOf(
            {
              dim,
              packed: [
                [5, 70],
                [70, 40],
              ],
              kvLengths: [65, 1],
            },
            dtype,
          ),
          device,
        );
      }
    });
  }

  it('takes more than 65,535 sequences and heads', () => {
    ft.manualSeed(0);
    for (const shape of [
      [66000, 2, 1, 8],
      [1, 2, 66000, 8],
    ]) {
      const x = ft.randn(shape, { device, dtype: 'float16' });
      const tail = (y) => y.narrow(shape.indexOf(66000), 65990, 10);
      onEachPath(device, () => {
        for (const options of [{}, { softcap: 5 }]) {
          const expected = passes(tail(x), tail(x), tail(x), options);
          passes(x, x, x, options).forEach((result, i) =>
            assert.deepEqual(tail(result).dataSync(), expected[i].dataSync()),
          );
        }
      });
    }
  });

  // With so little to compute, a race checker can follow it.
  it('takes the last of more than 65,535 sequences, where the rest are empty', () => {
    const x = ft.randn([70, 2, 8], { device, dtype: 'float16' });
    const packed = (offsets) => {
      const cu = ft.tensor(offsets, { dtype: 'int32', device });
      return passes(x, x, x, { layout: 'thd', cuSeqlens: { q: cu, kv: cu }, deterministic: true });
    };
    onEachPath(device, () => {
      const expected = packed([0, 30, 70]);
      packed([...new Array(66000).fill(0), 30, 70]).forEach((result, i) =>
        assert.deepEqual(result.dataSync(), expected[i].dataSync()),
      );
    });
  });

  it('reaches rows more than 2^31 elements apart', function () {
    if (ft.deviceInfo(device).memoryBytes < 12 * 2 ** 30) this.skip();
    ft.scope(() => {
      const rows = ft
        .empty([1, 34, 2 ** 20, 64], { device, dtype: 'bfloat16' })
        .narrow(2, 2 ** 20 - 2, 2);
      const near = ft.randn(rows.shape, { device, dtype: 'bfloat16' });
      rows.copy_(near);
      onEachPath(device, () => {
        const expected = passes(near, near, near, { deterministic: true });
        passes(rows, rows, rows, { deterministic: true }).forEach((result, i) =>
          assert.deepEqual(result.dataSync(), expected[i].dataSync()),
        );
      });
    });
  });

  it('needs extra memory that is linear in the length', () => {
    const lengths = device === 'cpu' ? [512, 2048] : [8192, 32768];
    onEachPath(device, (path) => {
      for (const options of [{}, { dropout: 0.1, softcap: 9 }]) {
        const [short, long] = lengths.map((length) =>
          ft.scope(() => {
            const x = ft.randn([1, length, 1, 64], { device, dtype: 'float16' });
            const before = ft.memoryStats(device).allocatedBytes;
            ft.resetPeakMemoryStats(device);
            passes(x, x, x, { causal: true, ...options });
            return ft.memoryStats(device).peakBytes - before;
          }),
        );
        assert.ok(
          short > 0 && long <= 4.1 * short,
          `${path}: ${short} bytes, and ${long} at four times the length`,
        );
      }
    });
  });

  const BAD_LENGTHS = {
    'offsets that decrease': [{ q: [0, 90, 40, 100] }, /cuSeqlens of 40/],
    'offsets that overrun': [
      { kv: [0, 50, 70, 2 ** 31 - 1] },
      /cuSeqlens of 2147483647.*at most 100/,
    ],
    'a negative offset': [{ q: [-(2 ** 31), 50, 70, 100] }, /cuSeqlens of -2147483648/],
    'offsets that overlap again and again': [
      { q: [0, 100, 0, 100], kv: [0, 100, 0, 100] },
      /cuSeqlens of 0/,
    ],
    'a length past its room': [{ lengths: [50, 21, 30] }, /key length.* of 21.*to 20/],
    'a negative length': [{ lengths: [50, -1, 30] }, /key length.* of -1/],
  };
  for (const [
    title,
    [{ q = [0, 50, 70, 100], kv = [0, 50, 70, 100], lengths }, message],
  ] of Object.entries(BAD_LENGTHS)) {
    it(`reports ${title}, and carries on`, () => {
      onEachPath(device, () => {
        const ints = (values) => values && ft.tensor(values, { dtype: 'int32', device });
        const x = ft.randn([100, 2, 64], { device, dtype: 'float16' });
        const options = {
          layout: 'thd',
          causal: true,
          cuSeqlens: { q: ints(q), kv: ints(kv) },
          kvLengths: ints(lengths),
        };
        const attempt = () => (passes(x, x, x, options), ft.synchronize());
        assert.throws(attempt, { name: 'FlashtraceError', code: 'INDEX_OUT_OF_RANGE', message });
        const one = x.narrow(0, 0, 1).unsqueeze(0);
        assert.deepEqual(ft.attention(one, one, one).dataSync(), one.dataSync());
      });
    });
  }
});

onGpu('ragged keys', (device) => {
  it('may lie at the very start of the mapped memory', () => {
    const sums = inChild(
      (ft, device) => {
        const options = { dtype: 'float16', device };
        const q = ft.ones([1, 40, 1, 64], options);
        const lengths = [0, 131].map((length) => ft.full([1], length, { dtype: 'int32', device }));
        // The driver maps each new block below the last, with nothing below that.
        const keys = ft.ones([1, 2 ** 21, 1, 64], options);
        return lengths.map((kvLengths) => ft.attention(q, keys, keys, { kvLengths }).mean().item());
      },
      [device],
    );
    assert.deepEqual(sums, [0, 1]);
  });

  it('may lie otherwise than their values, or with gaps between sequences', () => {
    const draw = (shape) => ft.randn(shape, { dtype: 'bfloat16', device });
    const kvLengths = ft.tensor([70, 0, 133], { dtype: 'int32', device });
    const q = draw([3, 40, 2, 64]);
    const gapped = draw([3, 140 * 128 + 8])
      .narrow(1, 0, 140 * 128)
      .view([3, 140, 2, 64]);
    const transposed = draw([3, 2, 140, 64]).transpose(1, 2);
    for (const [k, v] of [
      [gapped, gapped],
      [gapped.clone(), transposed],
      [transposed, transposed],
    ]) {
      const expected = passes(q, k.clone(), v.clone(), { kvLengths, deterministic: true });
      passes(q, k, v, { kvLengths, deterministic: true }).forEach((result, i) =>
        assert.equal(distance(result, expected[i]), 0),
      );
    }
  });
});

onGpu('attention with more tiles than multiprocessors', (device) => {
  for (const dim of [64, 128, 256]) {
    it(`agrees with float32 on the CPU, and repeats its bits, at head dim ${dim}`, () => {
      ft.manualSeed(dim);
      const inputs = [12, 6, 6].map((heads) =>
        ft.randn([6, 650, heads, dim], { dtype: 'float16' }),
      );
      const kvLengths = ft.tensor([650, 1, 300, 513, 0, 640], { dtype: 'int32' });
      for (const optionsOn of [
        () => ({ causal: true }),
        (where) => ({ kvLengths: kvLengths.to(where), softcap: 20, window: [400, 100] }),
      ]) {
        const expected = passes(...inputs.map((x) => x.to('float32')), optionsOn('cpu')).map((x) =>
          x.detach().to(device),
        );
        onEachPath(device, (path) => {
          const run = (deterministic) =>
            passes(...inputs.map((x) => x.to(device)), { ...optionsOn(device), deterministic });
          const [fast, first, second] = [false, true, true].map(run);
          expected.forEach((exact, i) => {
            // Four of float16's steps at the largest element.
            assert.ok(
              distance(fast[i], exact) < 2 ** -8 && distance(first[i], exact) < 2 ** -8,
              `${path}: result ${i}`,
            );
            assert.equal(
              distance(first[i], second[i]),
              0,
              `${path}: result ${i} changed between runs`,
            );
          });
        });
      }
    });
  }
});
