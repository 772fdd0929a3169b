// npm run bench:finetune -- [--no-peers] [--device DEVICE] [--sizes JSON] [--steps N] [--gigabytes N]
//
// Times `finetune` with LoRA on chats of uneven length, beside transformers with peft and padding, and
// the loading of a warm file, beside safetensors in PyTorch. bench/finetune_peer.py runs the peers.
// --sizes changes fields of LLAMA in bench/models.mjs.
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { createModel, finetune, loadTokenizer } from 'flashtrace/models';
import { LLAMA } from './models.mjs';
import { startPeer } from './peer.mjs';
import { table } from './report.mjs';

const [SHORTEST, LONGEST, BATCH] = [50, 2000, 8];
const LETTERS = 'abcdefghijklmnopqrstuvwxyz';

/** Each letter is a token, and so are the marks around a turn. */
function letterTokenizer(folder) {
  const vocab = Object.fromEntries([...`<>${LETTERS}`].map((letter, id) => [letter, id]));
  const unused = { normalizer: null, pre_tokenizer: null, post_processor: null, decoder: null };
  const definition = { ...unused, added_tokens: [], model: { type: 'BPE', vocab, merges: [] } };
  writeFileSync(join(folder, 'tokenizer.json'), JSON.stringify(definition));
  writeFileSync(
    join(folder, 'chat_template.jinja'),
    '{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %}<{% endif %}',
  );
  return loadTokenizer(folder);
}

/** The user has half of the chat's tokens, and the assistant the rest. */
function chatOf(length) {
  const turn = (role, tokens) => ({ role, content: ''.padEnd(tokens - 2, LETTERS) });
  return { messages: [turn('user', length >> 1), turn('assistant', length - (length >> 1))] };
}

/** The first epoch warms up, and the second, in another order, is timed. */
async function timeTuning(folder, device, config, rank, lengths) {
  const model = createModel(config, { device, dtype: 'bfloat16' });
  ft.nn.init.normal_(model.inputEmbeddings.weight, { std: 0.02 });
  const [tokenizer, times] = [await letterTokenizer(folder), []];
  ft.resetPeakMemoryStats(device);
  const onProgress = () => (ft.synchronize(), times.push(performance.now()));
  const options = { lora: { rank }, batchSize: BATCH, epochs: 2, heldOut: 0, onProgress };
  await finetune(model, { tokenizer, data: lengths.map(chatOf), ...options });
  const seconds = (times.at(-1) - times[lengths.length / BATCH]) / 1000;
  return { seconds, bytes: ft.memoryStats(device).peakBytes };
}

/** The second of two loads. Published files have no checksums, so these are not checked. */
async function timeLoading(path, device, gigabytes) {
  await ft.scope(() => {
    const block = ft.randn([Math.ceil((gigabytes * 1e9) / 256)], { dtype: 'bfloat16', device });
    return ft.save(path, Object.fromEntries(Array.from({ length: 128 }, (_, i) => [i, block])));
  });
  let start;
  for (let round = 0; round < 2; round++) {
    start = performance.now();
    await ft.scope(() => ft.load(path, { device, verify: false }).then(() => ft.synchronize()));
  }
  return { seconds: (performance.now() - start) / 1000 };
}

const { values: flags } = parseArgs({
  options: {
    'no-peers': { type: 'boolean' },
    device: { type: 'string', default: ft.bestDevice() },
    sizes: { type: 'string', default: '{}' },
    steps: { type: 'string', default: '30' },
    gigabytes: { type: 'string', default: '16' },
  },
});
const { device } = flags;
const { rank, ...config } = { ...LLAMA, ...JSON.parse(flags.sizes) };
ft.manualSeed(0);
const lengths = ft.randint(SHORTEST, LONGEST + 1, [Number(flags.steps) * BATCH]).toArray();
const tokens = lengths.reduce((sum, length) => sum + length);

const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
const peer = flags['no-peers'] ? undefined : await startPeer('finetune_peer.py', device);
try {
  const path = join(folder, 'weights.safetensors');
  const row = (name, [ours, theirs], show) => [
    name,
    show(ours),
    theirs ? show(theirs) : '',
    theirs ? `${(theirs.seconds / ours.seconds).toFixed(2)}×` : '',
  ];
  const rate = ({ seconds, bytes }) =>
    `${Math.round(tokens / seconds)} tokens/s, ${(bytes / 2 ** 30).toFixed(2)} GiB`;
  console.log(`${ft.deviceInfo(device).name}${peer ? `, ${peer.greeting}` : ''}\n`);
  const tuned = [
    await timeTuning(folder, device, config, rank, lengths),
    await peer?.ask({ config, rank, lengths, batch: BATCH }),
  ];
  // Each row is printed as it is known, since writing the file can take minutes.
  console.log(
    table(['case', 'flashtrace', 'PyTorch', 'speed-up'], [row('LoRA on chats', tuned, rate)]),
  );
  const loaded = [
    await timeLoading(path, device, Number(flags.gigabytes)),
    await peer?.ask({ path }),
  ];
  const cells = row(
    `loading ${flags.gigabytes} GB`,
    loaded,
    ({ seconds }) => `${seconds.toFixed(2)} s`,
  );
  console.log(`| ${cells.join(' | ')} |`);
} finally {
  peer?.stop();
  rmSync(folder, { recursive: true });
}
