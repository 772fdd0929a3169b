import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, assertSame, FLOATS, sum, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

/** Philox 4x32-10, from the paper's definition, on a 128-bit counter and a 64-bit key. */
function philox(counter, key) {
  const word = (value, place) => BigInt.asUintN(32, value >> BigInt(32 * place));
  let words = [0, 1, 2, 3].map((place) => word(counter, place));
  for (let round = 0n; round < 10n; round++) {
    const [even, odd] = [0xd2511f53n * words[0], 0xcd9e8d57n * words[2]];
    const keys = [word(key, 0) + round * 0x9e3779b9n, word(key, 1) + round * 0xbb67ae85n];
    words = [
      word(odd, 1) ^ words[1] ^ word(keys[0], 0),
      word(odd, 0),
      word(even, 1) ^ words[3] ^ word(keys[1], 0),
      word(even, 0),
    ];
  }
  return words.map(Number);
}

/** The words of the random op that runs at `offset`. */
function wordsOf(seed, offset, count) {
  const group = (_, i) => philox((BigInt(offset) << 64n) + BigInt(i), BigInt(seed));
  return Array.from({ length: Math.ceil(count / 4) }, group)
    .flat()
    .slice(0, count);
}

const unit = (word, bits = 24) => (word >>> (32 - bits)) / 2 ** bits;

describe('the reference Philox', () => {
  it('gives the known answers of Random123', () => {
    assert.deepEqual(philox(0n, 0n), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
    assert.deepEqual(
      philox(2n ** 128n - 1n, 2n ** 64n - 1n),
      [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd],
    );
  });
});

// Each device is held to one reference, and so draws what the others do.
onEachDevice('random numbers', (device) => {
  it('are Philox words, with one offset for each op', () => {
    for (const seed of [0, 1234, -1, 2 ** 45 + 7]) {
      ft.manualSeed(seed);
      [1030, 0, 3].forEach((count, offset) => {
        const drawn = ft.randint(-(2 ** 31), 2 ** 31, [count], { device });
        assert.deepEqual(
          valuesOf(drawn),
          wordsOf(seed, offset, count).map((word) => word - 2 ** 31),
        );
      });
    }
  });

  it('carry the offset past 32 bits', () => {
    ft.setRngState({ seed: 5, offsets: { [device]: 2 ** 32 - 1 } });
    for (const offset of [2 ** 32 - 1, 2 ** 32])
      assert.deepEqual(
        valuesOf(ft.randint(3, 10, [9], { device })),
        wordsOf(5, offset, 9).map((word) => 3 + Math.floor((word * 7) / 2 ** 32)),
      );
  });

  it("are uniform on the dtype's own grid, so never 1", () => {
    for (const [dtype, bits] of Object.entries({ float32: 24, float16: 11, bfloat16: 8 })) {
      ft.manualSeed(3);
      assert.deepEqual(
        valuesOf(ft.rand([1001], { dtype, device })),
        wordsOf(3, 0, 1001).map((word) => unit(word, bits)),
      );
    }
  });

  it('are normal by the Box-Muller transform', () => {
    const words = wordsOf(4, 0, 1004);
    const radii = words.map((_, i) => Math.sqrt(-2 * Math.log(1 - unit(words[i & ~1]))));
    const expected = radii.map(
      (radius, i) => radius * (i % 2 ? Math.sin : Math.cos)(2 * Math.PI * unit(words[i | 1])),
    );
    for (const dtype of FLOATS) {
      ft.manualSeed(4);
      assertClose(ft.randn([1001], { dtype, device }), expected.slice(0, 1001), {
        scale: radii,
        ulps: 8,
      });
    }
  });

  it('drop by position, whatever the dtype and layout, and alike in the backward pass', () => {
    const sample = sampler(device);
    for (const dtype of FLOATS)
      for (const shape of [[7, 43], [16, 24], [0]])
        for (const layout of ['dense', 'misaligned', 'transposed']) {
          const x = sample(shape, { dtype, layout, requiresGrad: true });
          const factors = wordsOf(6, 0, x.numel()).map((word) => (word >= 2 ** 30 ? 4 / 3 : 0));
          ft.manualSeed(6);
          const out = ft.dropout(x, { p: 0.25 });
          assertClose(
            out,
            valuesOf(x).map((value, i) => value * factors[i]),
          );
          out.sum().backward();
          assertClose(x.grad, factors);
        }
  });

  it('drop nothing at p = 0 or outside training, and all at p = 1', () => {
    const x = sampler(device)([9]);
    assertSame(ft.dropout(x, { p: 0 }), x);
    assertSame(ft.dropout(x, { p: 0.9, training: false }), x);
    assertSame(ft.dropout(x, { p: 1 }), ft.zerosLike(x));
  });

  it('resume from a saved state that went through JSON', () => {
    ft.manualSeed(8);
    const before = ft.randn([5], { device });
    const state = JSON.parse(JSON.stringify(ft.getRngState()));
    assert.deepEqual([state.seed, state.offsets[device]], [8, 1]);
    const after = ft.randnLike(before);
    assert.notDeepEqual(valuesOf(after), valuesOf(before));
    ft.manualSeed(9);
    ft.setRngState(state);
    assertSame(ft.randnLike(before), after);
  });

  it('take a state that names the device in short', () => {
    ft.setRngState({ seed: 5, offsets: { [device.replace(':0', '')]: 3 } });
    assert.deepEqual(
      valuesOf(ft.rand([4], { device })),
      wordsOf(5, 3, 4).map((word) => unit(word)),
    );
  });

  it('pick classes in proportion to their weights', () => {
    ft.manualSeed(10);
    const weights = [2, 0, 5, 3];
    const picks = valuesOf(
      ft.tensor(weights, { device }).multinomial(10_000, { replacement: true }),
    );
    weights.forEach((weight, i) => {
      const deviation = Math.sqrt(100 * weight * (10 - weight));
      assert.ok(
        Math.abs(sum(picks.map((pick) => pick === i)) - 1000 * weight) <= 4 * deviation,
        `class ${i}`,
      );
    });
    for (const row of ft.tensor(weights, { device }).expand([50, 4]).multinomial(3).toArray())
      assert.deepEqual(row.sort(), [0, 2, 3]);
  });
});
