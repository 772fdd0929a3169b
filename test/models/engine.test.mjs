import assert from 'node:assert/strict';
import { setImmediate as nextTurn } from 'node:timers/promises';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { Engine, loadModel, loadTokenizer } from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { failure } from '../support/errors.mjs';
import { assertNear, fixture, idsOf } from '../support/models.mjs';

const PROMPT = [9, 20, 31];

onEachDevice('Engine', (device) => {
  let model, tokenizer, engine;
  const load = (name) => loadModel(fixture(name), { device, dtype: 'float32' });
  before(async () => (tokenizer = await loadTokenizer(fixture('tokenizer'))));
  beforeEach(async () => (engine = new Engine((model = await load('gpt2')), { tokenizer })));
  const logprobsAfter = (ids) =>
    model
      .forward(idsOf([ids], device))
      .at(0, ids.length - 1)
      .logSoftmax(-1)
      .toArray();
  const all = async (pieces) => {
    const seen = [];
    for await (const piece of pieces) seen.push(piece);
    return seen;
  };

  /** Makes the model answer with `text`, and then its end token. */
  function script(text) {
    const tokens = [...tokenizer.encode(text), 0];
    const table = ft.tensor(
      Array.from({ length: 64 }, (_, at) =>
        Array.from({ length: 48 }, (_, id) => Number(id === tokens[at + 1 - PROMPT.length])),
      ),
      { device },
    );
    model.run = (_ids, { positions, logitsAt }) =>
      table.at(logitsAt ? positions.flatten().at(logitsAt) : positions);
  }

  it("gives the model's own log-probabilities, without dropout and whatever the sampling", async () => {
    model.train();
    const { tokens, logprobs, finishReason } = await engine.generate(PROMPT, {
      maxNewTokens: 5,
      temperature: 2,
      topK: 9,
      seed: 1,
      stopTokens: [],
    });
    assert.deepEqual([model.training, finishReason], [true, 'length']);
    model.eval();
    assertNear(
      logprobs,
      tokens.map((token, i) => logprobsAfter([...PROMPT, ...tokens.slice(0, i)])[token]),
    );
  });

  it('draws in proportion, among the tokens that topK, topP and minP leave', async () => {
    const ranked = logprobsAfter(PROMPT)
      .map((logprob, token) => ({ token, p: Math.exp(logprob / 2) }))
      .sort((a, b) => b.p - a.p);
    const mass = (count) => ranked.slice(0, count).reduce((sum, { p }) => sum + p, 0);
    const logits = ft.keep(ft.tensor([logprobsAfter(PROMPT)], { device }));
    model.run = (_ids, { logitsAt }) => logits.repeat([logitsAt.numel(), 1]);
    for (const cut of [
      { topK: 3 },
      { topP: (mass(2) + mass(3)) / 2 / mass(48) },
      { minP: (ranked[2].p + ranked[3].p) / 2 / ranked[0].p },
    ]) {
      const { choices } = await engine.generate(PROMPT, {
        ...cut,
        temperature: 2,
        n: 400,
        seed: 3,
        maxNewTokens: 1,
      });
      const shares = ranked.map(
        ({ token }) => choices.filter(({ tokens }) => tokens[0] === token).length / 400,
      );
      assertNear(
        shares.slice(0, 3),
        ranked.slice(0, 3).map(({ p }) => p / mass(3)),
        0.08,
      );
      assert.ok(shares.slice(3).every((share) => share === 0));
    }
  });

  it('applies each penalty', async () => {
    for (const [options, penalise] of [
      [{ repetitionPenalty: 3 }, (x, count, seen) => (seen ? (x > 0 ? x / 3 : x * 3) : x)],
      [
        { presencePenalty: -2, frequencyPenalty: 1.1 },
        (x, count) => (count ? x + 2 - 1.1 * count : x),
      ],
    ]) {
      const { tokens } = await engine.generate(PROMPT, {
        ...options,
        maxNewTokens: 8,
        stopTokens: [],
      });
      const logits = model.forward(idsOf([[...PROMPT, ...tokens]], device)).toArray()[0];
      tokens.forEach((token, i) => {
        const countOf = (id) => tokens.slice(0, i).filter((other) => other === id).length;
        const scores = logits[i + 2].map((x, id) =>
          penalise(x, countOf(id), countOf(id) > 0 || PROMPT.includes(id)),
        );
        assert.equal(token, scores.indexOf(Math.max(...scores)));
      });
    }
  });

  it('takes its defaults and its list of end tokens from generation_config.json', async () => {
    const sampled = await engine.generate(PROMPT, {
      temperature: 3,
      topK: 20,
      seed: 5,
      maxNewTokens: 9,
    });
    const end = sampled.tokens.findLastIndex(
      (token, i) => sampled.tokens.indexOf(token) === i && i < 8,
    );
    model.generationConfig = {
      do_sample: true,
      temperature: 3,
      top_k: 20,
      eos_token_id: [0, sampled.tokens[end]],
    };
    const { tokens, finishReason } = await engine.generate(PROMPT, { seed: 5 });
    assert.deepEqual([tokens, finishReason], [sampled.tokens.slice(0, end + 1), 'stop']);
  });

  it('streams whole characters, and stops at a string that spans tokens', async () => {
    script('é the é lazy dog');
    const pieces = await all(engine.stream(PROMPT, { stop: 'the fox' }));
    assert.ok(pieces.every(({ text }) => !text.includes('\ufffd')));
    assert.equal(pieces.map(({ text }) => text).join(''), 'é the é lazy dog');
    assert.deepEqual(pieces.map(({ finishReason }) => finishReason).filter(Boolean), ['stop']);
    const { text, finishReason } = await engine.generate(PROMPT, { stop: ['dog', 'é la'] });
    assert.deepEqual([text, finishReason], ['é the ', 'stop']);
  });

  it('answers a chat through its template', async () => {
    const [chat, laidOut] = [[{ role: 'user', content: 'fox' }], '<user>fox<end>\n<assistant>'];
    assert.deepEqual(
      await engine.generate(chat, { maxNewTokens: 4 }),
      await engine.generate(laidOut, { maxNewTokens: 4 }),
    );
  });

  it('runs concurrent requests in the same steps', async () => {
    await Promise.all(
      [2, 3, 4, 5].map((id) => engine.generate([id, id], { maxNewTokens: 10, stopTokens: [] })),
    );
    assert.equal(engine.stats.steps, 10);
  });

  it('gives each request the answer that it gets alone, in a cache too small for them all', async () => {
    const request = fc.record({
      prompt: fc.array(fc.nat(47), { minLength: 1, maxLength: 12 }),
      maxNewTokens: fc.integer({ min: 1, max: 8 }),
      seed: fc.nat(),
      frequencyPenalty: fc.constantFrom(0, 2),
      leavesAfter: fc.nat(12),
    });
    const requests = fc.sample(request, { seed: 1, numRuns: 16 });
    model = await load('phi3');
    const small = { cacheTokens: 30, pageSize: 2, prefillTokens: 5, maxBatchSize: 4 };
    const [roomy, ...tights] = [
      { sharePrefixes: false },
      { ...small, overlapSteps: false },
      { ...small, overlapSteps: true },
    ].map((options) => new Engine(model, options));
    const answer = async (on, { prompt, leavesAfter, ...options }) => {
      const tokens = [];
      for await (const piece of on.stream(prompt, { ...options, temperature: 1 }))
        if (tokens.push(...piece.tokens) > leavesAfter) break;
      return tokens;
    };
    const alone = [];
    for (const one of requests) alone.push(await answer(roomy, one));
    for (const tight of tights) {
      assert.deepEqual(await Promise.all(requests.map((one) => answer(tight, one))), alone);
      assert.deepEqual([tight.stats.open, tight.stats.heldTokens], [0, 0]);
    }
  });

  it('queues a step before the last one is read, and none past the length of an answer', async () => {
    for (const overlapSteps of [false, true]) {
      engine = new Engine(model, { overlapSteps });
      const queued = [];
      const pieces = engine.stream(PROMPT, { maxNewTokens: 3, stopTokens: [] });
      while (!(await pieces.next()).done) queued.push(engine.stats.steps);
      assert.deepEqual(queued, overlapSteps ? [2, 3, 3] : [1, 2, 3]);
    }
  });

  it('lets the event loop turn during a long step', async () => {
    const run = model.run.bind(model);
    const square = ft.keep(ft.ones(Array(2).fill(device === 'cpu' ? 1024 : 8192), { device }));
    model.run = (ids, pass) => run(ids, pass).add(square.matmul(square).mean().mul(0));
    // The driver waits for the GPU when it loads a kernel, which it does at the first launch.
    await new Engine(model).generate(PROMPT, { maxNewTokens: 1 });
    let [turns, isDone] = [0, false];
    const answer = engine.generate(PROMPT, { maxNewTokens: 1 }).finally(() => (isDone = true));
    for (; !isDone; await nextTurn()) turns++;
    await answer;
    assert.ok(turns > 20, `${turns} turns`);
  });

  if (device === 'cpu')
    it('reads nothing to the host in the steps of a mixture, which would hold the event loop', async () => {
      for (const name of ['mixtral', 'qwen3-moe', 'gpt-oss', 'deepseek-v3']) {
        const mixture = await load(name);
        mixture.run = ft.compile(mixture.run.bind(mixture), { fullgraph: true });
        const options = { maxNewTokens: 3, stopTokens: [] };
        assert.equal((await new Engine(mixture).generate(PROMPT, options)).tokens.length, 3);
      }
    });

  it('lets the event loop turn while it embeds for several callers', async () => {
    const encoder = await load('modernbert');
    engine = new Engine(encoder, { tokenizer });
    const texts = ['fox', 'the quick fox'];
    const expected = [await engine.embed([texts[0]]), await engine.embed([texts[1]])];
    const encode = encoder.encode.bind(encoder);
    const square = ft.keep(ft.ones(Array(2).fill(device === 'cpu' ? 1024 : 8192), { device }));
    const turns = [0];
    encoder.encode = (...args) => {
      turns.push(0);
      return encode(...args).add(square.matmul(square).mean().mul(0));
    };
    let isDone = false;
    const vectors = Promise.all(texts.map((text) => engine.embed([text])));
    vectors.finally(() => (isDone = true));
    for (; !isDone; await nextTurn()) turns[turns.length - 1]++;
    assert.deepEqual(await vectors, expected);
    assert.ok(turns.length === 3 && turns[1] > 20 && turns[2] > 20, `${turns} turns`);
  });

  it('goes on after a step that fails', async () => {
    engine = new Engine(model, { overlapSteps: true, pageSize: 1 });
    const options = { maxNewTokens: 5, stopTokens: [] };
    const expected = await new Engine(model).generate(PROMPT, options);
    for (const failing of [0, 2]) {
      let calls = 0;
      model.run = (...args) =>
        calls++ === failing
          ? assert.fail('broken')
          : Object.getPrototypeOf(model).run.apply(model, args);
      await assert.rejects(engine.generate(PROMPT, options), /broken/);
      assert.deepEqual((await engine.generate(PROMPT, options)).tokens, expected.tokens);
    }
  });

  it('frees the pages of an aborted request at once, and goes on with the others', async () => {
    const stopper = new AbortController();
    const options = { maxNewTokens: 30, stopTokens: [] };
    const pieces = engine.stream(PROMPT, { ...options, signal: stopper.signal });
    await pieces.next();
    assert.equal(engine.stats.heldTokens, 16);
    const other = engine.generate([4], options);
    stopper.abort(new Error('enough'));
    assert.equal(engine.stats.heldTokens, 0);
    await assert.rejects(pieces.next(), /enough/);
    await assert.rejects(engine.generate(PROMPT, { signal: stopper.signal }), /enough/);
    assert.equal((await other).tokens.length, 30);
  });

  it("outlives a caller's scope and its own disposal, and sees changed weights", async () => {
    const options = { maxNewTokens: 3, stopTokens: [] };
    const first = await ft.scope(() => engine.generate(PROMPT, options));
    const open = engine.generate(PROMPT, options);
    engine.dispose();
    await assert.rejects(open, failure('DISPOSED'));
    assert.deepEqual(await engine.generate(PROMPT, options), first);
    ft.noGrad(() => model.transformer.ln_f.weight.fill_(NaN));
    await assert.rejects(
      engine.generate(PROMPT, options),
      failure('INVALID_ARGUMENT', /not finite/),
    );
    assert.equal(engine.stats.heldTokens, 0);
  });

  it('refuses a bad request by name', async () => {
    for (const [prompt, options, code, pattern] of [
      ['', {}, 'INVALID_ARGUMENT', /has no tokens/],
      [[48], {}, 'INVALID_ARGUMENT', /from 0 to 47/],
      [[{ role: 'user' }], {}, 'INVALID_ARGUMENT', /role and content/],
      [
        PROMPT,
        { maxNewTokens: 62 },
        'INVALID_ARGUMENT',
        /3 tokens and 62 new ones do not fit the model's context, 64/,
      ],
      [PROMPT, { topP: 2 }, 'INVALID_ARGUMENT', /topP must be/],
      [PROMPT, { top_k: 2 }, 'INVALID_ARGUMENT', /top_k is not an option/],
      [PROMPT, { jsonSchema: '{}' }, 'INVALID_ARGUMENT', /jsonSchema must be an object/],
    ])
      await assert.rejects(engine.generate(prompt, options), failure(code, pattern));
    await assert.rejects(
      new Engine(model).generate('fox'),
      failure('INVALID_ARGUMENT', /needs a tokenizer/),
    );
    await assert.rejects(engine.embed(['fox']), failure('NOT_SUPPORTED', /needs an encoder/));
    model.generationConfig = { num_beams: 4 };
    await assert.rejects(engine.generate(PROMPT), failure('NOT_SUPPORTED', /num_beams/));
  });
});
