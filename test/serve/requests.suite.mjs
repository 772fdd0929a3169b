import assert from 'node:assert/strict';
import { once } from 'node:events';
import { request } from 'node:http';
import { connect } from 'node:net';
import fc from 'fast-check';
import { Engine } from 'flashtrace/models';
import { serve } from 'flashtrace/serve';
import { engineOf, until } from './support.mjs';

const [REQUESTS, DISTINCT, CLIENTS] = [10_000, 500, 64];

const token = fc.integer({ min: 5, max: 47 });
const STEMS = fc.sample(fc.array(token, { minLength: 12, maxLength: 12 }), { seed: 1, numRuns: 5 });

/** The prompts start alike, so that requests come and go on each other's pages. */
const question = fc.record({
  prompt: fc
    .tuple(fc.constantFrom(...STEMS), fc.nat(12), fc.array(token, { minLength: 1, maxLength: 4 }))
    .map(([stem, length, end]) => [...stem.slice(0, length), ...end]),
  max_tokens: fc.integer({ min: 1, max: 6 }),
  n: fc.constantFrom(1, 1, 1, 2),
  temperature: fc.constantFrom(0, 1, 2),
  top_p: fc.constantFrom(1, 0.8),
  frequency_penalty: fc.constantFrom(0, 1),
  seed: fc.nat(),
});

const optionsOf = ({ max_tokens, n, temperature, top_p, frequency_penalty, seed }) => ({
  maxNewTokens: max_tokens,
  topP: top_p,
  frequencyPenalty: frequency_penalty,
  ...{ n, temperature, seed },
});

describe('10,000 requests, with aborts, dropped sockets and a cache too small for them', () => {
  let alone, engine, server;
  before(async () => {
    const options = { cacheTokens: 160, pageSize: 4, prefillTokens: 64, overlapSteps: true };
    engine = await engineOf('gpt2', { ...options, maxBatchSize: 48 });
    alone = new Engine(engine.model, { sharePrefixes: false });
    server = await serve(engine, { port: 0 });
  });
  after(() => server.close());

  /** Each of these gives the choice, the token's text and the log-probability of each new token. */
  async function* direct(on, body, signal) {
    for await (const piece of on.stream(body.prompt, { ...optionsOf(body), signal }))
      yield [piece.index, engine.tokenizer.decode(piece.tokens), piece.logprobs[0]];
  }
  async function* overHttp(body, signal) {
    const headers = { 'Content-Type': 'application/json' };
    const sent = request(`${server.url}/v1/completions`, {
      method: 'POST',
      headers,
      signal,
      agent: false,
    });
    sent.on('error', () => undefined).end(JSON.stringify({ ...body, stream: true, logprobs: 0 }));
    const [response] = await once(sent, 'response');
    assert.equal(response.statusCode, 200);
    let unread = '';
    for await (const text of response.setEncoding('utf8')) {
      const events = (unread + text).split('\n\n');
      unread = events.pop();
      for (const event of events.filter((one) => one !== 'data: [DONE]')) {
        const [{ index, logprobs }] = JSON.parse(event.slice('data: '.length)).choices;
        yield [index, logprobs.tokens[0], logprobs.token_logprobs[0]];
      }
    }
  }

  /** The tokens of each choice, until the client leaves. */
  async function choicesOf(open, { leaves = 'never', after } = {}) {
    const [stopper, choices] = [new AbortController(), [[], []]];
    if (leaves === 'early') setImmediate(() => stopper.abort());
    try {
      for await (const [index, ...rest] of open(stopper.signal)) {
        choices[index].push(rest);
        if (choices.flat().length !== after) continue;
        if (leaves === 'by abort') stopper.abort();
        if (leaves === 'by break') break;
      }
    } catch (error) {
      if (!stopper.signal.aborted) throw error;
    }
    return choices;
  }

  it('each get the answer that they get alone, and every page comes back', async () => {
    const questions = fc.sample(question, { seed: 2, numRuns: DISTINCT, unbiased: true });
    const expected = [];
    for (const body of questions) expected.push(await choicesOf(() => direct(alone, body)));

    const visit = fc.record({
      which: fc.nat(DISTINCT - 1),
      isDirect: fc.constantFrom(true, true, false),
      leaves: fc.constantFrom('never', 'never', 'never', 'early', 'by abort', 'by break'),
      after: fc.integer({ min: 1, max: 3 }),
    });
    const visits = fc.sample(visit, { seed: 3, numRuns: REQUESTS, unbiased: true }).values();
    let cut = 0;
    const client = async () => {
      for (const { which, isDirect, ...manner } of visits) {
        const body = questions[which];
        const open = (signal) => (isDirect ? direct(engine, body, signal) : overHttp(body, signal));
        (await choicesOf(open, manner)).forEach((got, index) => {
          const wanted = expected[which][index];
          if (manner.leaves === 'never') assert.equal(got.length, wanted.length);
          else if (got.length < wanted.length) cut++;
          got.forEach(([text, logprob], i) => {
            assert.equal(text, wanted[i][0]);
            assert.ok(Math.abs(logprob - wanted[i][1]) < 1e-4);
          });
        });
      }
    };
    await Promise.all(Array.from({ length: CLIENTS }, client));
    await until(() => engine.stats.open === 0);
    assert.equal(engine.stats.heldTokens, 0);
    assert.ok(cut > REQUESTS / 4, `only ${cut} answers were cut short`);
  });
});

describe('a server that closes', () => {
  it('does not wait for good on a body that never comes', async () => {
    const { url, close } = await serve(await engineOf('gpt2'), { port: 0 });
    const socket = connect(Number(new URL(url).port), '127.0.0.1');
    const headers = [
      'Host: localhost',
      'Content-Type: application/json',
      'Content-Length: 9',
      'Expect: 100-continue',
    ];
    socket.write(['POST /v1/completions HTTP/1.1', ...headers, '', ''].join('\r\n'));
    assert.match(String(await once(socket, 'data')), /100 Continue/);
    await Promise.all([close(), once(socket, 'close')]);
  });
});
