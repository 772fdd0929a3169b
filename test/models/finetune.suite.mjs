import assert from 'node:assert/strict';
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import * as ft from 'flashtrace';
import { Engine, finetune, loadAdapter, loadModel, loadTokenizer } from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { assertNear, fixture, idsOf, readJson } from '../support/models.mjs';
import { runNode } from '../support/process.mjs';

const WORDS = 'the quick brown fox jumps over lazy dog'.split(' ');
const chat = (...turns) =>
  turns.map((content, i) => ({ role: i % 2 ? 'assistant' : 'user', content }));
const CHATS = WORDS.flatMap((a) =>
  WORDS.slice(0, 3).map((b) => ({ messages: chat(`${a} ${b}`, `lazy ${b}`) })),
);
const PAIRS = WORDS.map((prompt) => ({ prompt, chosen: ' lazy dog', rejected: ' quick fox' }));

onEachDevice('finetune', (device) => {
  const at = scratchFolder();
  const load = (name = 'llama-3') => loadModel(fixture(name), { device, dtype: 'float32' });
  let tokenizer;
  beforeEach(async () => (tokenizer = await loadTokenizer(fixture('tokenizer'))));
  before(() => ft.setDeterministic(true));
  after(() => ft.setDeterministic(false));
  const tune = async (model, options) =>
    finetune(await model, { tokenizer, autocast: false, onProgress() {}, ...options });
  const firstLoss = async (model, data, options) =>
    (await tune(model, { data, steps: 1, lr: 0, ...options })).losses[0];

  /** The summed loss and the count of the odd-numbered parts, with the parts as one sequence. */
  function lossOn(model, ...parts) {
    const marked = parts.flatMap((part, i) =>
      tokenizer.encode(part).map((id) => [id, i % 2 ? id : -100]),
    );
    const logits = model.forward(idsOf([marked.map(([id]) => id)], device));
    const targets = [...marked.slice(1).map(([, target]) => target), -100];
    return [
      ft.crossEntropy(logits, idsOf([targets], device), { reduction: 'sum' }).item(),
      targets.filter((id) => id >= 0).length,
    ];
  }
  const meanOf = (...losses) =>
    losses.reduce((sum, [loss]) => sum + loss, 0) /
    losses.reduce((sum, [, count]) => sum + count, 0);

  for (const [file, microBatchTokens] of [
    ['chats.jsonl', 1024],
    ['chats.parquet', 20],
  ]) {
    it(`gives the losses of peft over 20 steps of LoRA, from ${file}`, async () => {
      const model = await load();
      await loadAdapter(model, fixture('lora'));
      const { losses } = await tune(model, {
        data: fixture('lora', file),
        steps: 20,
        lr: 0.01,
        microBatchTokens,
      });
      assertNear(losses, readJson(fixture('lora', 'losses.json')));
    });
  }

  for (const name of ['phi3', 'gemma3', 'deepseek-v3']) {
    it(`packs rows of each kind so that none sees another, in ${name}`, async () => {
      const model = await load(name);
      const data = [
        { prompt: 'the', completion: ' fox' },
        { messages: chat('dog', 'lazy', 'fox', 'the quick') },
        { text: 'the dog' },
      ];
      const expected = meanOf(
        lossOn(model, 'the', ' fox<end>'),
        lossOn(
          model,
          '<user>dog<end>\n<assistant>',
          'lazy<end>',
          '\n<user>fox<end>\n<assistant>',
          'the quick<end>',
          '\n',
        ),
        lossOn(model, '', 'the dog<end>'),
      );
      assertNear([await firstLoss(model, data)], [expected]);
    });
  }

  it('packs the prompts and completions of T5', async () => {
    const model = await load('t5-gated');
    const data = [
      { prompt: 'the quick fox', completion: 'dog' },
      { prompt: 'over', completion: 'the lazy dog' },
    ];
    const alone = data.map(({ prompt, completion }) => {
      const targets = [...tokenizer.encode(completion), 0];
      const logits = model.forward(idsOf([tokenizer.encode(prompt)], device), {
        decoderIds: idsOf([[1, ...targets.slice(0, -1)]], device),
      });
      return [
        ft.crossEntropy(logits, idsOf([targets], device), { reduction: 'sum' }).item(),
        targets.length,
      ];
    });
    const {
      heldOutLosses: [before, after],
    } = await tune(model, { data, evalData: data, steps: 5, evalEvery: 5, lr: 0.01 });
    assertNear([before.loss], [meanOf(...alone)]);
    assert.ok(after.loss < before.loss);
  });

  it('finds the turns under a template that lays out the last one differently', async () => {
    const model = await load();
    tokenizer.chatTemplate =
      "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}<pad>{% endif %}{{ m.content }}<end>\n{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
    const expected = lossOn(
      model,
      '<user>dog<end>\n<assistant>',
      'lazy<end>',
      '\n<user>fox<end>\n<assistant>',
      '<pad>quick<end>',
    );
    assertNear(
      [await firstLoss(model, [{ messages: chat('dog', 'lazy', 'fox', 'quick') }])],
      [meanOf(expected)],
    );
  });

  it('passes over a turn of weight 0, and a text that is empty', async () => {
    const model = await load();
    const messages = chat('dog', 'lazy', 'fox', 'quick');
    messages[1].weight = 0;
    const expected = lossOn(
      model,
      '<user>dog<end>\n<assistant>lazy<end>\n<user>fox<end>\n<assistant>',
      'quick<end>',
    );
    assertNear([await firstLoss(model, [{ messages }, { text: '' }])], [meanOf(expected)]);
  });

  it('reads chats as chats whatever the file is called, with a BOM, CRLF and blank lines', async () => {
    const rows = CHATS.slice(0, 3);
    writeFileSync(
      at('chats.txt'),
      `\ufeff${rows.map((row) => JSON.stringify(row)).join('\r\n\r\n')}`,
    );
    assert.equal(await firstLoss(load(), at('chats.txt')), await firstLoss(load(), rows));
  });

  it('cuts a text file into windows', async () => {
    const model = await load();
    writeFileSync(at('book.txt'), '<user><pad><user><system><system><pad>');
    const expected = meanOf(
      lossOn(model, '', '<user><pad><user><system>'),
      lossOn(model, '', '<system><pad><end>'),
    );
    assertNear([await firstLoss(model, at('book.txt'), { maxLength: 4 })], [expected]);
  });

  it('lowers the held-out loss in full, and writes a folder that generates', async () => {
    const { heldOutLosses } = await tune(load('gpt2'), {
      data: CHATS,
      output: at('out'),
      epochs: 10,
      lr: 0.02,
    });
    assert.ok(heldOutLosses.at(-1).loss < heldOutLosses[0].loss / 2, JSON.stringify(heldOutLosses));
    assert.match(readFileSync(at('out', 'losses.svg'), 'utf8'), /<polyline[^]*held out/);
    assert.ok(!existsSync(at('out', 'checkpoint.safetensors')));
    const engine = new Engine(await loadModel(at('out'), { device }), {
      tokenizer: await loadTokenizer(at('out')),
    });
    assert.match((await engine.generate(chat('fox the'))).text, /^lazy /);
  });

  it("has DPO's loss, against the model as it started", async () => {
    const model = await load();
    const margins = () =>
      PAIRS.map(
        ({ prompt, chosen, rejected }) =>
          lossOn(model, prompt, `${rejected}<end>`)[0] - lossOn(model, prompt, `${chosen}<end>`)[0],
      );
    const before = margins();
    const { losses, heldOutLosses } = await tune(model, {
      data: PAIRS,
      evalData: PAIRS,
      method: 'dpo',
      beta: 0.2,
      steps: 4,
      lr: 0.01,
      lora: { rank: 2 },
      microBatchTokens: 40,
    });
    const expected = meanOf(
      ...margins().map((margin, i) => [Math.log1p(Math.exp(-0.2 * (margin - before[i]))), 1]),
    );
    assertNear([losses[0], heldOutLosses.at(-1).loss], [Math.LN2, expected]);
    assert.ok(expected < 0.6);
  });

  for (const [title, name, options] of [
    ['LoRA with dropout', 'llama-3', { data: CHATS, lora: { rank: 2, dropout: 0.2 } }],
    ['a mixture in full', 'mixtral', { data: CHATS }],
    ['DPO', 'gpt2', { data: PAIRS, method: 'dpo', lora: { rank: 2 }, merge: true }],
  ]) {
    it(`resumes ${title} with the losses of an unbroken run`, async () => {
      const settings = { ...options, steps: 8, batchSize: 5, lr: 0.01 };
      const unbroken = await tune(load(name), settings);
      const stopper = new AbortController();
      const onProgress = ({ step }) => step === 6 && stopper.abort();
      const first = await tune(load(name), {
        ...settings,
        output: at('out'),
        signal: stopper.signal,
        onProgress,
      });
      assert.deepEqual([first.stopped, first.losses.length], [true, 6]);
      const { states } = await ft.readCheckpoint(at('out', 'checkpoint.safetensors'));
      assert.equal(
        Object.keys(states.model).every((key) => key.includes('.lora_')),
        'lora' in options,
      );

      const model = await load(name);
      await assert.rejects(
        tune(model, { ...settings, output: at('out'), lr: 0.02 }),
        failure('BAD_FILE', /lr was 0.01, and is now 0.02/),
      );
      const resumed = await tune(model, { ...settings, output: at('out') });
      assertNear(resumed.losses, unbroken.losses, 1e-6);
      assert.deepEqual(
        resumed.heldOutLosses.map(({ step }) => step),
        unbroken.heldOutLosses.map(({ step }) => step),
      );
      assert.equal(
        existsSync(at('out', 'adapter_config.json')),
        'lora' in options && !options.merge,
      );
    });
  }

  it('resumes on another day under a template that shows the date, and not with other rows', async () => {
    tokenizer.chatTemplate = `{{ day }}${tokenizer.chatTemplate}`;
    const render = tokenizer.applyChatTemplate.bind(tokenizer);
    const tuneOn = (day, options) => {
      tokenizer.applyChatTemplate = (messages, given) =>
        render(messages, { ...given, variables: { day } });
      return tune(load(), { data: CHATS.slice(0, 4), steps: 2, output: at('out'), ...options });
    };
    const stopper = new AbortController();
    await tuneOn('fox', { signal: stopper.signal, onProgress: () => stopper.abort() });
    await assert.rejects(
      tuneOn('fox', { data: CHATS.slice(1, 5) }),
      failure('BAD_FILE', /whose data was/),
    );
    assert.equal((await tuneOn('dog')).losses.length, 2);
  });

  it('saves on a timer', async () => {
    const onProgress = ({ step }) => assert.ok(step < 3, 'crash');
    const settings = { data: CHATS, steps: 4, output: at('out'), saveEverySeconds: 0 };
    await assert.rejects(tune(load(), { ...settings, onProgress }), /crash/);
    const seen = [];
    await tune(load(), { ...settings, onProgress: ({ step }) => seen.push(step) });
    assert.deepEqual(seen, [2, 3, 4]);
  });

  it('names the line and the cause of a bad row, before any step', async () => {
    const model = await load();
    for (const [line, cause] of [
      ['{"messages": [', /is not JSON/],
      ['[1]', /the row must be an object/],
      ['{"question": "a"}', /needs text, or prompt and completion, or messages.*question/],
      ['{"text": 5}', /text must be a string/],
      ['{"completion": "a"}', /prompt must be a string/],
      ['{"messages": "a"}', /messages must be an array of messages/],
      ['{"messages": [{"role": "bot", "content": "a"}]}', /messages\[0\].role must be .*'bot'/],
      ['{"messages": [{"role": "user"}]}', /messages\[0\].content must be a string/],
      ['{"messages": [{"role": "user", "content": "a"}]}', /no turn of the assistant/],
      [JSON.stringify(PAIRS[0]), /need the method 'dpo'/],
      [
        JSON.stringify({ prompt: 'the', completion: ' dog'.repeat(70) }),
        /tokens, and maxLength is 64/,
      ],
      [Buffer.from([0x7b, 0xff]), /not UTF-8/],
    ]) {
      writeFileSync(
        at('rows.jsonl'),
        Buffer.concat([Buffer.from(`${JSON.stringify(CHATS[0])}\n\n`), Buffer.from(line)]),
      );
      const run = tune(model, { data: at('rows.jsonl'), lora: {}, onProgress: assert.fail });
      await assert.rejects(
        run,
        failure('BAD_FILE', new RegExp(`rows.jsonl, line 3.*${cause.source}`)),
      );
    }
  });

  it('refuses what it cannot train on, and a folder that has other files', async () => {
    writeFileSync(at('empty.jsonl'), '\n');
    writeFileSync(at('rows.parquet'), 'PAR1');
    for (const [name, options, code, pattern] of [
      ['gpt2', { data: at('empty.jsonl') }, 'BAD_FILE', /nothing to learn from/],
      ['gpt2', { data: at('rows.parquet') }, 'BAD_FILE', /rows.parquet cannot be read/],
      ['gpt2', { data: at('absent') }, 'BAD_FILE', /absent cannot be read/],
      ['gpt2', { output: at() }, 'BAD_FILE', /new or empty folder/],
      ['gpt2', { lora: { targetModules: ['q_proj'] } }, 'INVALID_ARGUMENT', /c_attn.*q_proj/],
      ['gpt2', { learningRate: 1 }, 'INVALID_ARGUMENT', /learningRate is not an option/],
      ['gpt2', { lr: 1e30, warmupSteps: 0 }, 'INVALID_ARGUMENT', /smaller lr/],
      ['bert', {}, 'NOT_SUPPORTED', /a decoder or T5/],
    ])
      await assert.rejects(tune(load(name), { data: CHATS, ...options }), failure(code, pattern));
    assert.deepEqual(readdirSync(at()).sort(), ['empty.jsonl', 'rows.parquet']);
  });

  it('saves on SIGTERM, which then ends the process', async () => {
    const program = `
      import { finetune, loadModel, loadTokenizer } from 'flashtrace/models';
      const [folder, tokens, data, output, device] = process.argv.slice(1);
      await finetune(await loadModel(folder, { device }), {
        tokenizer: await loadTokenizer(tokens), data, output, steps: 1000, lora: { rank: 2 },
        onProgress: ({ step }) => step === 2 && process.kill(process.pid, 'SIGTERM'),
      });`;
    const args = [
      fixture('llama-3'),
      fixture('tokenizer'),
      fixture('lora', 'chats.jsonl'),
      at('out'),
      device,
    ];
    const { signal, stderr } = runNode(['--input-type=module', '--eval', program, ...args]);
    assert.equal(signal, 'SIGTERM', stderr);
    assert.ok(readJson(at('out', 'losses.json')).losses.length >= 2);
    assert.ok(existsSync(at('out', 'checkpoint.safetensors')));
    assert.ok(
      (await loadModel(at('out'))).namedParameters().some(([key]) => key.includes('lora_B')),
    );
  });
});
