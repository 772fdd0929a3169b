import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addLora, Engine, loadModel } from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { assertNear, fixture, idsOf } from '../support/models.mjs';

const PROMPT = Array.from({ length: 14 }, (_, i) => 5 + i);
const OPTIONS = { maxNewTokens: 3, stopTokens: [] };

onEachDevice("an engine's shared prefixes", (device) => {
  let model, engine, computed;

  /** Counts in `computed` the tokens that an engine gives the model. */
  async function load(name, options) {
    model = await loadModel(fixture(name), { device, dtype: 'float32' });
    engine = new Engine(model, { pageSize: 4, overlapSteps: false, ...options });
    const run = model.run.bind(model);
    model.run = (ids, pass) => ((computed += ids.numel()), run(ids, pass));
  }

  /** Checks an answer against an engine that shares nothing, and gives how much of its prompt was computed. */
  async function prefilled(prompt, options = OPTIONS) {
    const expected = await new Engine(model, { sharePrefixes: false }).generate(prompt, options);
    computed = 0;
    const { choices } = await engine.generate(prompt, options);
    choices.forEach(({ tokens, logprobs }, i) => {
      assert.deepEqual(tokens, expected.choices[i].tokens);
      assertNear(logprobs, expected.choices[i].logprobs, 1e-5);
    });
    return computed - choices.length * (options.maxNewTokens - 1);
  }

  it('are the full pages that prompts and answers start with', async () => {
    await load('llama-3');
    assert.equal(await prefilled(PROMPT), 14);
    assert.equal(await prefilled(PROMPT), 2);
    assert.equal(await prefilled(PROMPT.slice(0, 12)), 4);
    assert.equal(await prefilled(PROMPT.with(9, 40)), 6);
    assert.equal(await prefilled(PROMPT.with(0, 40)), 14);
    const { tokens } = await engine.generate(PROMPT, OPTIONS);
    assert.equal(await prefilled([...PROMPT, ...tokens, 7]), 2);
  });

  it('serve all n answers from one pass over the prompt', async () => {
    await load('llama-3', { prefillTokens: 5, cacheTokens: 32 });
    assert.equal(
      await prefilled(PROMPT, { ...OPTIONS, maxNewTokens: 2, n: 5, temperature: 1, seed: 1 }),
      14 + 4 * 2,
    );
  });

  it('give way to new requests from their ends, the least recently used first', async () => {
    await load('llama-3', { cacheTokens: 24 });
    await prefilled(PROMPT);
    await prefilled(PROMPT.toReversed());
    assert.equal(await prefilled(PROMPT), 6);
  });

  it('are dropped by every kind of change to the weights', async () => {
    await load('llama-3');
    const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.01 });
    const train = () => {
      optimizer.zeroGrad();
      model
        .forward(idsOf([PROMPT], device))
        .pow(2)
        .mean()
        .backward();
      optimizer.step();
    };
    const compiled = ft.compile(train);
    const { weight } = model.inputEmbeddings;
    const original = await loadModel(fixture('llama-3'), { device, dtype: 'float32' });
    await prefilled(PROMPT);
    for (const change of [
      train,
      compiled,
      compiled,
      compiled,
      () => weight.detach().select(0, PROMPT[0]).mul_(-1),
      () => model.loadStateDict(original.stateDict()),
      () => model.to('bfloat16').to('float32'),
      () => addLora(model, { rank: 2 }),
    ]) {
      change();
      assert.deepEqual([await prefilled(PROMPT), await prefilled(PROMPT)], [14, 2], `${change}`);
    }
  });

  it('leave out the pages of a request that was open during such a change', async () => {
    await load('llama-3');
    const open = engine.stream(PROMPT, { ...OPTIONS, maxNewTokens: 12 });
    const tokens = [...(await open.next()).value.tokens];
    model.inputEmbeddings.weight.detach().mul_(-1);
    const other = engine.generate([4], OPTIONS);
    for await (const piece of open) tokens.push(...piece.tokens);
    await other;
    assert.equal(await prefilled([...PROMPT, ...tokens]), 26);
  });

  it('are kept apart where a longer sequence has other keys', async () => {
    await load('phi3');
    const { staleAfter } = model.cacheShape;
    const long = Array.from({ length: staleAfter + 2 }, (_, i) => 5 + i);
    for (const prompt of [long.slice(0, 6), long])
      assert.equal(await prefilled(prompt), prompt.length);
    await prefilled(long.slice(0, staleAfter - 1));
    assert.equal(await prefilled(long.slice(0, 6)), 2);
  });
});
