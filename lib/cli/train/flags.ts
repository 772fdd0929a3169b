// The command line of `flashtrace train`.
import { resolve } from 'node:path';
import { MAX_FUSED_DIM } from '../../attention/problem';
import type { Device } from '../../backend/device';
import { isPlainObject, KINDS } from '../../core/checks';
import { MAX_FILE_BYTES } from './corpus';
import { badFlag, deviceFlag, numberFlag, splitArguments, UsageError } from '../usage';
import { isPrecision, type Precision } from './precision';

/** The defaults train in well under a minute on two cores. */
const NUMBERS = {
  layers: { initial: 2, kind: KINDS.count, help: 'transformer blocks' },
  heads: { initial: 2, kind: KINDS.count, help: 'attention heads, which must divide the width' },
  width: { initial: 96, kind: KINDS.count, help: 'embedding width' },
  context: { initial: 64, kind: KINDS.count, help: 'characters that the model sees' },
  batch: { initial: 16, kind: KINDS.count, help: 'windows of text in a step' },
  steps: { initial: 800, kind: KINDS.count, help: 'optimizer steps' },
  dropout: {
    initial: 0,
    kind: KINDS.probability,
    help: 'on the embeddings and the residual paths',
  },
  lr: { initial: undefined, kind: KINDS.nonNegative, help: 'peak learning rate (0.4 / width)' },
  sample: { initial: 400, kind: KINDS.size, help: 'characters to generate at the end' },
  seed: { initial: 0, kind: KINDS.int, help: 'for the weights, the batches and the sample' },
};

/** What a resumed run cannot change. */
const FIXED = ['layers', 'heads', 'width', 'context', 'seed'] as const;

/** What a checkpoint remembers of the flags. */
export type Settings = Record<keyof typeof NUMBERS, number> & { readonly deterministic: boolean };

export function isSettings(value: unknown): value is Settings {
  return (
    isPlainObject(value) &&
    KINDS.boolean.test(value.deterministic) &&
    Object.entries(NUMBERS).every(([name, { kind }]) => kind.test(value[name]))
  );
}

export interface Flags {
  /** Only those that were typed. */
  readonly given: Partial<Settings>;
  readonly file?: string;
  readonly device?: Device;
  readonly dtype?: Precision;
  readonly save?: string;
  readonly saveEvery?: number;
  readonly resume?: string;
  readonly help: boolean;
}

export const USAGE = [
  'Usage: flashtrace train [FILE] [options]',
  '',
  `Trains a character-level GPT on FILE (UTF-8, up to ${MAX_FILE_BYTES >> 20} MiB), or on this package's own docs`,
  'and source. The last tenth of the text is held out for validation.',
  '',
  ...Object.entries(NUMBERS).map(
    ([name, { initial, help }]) =>
      `  ${`--${name} N`.padEnd(17)}${help}${initial === undefined ? '' : ` (${initial})`}`,
  ),
  '  --device D       cpu, cuda, cuda:N, hip or hip:N (a GPU where one works)',
  '  --dtype T        float32, bfloat16 or float8_e4m3 (bfloat16 on a GPU since Ampere)',
  '  --deterministic  the same bits on each run, and after --resume',
  '  --save PATH      write a checkpoint there at the end, and when stopped',
  '  --save-every N   and every N steps',
  '  --resume PATH    go on from a checkpoint, with its text and flags unless others are given',
  '  --help',
  '',
  'Ctrl-C and SIGTERM save a checkpoint, with no --save as flashtrace-step-N.safetensors.',
  'Exits with 0 when done, 1 on a failure, 2 on a bad flag, 130 after Ctrl-C and 143 after SIGTERM.',
].join('\n');

/** `npm start` runs in the package's folder, and says in INIT_CWD where it was typed. */
export function pathFrom(typed: string): string {
  return resolve(
    process.env.npm_lifecycle_event === 'start' ? (process.env.INIT_CWD ?? '') : '',
    typed,
  );
}

const STRINGS = [...Object.keys(NUMBERS), 'device', 'dtype', 'save', 'save-every', 'resume'];

export function parseFlags(args: string[]): Flags {
  const { values, positionals } = splitArguments(args, {
    allowPositionals: true,
    options: {
      ...Object.fromEntries(STRINGS.map((name) => [name, { type: 'string' } as const])),
      deterministic: { type: 'boolean' },
    },
  });
  const { dtype, help } = values;
  if (positionals.length > 1) throw badFlag('train', 'FILE', 'one file', positionals);
  const device = deviceFlag('train', values);
  if (dtype !== undefined && !isPrecision(dtype))
    throw badFlag('train', '--dtype', 'float32, bfloat16 or float8_e4m3', dtype);
  if ('save-every' in values && !('save' in values))
    throw new UsageError('--save-every needs --save');

  const pathOf = (name: string): string | undefined =>
    name in values ? pathFrom(values[name] as string) : undefined;
  const numbers = Object.entries(NUMBERS)
    .filter(([name]) => name in values)
    .map(([name, { kind }]) => [name, numberFlag('train', name, values, kind)] as const);
  return {
    given: { ...Object.fromEntries(numbers), ...(values.deterministic && { deterministic: true }) },
    file: positionals[0],
    device,
    dtype,
    save: pathOf('save'),
    saveEvery: numberFlag('train', 'save-every', values, KINDS.count),
    resume: pathOf('resume'),
    help: help === true,
  };
}

/** The typed flags, over a checkpoint's or over the defaults. */
export function settingsFrom({ given }: Flags, saved?: Settings): Settings {
  for (const name of FIXED) {
    if (saved && name in given && given[name] !== saved[name])
      throw badFlag('train', `--${name}`, `${saved[name]}, as in the checkpoint`, given[name]);
  }
  const initial = Object.entries(NUMBERS).map(([name, { initial }]) => [name, initial] as const);
  const settings = {
    ...Object.fromEntries(initial),
    deterministic: false,
    ...saved,
    ...given,
  } as Settings;
  const { width, heads } = settings;
  if (width % heads !== 0 || width / heads > MAX_FUSED_DIM)
    throw badFlag(
      'train',
      '--heads',
      `a divisor of --width, ${width}, that leaves each head at most ${MAX_FUSED_DIM} dims`,
      heads,
    );
  return { ...settings, lr: settings.lr ?? 0.4 / width };
}
