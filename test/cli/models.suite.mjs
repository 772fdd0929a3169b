import assert from 'node:assert/strict';
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { Engine, loadModel, loadTokenizer } from 'flashtrace/models';
import { scratchFolder } from '../support/folder.mjs';
import { copyModel, fixture, readJson } from '../support/models.mjs';
import { runNode } from '../support/process.mjs';
import { fails, MAIN, succeeds } from './support.mjs';

describe('flashtrace generate and finetune', () => {
  const at = scratchFolder();

  it('chat, with each line as a turn', async () => {
    const folder = copyModel('llama-3', at('model'));
    const engine = new Engine(await loadModel(folder), { tokenizer: await loadTokenizer(folder) });
    const messages = [];
    for (const content of ['fox', 'dog']) {
      messages.push({ role: 'user', content });
      messages.push({
        role: 'assistant',
        content: (await engine.generate(messages, { maxNewTokens: 3 })).text,
      });
    }
    const args = [MAIN, 'generate', folder, '--max-new-tokens', '3', '--device', 'cpu'];
    const { stdout, stderr } = spawnSync(process.execPath, args, {
      input: 'fox\ndog\n',
      encoding: 'utf8',
    });
    assert.equal(stdout, `${messages[1].content}\n${messages[3].content}\n`, stderr);
  });

  it('save on SIGTERM, go on with the same command, and run the adapter', async () => {
    const [model, data] = [copyModel('llama-3', at('model')), fixture('lora', 'chats.jsonl')];
    const args = [
      'finetune',
      model,
      data,
      at('out'),
      '--eval-data',
      data,
      ...'--lora 2 --steps 40 --lr 0.01'.split(' '),
    ];
    const child = spawn(process.execPath, [MAIN, ...args]);
    await once(child.stderr, 'data');
    child.kill('SIGTERM');
    assert.deepEqual(await once(child, 'exit'), [143, null]);
    const { losses } = readJson(at('out', 'losses.json'));
    assert.ok(losses.length < 40);

    const [before, after] = /Held-out loss (\S+) before, and (\S+) after/
      .exec(runNode([MAIN, ...args]).stdout)
      .slice(1)
      .map(Number);
    assert.ok(after < before);
    assert.deepEqual(readJson(at('out', 'losses.json')).losses.slice(0, losses.length), losses);
    assert.match(
      succeeds(['generate', at('out'), 'the fox', '--raw', '--max-new-tokens', '2']),
      /^the fox/,
    );
  });

  it('take a chat template from a file, and save it with the model', () => {
    const template = '{% for m in messages %}<{{ m.role }}> {{ m.content }}<end>{% endfor %}';
    writeFileSync(at('template'), template);
    const flags = ['--steps', '1', '--chat-template', at('template'), '--save-dtype', 'float32'];
    const { status, stderr } = runNode([
      MAIN,
      'finetune',
      copyModel('gpt2', at('model')),
      fixture('lora', 'chats.jsonl'),
      at('out'),
      ...flags,
    ]);
    assert.equal(status, 0, stderr);
    assert.equal(readFileSync(at('out', 'chat_template.jinja'), 'utf8'), template);
    assert.equal(readJson(at('out', 'config.json')).dtype, 'float32');
  });

  it('exit with 2 on a bad flag, and with 1 on a bad file', () => {
    fails(['generate', at(), '--top-p', '2'], 2, /--top-p must be a number from 0 to 1/);
    fails(['finetune', at()], 2, /MODEL DATA OUTPUT/);
    fails(['generate', at(), 'fox'], 1, /config.json does not exist/);
  });
});
