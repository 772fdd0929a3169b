// The command line of `flashtrace train`.
import { parseArgs } from 'node:util';
import { MAX_HEAD_DIM } from '../attention/problem';
import { isDevice, type Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import { KINDS } from '../core/checks';
import { MAX_FILE_BYTES } from './corpus';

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

export type Flags = Record<keyof typeof NUMBERS, number> & {
  readonly file?: string;
  readonly device?: Device;
  readonly dtype?: 'float32' | 'bfloat16';
  readonly help: boolean;
};

export const USAGE = [
  'Usage: flashtrace train [FILE] [options]',
  '',
  `Trains a character-level GPT on FILE (UTF-8, up to ${MAX_FILE_BYTES >> 20} MiB), or on this package's own docs`,
  'and source. The last tenth of the text is held out for validation.',
  '',
  ...Object.entries(NUMBERS).map(
    ([name, { initial, help }]) =>
      `  ${`--${name} N`.padEnd(14)}${help}${initial === undefined ? '' : ` (${initial})`}`,
  ),
  '  --device D    cpu, cuda or cuda:N (a GPU where one works)',
  '  --dtype T     float32 or bfloat16 (bfloat16 on a GPU since Ampere)',
  '  --help',
].join('\n');

export class UsageError extends FlashtraceError {
  constructor(message: string) {
    super('INVALID_ARGUMENT', message);
  }
}

function badFlag(name: string, expected: string, received: unknown): UsageError {
  return new UsageError(badArgument('train', name, expected, received).message);
}

function split(args: string[]): {
  values: Record<string, string | boolean | undefined>;
  positionals: string[];
} {
  const strings = Object.fromEntries(
    [...Object.keys(NUMBERS), 'device', 'dtype'].map((name) => [name, { type: 'string' } as const]),
  );
  try {
    return parseArgs({
      args,
      allowPositionals: true,
      options: { ...strings, help: { type: 'boolean', short: 'h' } },
    });
  } catch (error) {
    throw new UsageError((error as Error).message);
  }
}

export function parseFlags(args: string[]): Flags {
  const { values, positionals } = split(args);
  const { device, dtype, help } = values;
  if (positionals.length > 1) throw badFlag('FILE', 'one file', positionals);
  if (device !== undefined && (!isDevice(device) || device === 'meta'))
    throw badFlag('--device', 'cpu, cuda or cuda:N', device);
  if (dtype !== undefined && dtype !== 'float32' && dtype !== 'bfloat16')
    throw badFlag('--dtype', 'float32 or bfloat16', dtype);

  const entries = Object.entries(NUMBERS).map(([name, { initial, kind }]) => {
    const given = values[name] as string | undefined;
    if (given === undefined) return [name, initial];
    if (given.trim() === '' || !kind.test(Number(given)))
      throw badFlag(`--${name}`, kind.expected, given);
    return [name, Number(given)];
  });
  const numbers = Object.fromEntries(entries) as Record<keyof typeof NUMBERS, number>;
  const { width, heads } = numbers;
  if (width % heads !== 0 || width / heads > MAX_HEAD_DIM)
    throw badFlag(
      '--heads',
      `a divisor of --width, ${width}, that leaves each head at most ${MAX_HEAD_DIM} dims`,
      heads,
    );
  return {
    ...numbers,
    lr: numbers.lr ?? 0.4 / width,
    file: positionals[0],
    device,
    dtype,
    help: help === true,
  };
}
