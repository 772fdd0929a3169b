import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { scratchFolder } from '../support/folder.mjs';
import { copyModel, readJson } from '../support/models.mjs';
import { ROOT } from '../support/process.mjs';
import { printedBy, samplesIn } from '../support/samples.mjs';

describe('the samples of the docs on models', () => {
  const at = scratchFolder();

  it('run, on a small model in place of the published one', () => {
    const page = readFileSync(join(ROOT, 'docs', 'fine-tuning.md'), 'utf8');
    writeFileSync(at('chats.jsonl'), page.match(/^\{"messages".*\n/gm).join(''));
    const paths = {
      'HuggingFaceTB/SmolLM2-135M-Instruct': copyModel('llama-3', at('model'), {
        max_position_embeddings: 512,
      }),
      'chats.jsonl': at('chats.jsonl'),
      copy: at('copy'),
      tuned: at('tuned'),
    };
    const blocks = ['pretrained.md', 'generation.md', 'fine-tuning.md']
      .flatMap((page) => samplesIn(page))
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
