import assert from 'node:assert/strict';
import { Engine, loadModel } from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { assertNear, fixture, idsOf } from '../support/models.mjs';

onEachDevice("an engine's sampling", (device) => {
  const load = () => loadModel(fixture('gpt2'), { device, dtype: 'float32' });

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
    model.run = (ids, pass) => run(ids, pass).maskedFill(ids.eq(7).unsqueeze(-1), NaN);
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
