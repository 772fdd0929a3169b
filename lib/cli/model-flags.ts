// What the commands that take a pretrained model share in reading their arguments.
import * as ft from '..';
import type { Check } from '../core/checks';
import {
  loadModel,
  loadTokenizer,
  quantize,
  type LoadModelOptions,
  type PretrainedModel,
  type Tokenizer,
} from '../models';
import { KINDS } from '../models/checks';
import { FORMAT } from '../models/quantized/quantize';
import { readText } from './train/corpus';
import { badFlag, deviceFlag, numberFlag, splitArguments, type Arguments } from './usage';

/** A flag that sets the option of the same name in camelCase. */
export interface NumberFlag {
  readonly kind: Check<number>;
  readonly help: string;
}

const SHARED = {
  '--chat-template FILE': "a template in Jinja, in place of the model's",
  '--device D': 'cpu, cuda, cuda:N, hip or hip:N (a GPU where one works)',
  '--dtype T': 'of the weights: float32, bfloat16 or float16',
  '--revision R': 'a branch, a tag or a commit on the Hub',
};

export function dtypeFlag(
  command: string,
  name: string,
  values: Arguments['values'],
): LoadModelOptions['dtype'] {
  const dtype = values[name];
  if (dtype === undefined || KINDS.dtype.test(dtype)) return dtype;
  throw badFlag(command, `--${name}`, KINDS.dtype.expected, dtype);
}

export const QUANTIZE_FLAG = {
  '--quantize W': 'rounds the weights to int4 or float8_e4m3 once they are loaded',
};

/** For the commands that have `QUANTIZE_FLAG`. */
export async function modelFor(
  command: string,
  name: string,
  { quantize: weights }: Arguments['values'],
  options: LoadModelOptions,
): Promise<PretrainedModel> {
  if (weights === undefined) return loadModel(name, options);
  if (!FORMAT.test(weights)) throw badFlag(command, '--quantize', FORMAT.expected, weights);
  return quantize(await loadModel(name, options), { weights });
}

export async function tokenizerFor(model: string, values: Arguments['values']): Promise<Tokenizer> {
  const { revision, 'chat-template': template } = values as Record<string, string | undefined>;
  const tokenizer = await loadTokenizer(model, { revision });
  if (template !== undefined) tokenizer.chatTemplate = readText(template);
  return tokenizer;
}

const flagOf = (option: string): string =>
  option.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);

export function usageOf(
  summary: string[],
  numbers: Record<string, NumberFlag>,
  others: Record<string, string>,
): string {
  const rows = Object.entries({
    ...others,
    ...Object.fromEntries(
      Object.entries(numbers).map(([name, { help }]) => [`--${flagOf(name)} N`, help]),
    ),
    ...SHARED,
    '--help': '',
  });
  return [
    ...summary,
    '',
    ...rows.map(([flag, help]) => `  ${flag.padEnd(25)}${help}`.trimEnd()),
  ].join('\n');
}

/** `others` are as for `usageOf`: a flag takes a value if its entry shows one. */
export function readModelFlags<N extends string>(
  command: string,
  args: string[],
  numbers: Record<N, NumberFlag>,
  others: Record<string, string>,
): Arguments & { numbers: Partial<Record<N, number>>; loading: () => LoadModelOptions } {
  const flags = [
    ...Object.keys({ ...others, ...SHARED }),
    ...Object.keys(numbers).map((name) => `--${flagOf(name)} N`),
  ];
  const options = Object.fromEntries(
    flags.map((flag) => [
      flag.slice(2).split(' ')[0],
      { type: flag.includes(' ') ? 'string' : 'boolean' } as const,
    ]),
  );
  const { values, positionals } = splitArguments(args, { options, allowPositionals: true });
  const dtype = dtypeFlag(command, 'dtype', values);
  const device = deviceFlag(command, values);
  const read = Object.entries<NumberFlag>(numbers).map(([name, { kind }]) => [
    name,
    numberFlag(command, flagOf(name), values, kind),
  ]);
  return {
    values,
    positionals,
    numbers: Object.fromEntries(read) as Partial<Record<N, number>>,
    loading: () => ({
      device: device ?? ft.bestDevice(),
      dtype,
      revision: values.revision as string | undefined,
    }),
  };
}
