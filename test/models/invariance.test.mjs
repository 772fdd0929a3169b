import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { createModel, Engine } from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { withBatchInvariance } from '../support/invariance.mjs';
import { fixture, idsOf, readJson } from '../support/models.mjs';

onEachDevice("under setBatchInvariant, an engine's log-probabilities", (device) => {
  withBatchInvariance(device);
  const load = fc.record({
    options: fc.record({
      pageSize: fc.integer({ min: 1, max: 20 }),
      prefillTokens: fc.integer({ min: 20, max: 150 }),
      maxBatchSize: fc.integer({ min: 1, max: 4 }),
      cacheTokens: fc.integer({ min: 210, max: 500 }),
      overlapSteps: fc.boolean(),
    }),
    lengths: fc.array(fc.integer({ min: 1, max: 200 }), { minLength: 3, maxLength: 3 }),
  });

  ['gpt2', 'llama-3', 'gemma2', 'gpt-oss', 'deepseek-v3'].forEach((name, seed) => {
    it(`have the bits of a training pass, whatever the batch, the chunks and the pages: ${name}`, async () => {
      const config = {
        ...readJson(fixture(name, 'config.json')),
        max_position_embeddings: 256,
        n_positions: 256,
      };
      const loads = fc.sample(load, { seed, numRuns: 2, unbiased: true });
      ft.manualSeed(seed);
      for (const [i, { options, lengths }] of loads.entries()) {
        const model = createModel(config, { device, dtype: ['float32', 'bfloat16'][i] }).eval();
        const engine = new Engine(model, options);
        const check = async (length) => {
          const prompt = Array.from({ length }, (_, at) => (at * at) % 47);
          const { tokens, logprobs } = await engine.generate(prompt, {
            maxNewTokens: 4,
            temperature: 1,
            stopTokens: [],
          });
          const trained = model
            .forward(idsOf([[...prompt, ...tokens]], device))
            .to('float32')
            .logSoftmax(-1);
          assert.ok(trained.requiresGrad);
          assert.deepEqual(
            logprobs,
            tokens.map((token, at) => trained.at(0, length - 1 + at, token).item()),
          );
        };
        await Promise.all(lengths.map(check));
      }
    });
  });
});
