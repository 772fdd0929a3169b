// npm run bench:generate-cpu -- [MODEL] [--no-peers] [--tokens N]
//
// Times one stream of a published Llama on the CPU, beside llama.cpp on as many threads and with as
// many bits to a weight. llama-quantize and llama-bench must be on the PATH.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { Engine, loadModel, quantize } from 'flashtrace/models';
import { writeGguf } from './gguf.mjs';
import { table } from './report.mjs';
import { median } from './timing.mjs';

const ROUNDS = 5;
/** llama.cpp's formats have 16, 8.5 and 4.5 bits to a weight. Ours are made to match. */
const FORMATS = {
  BF16: undefined,
  Q8_0: { weights: 'float8_e4m3', groupSize: 64 },
  Q4_0: { weights: 'int4', groupSize: 64 },
};

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: { 'no-peers': { type: 'boolean' }, tokens: { type: 'string', default: '128' } },
});
const tokens = Number(flags.tokens);
const [name = 'HuggingFaceTB/SmolLM2-135M-Instruct'] = positionals;
const { name: processor, processors: threads } = ft.deviceInfo('cpu');
const load = () => loadModel(name, { device: 'cpu', dtype: 'bfloat16' });

/** Tokens a second: the median of the answers after the first. */
async function ours(format) {
  const model = await load();
  if (format) quantize(model, format);
  const engine = new Engine(model);
  const rates = [];
  for (let round = 0; round <= ROUNDS; round++) {
    const start = performance.now();
    await engine.generate([1], { maxNewTokens: tokens, temperature: 0, stopTokens: [] });
    rates.push((1000 * tokens) / (performance.now() - start));
  }
  return median(rates.slice(1));
}

/** As in ours, the embeddings and the output layer stay in bfloat16. */
function theirs(source, type) {
  const file = `${source}.${type}`;
  const run = (command, ...args) => execFileSync(command, args, { stdio: 'pipe' });
  const kept = ['--token-embedding-type', 'bf16', '--output-tensor-type', 'bf16'];
  run('llama-quantize', '--pure', ...kept, source, file, type);
  const sizes = ['-p', 0, '-n', tokens, '-r', ROUNDS, '-t', threads].map(String);
  return median(JSON.parse(run('llama-bench', '-m', file, ...sizes, '-o', 'json'))[0].samples_ts);
}

const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
try {
  const source = join(folder, 'model.gguf');
  if (!flags['no-peers']) writeGguf(source, await load());
  const rows = [];
  for (const [type, format] of Object.entries(FORMATS)) {
    const [own, other] = [await ours(format), flags['no-peers'] ? undefined : theirs(source, type)];
    const peer = other
      ? [`${other.toFixed(1)} (${type})`, `${(own / other).toFixed(2)}×`]
      : ['', ''];
    rows.push([format?.weights ?? 'bfloat16', own.toFixed(1), ...peer]);
  }
  console.log(`${name}, on ${threads} threads of ${processor}, in tokens a second\n`);
  console.log(table(['weights', 'flashtrace', 'llama.cpp', 'speed-up'], rows));
} finally {
  rmSync(folder, { recursive: true });
}
