// `flashtrace train`: from flags and a file to a trained model and a report.
import { resolve } from 'node:path';
import * as ft from '..';
import { hasNvidiaGpu, obstacleTo } from '../ops/devices';
import { Corpus, ownText, readText } from './corpus';
import { parseFlags, USAGE, type Flags } from './flags';
import { Gpt } from './gpt';
import { formatCount, formatSeconds, lossCurve, Progress } from './progress';
import { sample, train, validate } from './trainer';

/** The GPU if this model's matrix products and attention run on it; else the CPU, and why. */
function chooseDevice(flags: Flags): { device: ft.Device; why?: string } {
  if (flags.device) return { device: flags.device };
  const obstacle = obstacleTo('cuda', () => {
    const x = ft.zeros([1, 8, 8, 8], { device: 'cuda', dtype: chooseDtype(flags, 'cuda') });
    ft.attention(x.matmul(x), x, x);
  });
  if (!obstacle) return { device: 'cuda' };
  return { device: 'cpu', why: hasNvidiaGpu() ? obstacle.message : 'none was found' };
}

/** Neither the CPU nor Turing multiplies bfloat16 any faster than float32. */
function chooseDtype({ dtype }: Flags, device: ft.Device): 'float32' | 'bfloat16' {
  const isSlow = device === 'cpu' || ft.deviceInfo(device).architecture === 'sm_75';
  return dtype ?? (isSlow ? 'float32' : 'bfloat16');
}

function loadCorpus({ file, context }: Flags): { corpus: Corpus; held: number } {
  // `npm start` runs in the package's folder, and says in INIT_CWD where it was typed.
  const folder = process.env.npm_lifecycle_event === 'start' ? (process.env.INIT_CWD ?? '') : '';
  const corpus = new Corpus(file === undefined ? ownText() : readText(resolve(folder, file)));
  const { length } = corpus.ids;
  const held = Math.floor(length / 10);
  if (held >= 2 && length - held > context) return { corpus, held };
  const least = Math.max(context + 1 + Math.floor(context / 9), 20);
  throw new ft.FlashtraceError(
    'BAD_FILE',
    `${file ?? 'the text'} has ${length} characters, and a context of ${context} needs ${least}. Give a longer text or a smaller --context`,
  );
}

export async function trainCommand(args: string[]): Promise<void> {
  const flags = parseFlags(args);
  if (flags.help) return console.log(USAGE);
  const { corpus, held } = loadCorpus(flags);
  const { device, why } = chooseDevice(flags);
  const config = { ...flags, dtype: chooseDtype(flags, device) };
  const { name, architecture, processors } = ft.deviceInfo(device);
  const { layers, heads, width, context, batch, steps } = flags;

  console.log(
    `Device  ${device}: ${name}, ${architecture}${device === 'cpu' ? `, ${processors} threads` : ''}, in ${config.dtype}`,
  );
  if (why) console.log(`        Not on a GPU: ${why}`);
  console.log(
    `Text    ${flags.file ?? "flashtrace's docs and source"}: ${formatCount(corpus.ids.length)} characters, ${corpus.alphabet.length} distinct`,
  );

  ft.manualSeed(flags.seed);
  const model = new Gpt({ ...flags, vocabulary: corpus.alphabet.length }).to(device);
  const size = model.parameters().reduce((sum, parameter) => sum + parameter.numel(), 0);
  console.log(
    `Model   ${layers} layers, ${heads} heads, width ${width}, context ${context}: ${formatCount(size)} parameters\n`,
  );

  const [training, validation] = ft
    .tensor(corpus.ids, { device })
    .split([corpus.ids.length - held, held]);
  const progress = new Progress(steps, batch * context);
  const { calls, compiles } = await train(model, training, config, (loss) => progress.record(loss));
  console.log(
    `\nTrained in ${formatSeconds(progress.seconds)}: ${formatCount(calls)} replays of ${compiles} graph`,
  );
  console.log(`Validation loss ${(await validate(model, validation, config)).toFixed(4)}\n`);
  console.log(`Training loss\n${lossCurve(progress.losses)}`);
  if (flags.sample > 0)
    console.log(
      `\nSample\n${corpus.decode(await sample(model, corpus.ids[0], flags.sample, config))}`,
    );
}
