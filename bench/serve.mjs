// npm run bench:serve -- [--clients N] [--rounds N] [--device DEVICE] [--sizes JSON] [--prompt N] [--answer N]
//                        [--batch-invariant]
//
// Times the server on random weights of Llama-3.1-8B's shape. Each client streams one answer after
// another, to random prompts, from a thread apart. --sizes changes fields of the model's config.json.
import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { parseArgs } from 'node:util';
import { Worker } from 'node:worker_threads';
import * as ft from 'flashtrace';
import { Engine, loadTokenizer } from 'flashtrace/models';
import { serve } from 'flashtrace/serve';
import { randomLlama } from './models.mjs';
import { table } from './report.mjs';

/** Each token is a word of its own. */
async function wordTokenizer(size) {
  const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
  const vocab = Object.fromEntries(Array.from({ length: size }, (_, id) => [`w${id}`, id]));
  const unused = { normalizer: null, pre_tokenizer: null, post_processor: null, decoder: null };
  const definition = { ...unused, added_tokens: [], model: { type: 'BPE', vocab, merges: [] } };
  writeFileSync(join(folder, 'tokenizer.json'), JSON.stringify(definition));
  return loadTokenizer(folder).finally(() => rmSync(folder, { recursive: true }));
}

const { values: flags } = parseArgs({
  options: {
    device: { type: 'string', default: ft.bestDevice() },
    sizes: { type: 'string', default: '{}' },
    'batch-invariant': { type: 'boolean', default: false },
    clients: { type: 'string', default: '256' },
    rounds: { type: 'string', default: '2' },
    prompt: { type: 'string', default: '1000' },
    answer: { type: 'string', default: '200' },
  },
});
const [clients, rounds, prompt, answer] = ['clients', 'rounds', 'prompt', 'answer'].map((name) =>
  Number(flags[name]),
);

ft.setBatchInvariant(flags['batch-invariant']);
const model = randomLlama('8B', JSON.parse(flags.sizes), flags.device);
const vocabulary = model.inputEmbeddings.numEmbeddings;
const engine = new Engine(model, {
  tokenizer: await wordTokenizer(vocabulary),
  maxBatchSize: clients,
  cacheTokens: clients * (prompt + answer + 16),
});
const { url, close } = await serve(engine, { port: 0 });

/** Gives the tokens that the server counted, and the seconds. */
async function load(rounds) {
  const workerData = { url, clients, rounds, prompt, answer, vocabulary };
  const worker = new Worker(new URL('serve-clients.mjs', import.meta.url), { workerData });
  return (await once(worker, 'message'))[0];
}

await load(1);
const delays = monitorEventLoopDelay({ resolution: 1 });
delays.enable();
const { tokens, seconds } = await load(rounds);
delays.disable();
await close();

const figures = [tokens / seconds, delays.percentile(99) / 1e6, delays.max / 1e6].map(Math.round);
console.log(`${ft.deviceInfo(flags.device).name}\n`);
console.log(
  table(
    ['clients', 'tokens a second', "ms of the event loop's delay, 99th percentile", 'longest'],
    [[clients, ...figures].map(String)],
  ),
);
