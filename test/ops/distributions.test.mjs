import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame, valuesOf } from '../support/numbers.mjs';

onEachDevice('distributions', (device) => {
  const COUNT = 10000;
  const blank = (dtype) => ft.empty([COUNT], { device, dtype });
  const assertNear = (tensor, expected, error) =>
    valuesOf(tensor).forEach((value, i) =>
      assert.ok(Math.abs(value - expected[i]) <= error, `${value} for ${expected[i]}`),
    );
  beforeEach(() => ft.manualSeed(1));

  it('have their means and deviations', () => {
    for (const [draws, mean, std] of [
      [blank().uniform_(2, 5), 3.5, Math.sqrt(0.75)],
      [blank().normal_(-1, 2), -1, 2],
      [blank().exponential_(4), 0.25, 0.25],
      [blank().fill_(0.2).bernoulli(), 0.2, 0.4],
    ])
      assertNear(ft.stack([draws.mean(), draws.std()]), [mean, std], (5 * std) / Math.sqrt(COUNT));
  });

  it('keep to their ranges in 16 bits', () => {
    assert.ok(blank('bfloat16').uniform_(1, 2).max().item() < 2);
    assert.ok(blank('float16').exponential_(1e6).min().item() > 0);
  });

  it('give a permutation, with each place equally likely', () => {
    assertSame(ft.randperm(500, { device }).sort().values, ft.arange(500, { device }));
    const firsts = Array.from({ length: 150 }, () => ft.randperm(3, { device }).at(0));
    assertNear(ft.stack(firsts).bincount(), [50, 50, 50], 20);
  });

  it("draw from a generator of the caller's own, eager or compiled, and leave the global one", () => {
    const generator = new ft.Generator(5);
    const draws = () => [
      ft.randn([4], { device, generator }),
      ft.randint(0, 99, [4], { device, generator }),
      ft.randperm(4, { device, generator }),
      ft.empty([4], { device }).uniform_(0, 1, { generator }).bernoulli({ generator }),
      ft.sampleLogits(ft.zeros([4, 9], { device }), { generator }),
    ];
    const state = generator.getState();
    const expected = [draws(), draws()].flat().map(valuesOf);
    assert.equal(ft.getRngState().offsets[ft.ones([], { device }).device] ?? 0, 0);
    generator.setState(state);
    const compiled = ft.compile(draws, { fullgraph: true });
    assert.deepEqual([compiled(), compiled()].flat().map(valuesOf), expected);
    ft.manualSeed(5);
    assert.deepEqual(valuesOf(ft.randn([4], { device })), expected[0]);
  });

  const logits = () => ft.tensor([0.1, 0.5, 0.15, 0.25], { device }).log().expand([COUNT, 4]);
  const shares = (options) => ft.sampleLogits(logits(), options).bincount({ size: 4 }).div(COUNT);

  it('sample logits within topP and minP', () => {
    assertNear(shares({ topP: 0.7 }), [0, 2 / 3, 0, 1 / 3], 0.02);
    assertNear(shares({ topP: 0 }), [0, 1, 0, 0], 0);
    assertNear(shares({ minP: 0.25 }), [0, 5 / 9, 1.5 / 9, 2.5 / 9], 0.02);
  });

  it('sample each row by its own seed and offset, whatever else is in the batch', () => {
    const seed = ft.arange(COUNT, { device });
    assertNear(shares({ seed }), [0.1, 0.5, 0.15, 0.25], 0.02);
    assertNear(shares({ seed: ft.zerosLike(seed), offset: seed }), [0.1, 0.5, 0.15, 0.25], 0.02);
    const part = (tensor) => tensor.slice(0, 50, 99);
    assertSame(
      ft.sampleLogits(part(logits()), { seed: part(seed), offset: 3 }),
      part(ft.sampleLogits(logits(), { seed, offset: 3 })),
    );
    const broken = ft.tensor([0, NaN], { device });
    for (const options of [{ seed: seed.at(0) }, { topP: 0.5, minP: 0.5 }])
      assertFails(() => ft.sampleLogits(broken, options).item(), 'INVALID_ARGUMENT', /no class/);
  });
});
