// npm run bench:generate -- [1B] [8B] [--device DEVICE] [--sizes JSON] [--tokens N]
//
// Times one stream of an `Engine` on random weights, in bfloat16 and quantised, against the bandwidth
// of a copy in the same run. --sizes changes fields of each model's config.json.
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { Engine, quantize } from 'flashtrace/models';
import { BYTES } from '../dist/backend/view.js';
import { LLAMAS, randomLlama } from './models.mjs';
import { table } from './report.mjs';
import { median, medianMilliseconds } from './timing.mjs';

const PROMPT = Array.from({ length: 128 }, (_, i) => i);
const GREEDY = { temperature: 0 };
const SAMPLED = { temperature: 1, topK: 50, topP: 0.9, repetitionPenalty: 1.1, seed: 0 };

/** Bytes a millisecond, read and written together. */
function copyBandwidth(device) {
  return ft.scope(() => {
    const [from, to] = [0, 1].map(() => ft.zeros([2 ** 28], { device }));
    return (2 * 4 * from.numel()) / medianMilliseconds(() => to.copy_(from), device);
  });
}

/** What each token must read: all the weights, except for a table that only embeds. */
function weightBytes(model) {
  const table = model.inputEmbeddings.weight;
  return [...model.parameters(), ...model.namedBuffers().map(([, buffer]) => buffer)]
    .filter((tensor) => tensor !== table || tensor === model.lm_head.weight)
    .reduce((sum, tensor) => sum + tensor.numel() * BYTES[tensor.dtype], 0);
}

/** Milliseconds from one token to the next: the median of three answers, after one that warms up. */
async function perToken(engine, options, maxNewTokens) {
  const means = [];
  for (let round = 0; round < 4; round++) {
    const times = [];
    for await (const { tokens } of engine.stream(PROMPT, { ...options, maxNewTokens }))
      times.push(...tokens.map(() => performance.now()));
    means.push((times.at(-1) - times[0]) / (times.length - 1));
  }
  return median(means.slice(1));
}

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    device: { type: 'string', default: ft.bestDevice() },
    sizes: { type: 'string', default: '{}' },
    tokens: { type: 'string', default: '100' },
  },
});
const { device } = flags;
const names = positionals.length > 0 ? positionals : Object.keys(LLAMAS);
const unknown = names.find((name) => !Object.hasOwn(LLAMAS, name));
if (unknown) {
  console.error(`The models are ${Object.keys(LLAMAS).join(', ')}, but got ${unknown}.`);
  process.exit(1);
}

const bandwidth = copyBandwidth(device);
const rows = [];
for (const name of names) {
  for (const weights of ['bfloat16', 'float8_e4m3', 'int4']) {
    const model = randomLlama(name, JSON.parse(flags.sizes), device);
    if (weights !== 'bfloat16') quantize(model, { weights });
    const engine = new Engine(model, { cacheTokens: 4096 });
    const ms = await perToken(engine, GREEDY, Number(flags.tokens));
    const sampled =
      weights === 'bfloat16' && (await perToken(engine, SAMPLED, Number(flags.tokens)));
    const share = weightBytes(model) / ms / bandwidth;
    rows.push([
      name,
      weights,
      ms.toFixed(2),
      `${Math.round(100 * share)}%`,
      sampled ? sampled.toFixed(2) : '',
    ]);
    engine.dispose();
    for (const tensor of [
      ...model.parameters(),
      ...model.namedBuffers().map(([, buffer]) => buffer),
    ])
      tensor.dispose();
  }
}
console.log(
  `${ft.deviceInfo(device).name}, where a copy moves ${Math.round(bandwidth / 1e6)} GB/s\n`,
);
console.log(
  table(['model', 'weights', 'ms a token', 'of the bandwidth', 'ms with sampling'], rows),
);
