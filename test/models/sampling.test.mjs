import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { Engine, loadModel } from 'flashtrace/models';
import { draw, keepTopK, keepTopP, WHOLE_MASS } from '../../dist/models/engine/draw.js';
import { onEachDevice } from '../support/devices.mjs';
import { assertNear, fixture, idsOf } from '../support/models.mjs';

onEachDevice("an engine's sampling", (device) => {
  const load = () => loadModel(fixture('gpt2'), { device, dtype: 'float32' });

  it('cuts a large vocabulary where a sort would', () => {
    const settings = fc.sample(
      fc.record({
        spread: fc.constantFrom(0.01, 1, 3),
        temperature: fc.constantFrom(1, 1.7, 50),
        k: fc.constantFrom(1, 2, 50, 5000),
        p: fc.constantFrom(1e-6, 0.5, 0.9, 0.99),
      }),
      { seed: 1, numRuns: 12 },
    );
    const column = (pick, dtype) =>
      ft.tensor(
        settings.map((one) => [pick(one)]),
        { dtype, device },
      );
    ft.manualSeed(1);
    const scores = ft
      .randn([settings.length, 9000], { device })
      .mul(column(({ spread }) => spread));
    const temperatures = column(({ temperature }) => temperature);
    const [byK, byP] = [
      keepTopK(
        scores,
        temperatures,
        column(({ k }) => k, 'int32'),
      ),
      keepTopP(
        scores,
        temperatures,
        column(({ p }) => Math.ceil(p * WHOLE_MASS), 'int32'),
      ),
    ].map((kept) => kept.toArray());
    scores.toArray().forEach((row, i) => {
      const { temperature, k, p } = settings[i];
      const sorted = row.toSorted((a, b) => b - a);
      let total = 0;
      const sums = sorted.map((score) => (total += Math.exp((score - sorted[0]) / temperature)));
      const leastAt = (mass) => sorted[sums.findIndex((sum) => sum >= mass * total)];
      // Scores within one step of the 24-bit key tie, and the masses are rounded.
      const step = Math.min(32 * temperature, 256) * 2 ** -23;
      for (const [kept, surely, possibly] of [
        [byK[i], sorted[k - 1], sorted[k - 1] - step],
        [byP[i], leastAt(p - 1e-6), leastAt(p + 1e-6) - step],
      ])
        assert.ok(
          row.every((score, j) => (kept[j] === score ? score >= possibly : score < surely)),
        );
    });
  });

  it('draws in proportion across a large vocabulary', () => {
    const shares = { 3: 0.1, 200: 0.3, 259: 0.25, 456: 0.05, 599: 0.3 };
    const rows = 3000;
    const scores = ft.tensor([Array.from({ length: 600 }, (_, id) => Math.log(shares[id] ?? 0))], {
      device,
    });
    const all = (value, dtype) => ft.full([rows, 1], value, { dtype, device });
    const tokens = draw(scores.expand([rows, 600]), {
      temperature: all(1, 'float32'),
      minP: all(0, 'float32'),
      isGreedy: all(0, 'int32'),
      seed: all(7, 'int32'),
      offset: ft.arange(rows, { device }).unsqueeze(1),
    }).toArray();
    assert.ok(tokens.every((token) => token in shares));
    const shareOf = (id) => tokens.filter((token) => token === Number(id)).length / rows;
    assertNear(Object.keys(shares).map(shareOf), Object.values(shares), 0.03);
  });

  it('gives each request of a batch its own settings and draws', async () => {
    const engine = new Engine(await load());
    const requests = [
      { temperature: 0 },
      { temperature: 1e-40 },
      { topK: 1, temperature: 5 },
      { topP: 0, temperature: 5 },
      { minP: 1, temperature: 5 },
      { temperature: 1e300 },
      { temperature: 2, topK: 2 ** 40, topLogprobs: 2 },
      { temperature: 2, topP: 0.7, repetitionPenalty: 1e300 },
      { temperature: 0, presencePenalty: 3 },
    ].map((options) => ({ ...options, seed: 2, maxNewTokens: 6, stopTokens: [] }));
    const tokensOf = async (options) => (await engine.generate([9, 20], options)).tokens;
    const together = await Promise.all(requests.map(tokensOf));
    for (const [i, options] of requests.entries())
      assert.deepEqual(together[i], await tokensOf(options));
    for (const tokens of together.slice(1, 5)) assert.deepEqual(tokens, together[0]);
    assert.notDeepEqual(together[6], await tokensOf({ ...requests[6], seed: 2 + 2 ** 32 }));
  });

  it('lists the likeliest tokens', async () => {
    const model = await load();
    const options = { maxNewTokens: 1, temperature: 3, topLogprobs: 4 };
    const { topLogprobs } = await new Engine(model).generate([9, 20], options);
    const { values, indices } = model
      .forward(idsOf([[9, 20]], device))
      .at(0, 1)
      .logSoftmax(-1)
      .topk(4);
    assert.deepEqual(
      topLogprobs[0].map(({ token }) => token),
      indices.toArray(),
    );
    assertNear(
      topLogprobs[0].map(({ logprob }) => logprob),
      values,
    );
  });

  it('fails only the request whose logits are not finite', async () => {
    const model = await load();
    const run = model.run.bind(model);
    model.run = (ids, pass) => run(ids, pass).maskedFill(ids.eq(7), NaN);
    const engine = new Engine(model);
    const options = { maxNewTokens: 1, topP: 0.5, topK: 5, frequencyPenalty: 1 };
    const results = await Promise.allSettled(
      [[7], [8]].map((ids) => engine.generate(ids, options)),
    );
    assert.deepEqual(
      results.map(({ status }) => status),
      ['rejected', 'fulfilled'],
    );
  });
});
