// Published weights, fetched by name, against the values that test/fixtures/make-published.py stored.
import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { Engine, loadModel, loadTokenizer } from 'flashtrace/models';
import { scratchFolder } from '../support/folder.mjs';
import { assertNear, idsOf, readJson } from '../support/models.mjs';
import { ROOT, runNode } from '../support/process.mjs';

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

describe("the README's commands", () => {
  const at = scratchFolder();
  const printed = (...args) => {
    const { status, stdout, stderr } = runNode([join(ROOT, 'dist', 'cli', 'main.js'), ...args]);
    assert.equal(status, 0, stderr);
    return stdout;
  };

  it('fine-tune a published model on chats so that its held-out loss falls, and run the result', () => {
    const things = 'tea rain chess jazz snow bread maps owls silk clay oars figs'.split(' ');
    const rows = things.map((thing) => ({
      messages: [
        { role: 'system', content: 'Be brief.' },
        { role: 'user', content: `Do you like ${thing}?` },
        { role: 'assistant', content: `Aye, ${thing} it be, matey!` },
      ],
    }));
    writeFileSync(at('chats.jsonl'), rows.map((row) => JSON.stringify(row)).join('\n'));
    const flags = '--lora 8 --steps 8 --batch-size 2 --lr 2e-3'.split(' ');
    const log = printed(
      'finetune',
      'HuggingFaceTB/SmolLM2-135M-Instruct',
      at('chats.jsonl'),
      at('tuned'),
      ...flags,
    );
    const [before, after] = /Held-out loss (\S+) before, and (\S+) after/
      .exec(log)
      .slice(1)
      .map(Number);
    assert.ok(after < before / 2, log);
    assert.match(
      printed(
        'generate',
        at('tuned'),
        'Do you like cats?',
        '--system',
        'Be brief.',
        '--max-new-tokens',
        '12',
      ),
      /Aye/,
    );
  });
});
