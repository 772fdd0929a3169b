// The clients of bench/serve.mjs.
import { randomInt } from 'node:crypto';
import { parentPort, workerData } from 'node:worker_threads';

const { url, clients, rounds, prompt, answer, vocabulary } = workerData;

/** Gives the tokens of the prompt and of the answer, as the server counts them. */
async function ask() {
  const response = await fetch(`${url}/v1/completions`, {
    method: 'POST',
    headers: { 'content-type': 'application/json' },
    body: JSON.stringify({
      prompt: Array.from({ length: prompt }, () => randomInt(vocabulary)),
      max_tokens: answer,
      temperature: 1,
      stream: true,
      stream_options: { include_usage: true },
    }),
  });
  const events = await response.text();
  const [, total] = /"total_tokens":(\d+)/.exec(events) ?? [];
  if (Number(total) !== prompt + answer) throw new Error(`An answer failed: ${events.slice(-300)}`);
  return Number(total);
}

const start = performance.now();
let tokens = 0;
await Promise.all(
  Array.from({ length: clients }, async () => {
    for (let round = 0; round < rounds; round++) await ask().then((count) => (tokens += count));
  }),
);
parentPort.postMessage({ tokens, seconds: (performance.now() - start) / 1000 });
