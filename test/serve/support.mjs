import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { Engine, loadModel, loadTokenizer } from 'flashtrace/models';
import { fixture } from '../support/models.mjs';

export const CHAT = [{ role: 'user', content: 'the fox' }];

export async function engineOf(name, options) {
  const tokenizer = await loadTokenizer(fixture('tokenizer'));
  return new Engine(await loadModel(fixture(name), { device: 'cpu' }), { tokenizer, ...options });
}

/** The arguments of a `fetch` or a `Request`. */
export const posting = (body, { headers, ...others } = {}) => ({
  method: 'POST',
  headers: { 'Content-Type': 'application/json', ...headers },
  body: typeof body === 'string' ? body : JSON.stringify(body),
  ...others,
});

/** The status, the code and the field of an error in OpenAI's shape. */
export async function refusal(pending) {
  const response = await pending;
  const { error } = await response.json();
  assert.deepEqual(Object.keys(error ?? {}), ['message', 'type', 'param', 'code']);
  return [response.status, error.code, error.param];
}

export async function all(iterable) {
  const items = [];
  for await (const item of iterable) items.push(item);
  return items;
}

export async function until(holds) {
  while (!holds()) await sleep(1);
}
