import assert from 'node:assert/strict';
import { scratchFolder } from '../support/folder.mjs';
import { copyModel, fixture, readJson } from '../support/models.mjs';
import { printedBy, samplesIn } from '../support/samples.mjs';

describe('the samples of the docs on models', () => {
  const at = scratchFolder();

  it('run, on a small model in place of the published one', () => {
    const paths = {
      'HuggingFaceTB/SmolLM2-135M-Instruct': copyModel('llama-3', at('model'), {
        max_position_embeddings: 512,
      }),
      'chats.jsonl': fixture('lora', 'chats.jsonl'),
      copy: at('copy'),
      tuned: at('tuned'),
    };
    const blocks = ['pretrained.md', 'generation.md', 'fine-tuning.md']
      .flatMap(samplesIn)
      .map((sample) =>
        sample
          .replace(
            /^import (.*) from (.*);$/gm,
            (_, names, entry) => `const ${names.replace('* as ', '')} = await import(${entry});`,
          )
          .replace(/'([^']*)'/g, (quoted, name) =>
            name in paths ? JSON.stringify(paths[name]) : quoted,
          ),
      );
    assert.match(printedBy(blocks.map((block) => `{${block}}`).join('\n')), /^\[ 1, \d+, 48 \]\n/);
    assert.equal(readJson(at('copy', 'config.json')).model_type, 'llama');
    assert.equal(readJson(at('tuned', 'adapter_config.json')).r, 16);
  });
});
