import assert from 'node:assert/strict';
import { once } from 'node:events';
import { get } from 'node:http';
import { createRequire } from 'node:module';
import { connect } from 'node:net';
import { Readable } from 'node:stream';
import * as ft from 'flashtrace';
import { Engine } from 'flashtrace/models';
import { createHandler, serve } from 'flashtrace/serve';
import { failure } from '../support/errors.mjs';
import { CHAT, engineOf, posting, refusal, until } from './support.mjs';

describe('the server', () => {
  const LONG = { prompt: [9], max_tokens: 60, ignore_eos: true };
  let engine, server;
  before(async () => (engine = await engineOf('gpt2')));
  afterEach(() => server?.close());

  const listening = async (options) => (server = await serve(engine, { port: 0, ...options })).url;
  const handling = (options) => {
    const handler = createHandler(engine, options);
    return (path, init) => handler(new Request(`http://app.test${path}`, init));
  };

  it('is one instance by import and require, and leaves the globals alone', async () => {
    assert.equal(createRequire(import.meta.url)('flashtrace/serve').serve, serve);
    const before = [Request, Response, ft.getRngState()];
    const url = await listening();
    assert.match(url, /^http:\/\/127\.0\.0\.1:\d+$/);
    await fetch(`${url}/v1/completions`, posting({ prompt: 'a', max_tokens: 1, temperature: 1 }));
    assert.deepEqual([Request, Response, ft.getRngState()], before);
  });

  it('names the field that it cannot honour', async () => {
    const call = handling({ modelName: 'mine' });
    const chat = (fields) => call('/v1/chat/completions', posting({ messages: CHAT, ...fields }));
    const user = (content) => ({ messages: [{ role: 'user', content }] });
    for (const [fields, code, param = Object.keys(fields)[0]] of [
      [{ tools: [{ type: 'function' }] }, 'unsupported_parameter'],
      [{ logit_bias: { 5: 100 } }, 'unsupported_parameter'],
      [{ reasoning_effort: 'low' }, 'unsupported_parameter'],
      [{ constructor: 1 }, 'unsupported_parameter'],
      [{ temperature: '1' }, 'invalid_value'],
      [{ n: 129 }, 'invalid_value'],
      [{ stop: [''] }, 'invalid_value'],
      [{ top_logprobs: 2 }, 'invalid_value'],
      [{ messages: null }, 'missing_required_parameter'],
      [{ messages: [{ role: 'end', content: '' }] }, 'invalid_value', 'messages[0].role'],
      [user([{ type: 'image_url' }]), 'invalid_value', 'messages[0].content[0].type'],
      [user('a '.repeat(40)), 'context_length_exceeded'],
      [user('a'.repeat(1e6)), 'context_length_exceeded'],
      [{ max_tokens: 64, stream: true }, 'context_length_exceeded', 'messages'],
    ])
      assert.deepEqual(await refusal(chat(fields)), [400, code, param]);
    assert.deepEqual(await refusal(chat({ model: 'other' })), [404, 'model_not_found', 'model']);
    assert.deepEqual(await refusal(call('/v1/images')), [404, 'unknown_url', null]);
    for (const body of ['{', '[]', `{"user":${'['.repeat(1e5)}${']'.repeat(1e5)}}`])
      assert.deepEqual(await refusal(call('/v1/completions', posting(body))), [
        400,
        'invalid_json',
        null,
      ]);
    for (const fields of [{ prompt: [48] }, { prompt: [] }, { echo: true, prompt: 'a' }])
      assert.equal(
        (await refusal(call('/v1/completions', posting(fields))))[2],
        Object.keys(fields)[0],
      );

    const neutral = {
      model: 'mine',
      tools: [],
      logit_bias: {},
      user: 'u',
      stop: null,
      audio: null,
    };
    const { usage } = await (await chat({ ...neutral, ignore_eos: true })).json();
    assert.equal(usage.total_tokens, engine.maxLength);
  });

  it('needs a key for any host but loopback, and then for all but its health', async () => {
    for (const host of ['0.0.0.0', '::', '127.0.0.1.test'])
      await assert.rejects(serve(engine, { host }), failure('INVALID_ARGUMENT', /needs an apiKey/));
    await assert.rejects(serve(engine, { apiKey: '' }), failure('INVALID_ARGUMENT', /apiKey must/));
    await assert.rejects(serve(new Engine(engine.model)), failure('INVALID_ARGUMENT', /tokenizer/));
    const url = await listening({ apiKey: 'key' });
    const statusOf = async (path, Authorization = '') =>
      (await fetch(url + path, { headers: { Authorization } })).status;
    for (const path of ['/v1/models', '/metrics']) {
      const statuses = ['', 'Bearer ke', 'key', 'Bearer key'].map((key) => statusOf(path, key));
      assert.deepEqual(await Promise.all(statuses), [401, 401, 401, 200]);
    }
    assert.equal(await statusOf('/health'), 200);
    const port = Number(new URL(url).port);
    await assert.rejects(serve(engine, { port }), failure('INVALID_ARGUMENT', /EADDRINUSE/));
  });

  it('answers only the web pages that it was told to', async () => {
    const url = await listening({ allowedOrigins: ['https://mine.test'] });
    const post = (headers) => fetch(`${url}/v1/completions`, posting({ prompt: 'a' }, { headers }));
    const { steps } = engine.stats;
    for (const headers of [
      { Origin: 'https://other.test' },
      { Origin: 'null' },
      { 'Sec-Fetch-Site': 'cross-site' },
    ])
      assert.deepEqual(await refusal(post(headers)), [403, 'origin_not_allowed', null]);
    for (const type of ['text/plain', 'text/plain; application/json', 'multipart/form-data'])
      assert.equal((await refusal(post({ 'Content-Type': type })))[0], 415);
    for (const [Host, status] of [
      ['other.test', 403],
      ['localhost:80', 200],
      ['[::1]', 200],
    ]) {
      const [response] = await once(get(`${url}/v1/models`, { headers: { Host } }), 'response');
      assert.equal(response.resume().statusCode, status);
    }
    assert.equal(engine.stats.steps, steps);
    const headers = { Origin: 'https://mine.test' };
    for (const allowed of [
      post(headers),
      fetch(`${url}/v1/completions`, { method: 'OPTIONS', headers }),
    ]) {
      assert.ok((await allowed).ok);
      assert.equal((await allowed).headers.get('Access-Control-Allow-Origin'), headers.Origin);
    }
  });

  it('refuses a large body, whether or not its length is declared', async () => {
    const url = await listening({ maxBodyBytes: 100 });
    for (const [length, status] of [
      [1, 200],
      [100, 413],
      [5e6, 413],
    ]) {
      const whole = posting({ prompt: 'a', max_tokens: 1, user: 'u'.repeat(length) });
      const chunked = { ...whole, body: Readable.from([Buffer.from(whole.body)]), duplex: 'half' };
      for (const init of [whole, chunked])
        assert.equal((await fetch(`${url}/v1/completions`, init)).status, status);
    }
  });

  it('refuses requests while its queue is full, and counts what it does', async () => {
    const call = handling({ maxQueue: 3 });
    const complete = (fields) => call('/v1/completions', posting({ ...LONG, ...fields }));
    const open = await complete({ n: 2, stream: true });
    assert.deepEqual(await refusal(complete({ n: 2 })), [429, 'queue_full', null]);
    assert.deepEqual(await refusal(complete({ n: 4 })), [400, 'invalid_value', 'n']);
    assert.match(await open.text(), /\ndata: \[DONE\]\n\n$/);
    assert.equal((await complete({ n: 3, max_tokens: 1 })).status, 200);
    const lines = (await (await call('/metrics')).text()).split('\n');
    for (const line of [
      'requests_total{path="/v1/completions",status="429"} 1',
      'generated_tokens_total 123',
      'time_to_first_token_seconds_count 2',
      'open_answers 0',
    ])
      assert.ok(lines.includes(`flashtrace_${line}`), line);
  });

  it('stops working for a client that has gone', async () => {
    const url = await listening({ maxQueue: 128 });
    for (const stream of [true, false]) {
      const [stopper, { steps }] = [new AbortController(), engine.stats];
      const request = posting({ ...LONG, n: 128, stream }, { signal: stopper.signal });
      const read = fetch(`${url}/v1/completions`, request).then((response) => response.text());
      await until(() => engine.stats.heldTokens > 0);
      stopper.abort();
      await assert.rejects(read, { name: 'AbortError' });
      await until(() => engine.stats.open === 0);
      assert.equal(engine.stats.heldTokens, 0);
      assert.ok(engine.stats.steps - steps < LONG.max_tokens);
    }
  });

  it('does not reject for a caller that aborts, whatever its reason', async () => {
    const stopper = new AbortController();
    const pending = handling()('/v1/completions', posting(LONG, { signal: stopper.signal }));
    await until(() => engine.stats.open > 0);
    stopper.abort('gone');
    assert.deepEqual([(await pending).status, engine.stats.open], [499, 0]);
  });

  it('ends a stream with an error when the engine fails, and keeps the reason to its log', async () => {
    const [logged, log] = [[], console.error];
    console.error = (error) => logged.push(error.code);
    try {
      const response = await handling()('/v1/completions', posting({ ...LONG, stream: true }));
      await until(() => engine.stats.heldTokens > 0);
      engine.dispose();
      assert.match(await response.text(), /data: {"error":.*"code":"internal_error"}}\n\n$/);
    } finally {
      console.error = log;
    }
    assert.deepEqual(logged, ['DISPOSED']);
  });

  it('finishes its streams as it closes, and waits for no idle connection', async () => {
    const url = await listening();
    const idle = connect(Number(new URL(url).port), '127.0.0.1');
    const response = await fetch(`${url}/v1/completions`, posting({ ...LONG, stream: true }));
    const [text] = await Promise.all([response.text(), server.close(), once(idle, 'close')]);
    assert.equal(text.match(/^data: /gm).length, LONG.max_tokens + 1);
  });
});
