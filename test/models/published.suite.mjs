// Published weights, fetched by name, against the values that test/fixtures/make-published.py stored.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { Engine, loadModel, loadTokenizer } from 'flashtrace/models';
import { assertNear, idsOf, readJson } from '../support/models.mjs';
import { ROOT } from '../support/process.mjs';

const { texts, models } = readJson(ROOT, 'test', 'fixtures', 'published.json');
const sample = (values) =>
  Array.from({ length: 32 }, (_, i) => values[Math.floor((i * values.length) / 32)]);

describe('published weights', () => {
  for (const [name, expected] of Object.entries(models)) {
    it(`${name} computes what it does in transformers`, () =>
      ft.scope(async () => {
        const device = ft.bestDevice();
        const model = await loadModel(name, { device, dtype: 'float32' });
        const tokenizer = await loadTokenizer(name);
        assert.deepEqual(
          texts.map((text) => tokenizer.encode(text)),
          expected.encoded,
        );
        const { prompt } = expected;
        const ids =
          typeof prompt === 'string'
            ? tokenizer.encode(prompt)
            : tokenizer.applyChatTemplate(prompt, { addGenerationPrompt: true });
        assert.deepEqual(ids, expected.ids);

        const input = idsOf([ids], device);
        const options = { decoderIds: model.config.model_type === 't5' ? input : undefined };
        assertNear(
          sample(ft.noGrad(() => model.forward(input, options)).dataSync()),
          expected.output,
        );
        const engine = new Engine(model, { tokenizer, cacheTokens: 256 });
        if (expected.tokens) {
          const { tokens, text } = await engine.generate(prompt, {
            maxNewTokens: 12,
            temperature: 0,
          });
          assert.deepEqual({ tokens, text }, { tokens: expected.tokens, text: expected.text });
        }
        if (expected.embeddings)
          assertNear(sample((await engine.embed(texts)).flat()), expected.embeddings);
      }));
  }
});
