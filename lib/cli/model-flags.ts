// What the commands that take a pretrained model share in reading their arguments.
import * as ft from '..';
import type { Check } from '../core/checks';
import type { LoadModelOptions } from '../models';
import { badFlag, deviceFlag, numberFlag, splitArguments, type Arguments } from './usage';

/** A flag that sets the option of the same name in camelCase. */
export interface NumberFlag {
  readonly kind: Check<number>;
  readonly help: string;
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
    '--device D': 'cpu, cuda, cuda:N, hip or hip:N (a GPU where one works)',
    '--dtype T': 'of the weights: float32, bfloat16 or float16',
    '--revision R': 'a branch, a tag or a commit on the Hub',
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
    ...Object.keys(others),
    ...[...Object.keys(numbers), 'device', 'dtype', 'revision'].map(
      (name) => `--${flagOf(name)} X`,
    ),
  ];
  const options = Object.fromEntries(
    flags.map((flag) => [
      flag.slice(2).split(' ')[0],
      { type: flag.includes(' ') ? 'string' : 'boolean' } as const,
    ]),
  );
  const { values, positionals } = splitArguments(args, { options, allowPositionals: true });
  const { dtype } = values;
  if (dtype !== undefined && dtype !== 'float32' && dtype !== 'bfloat16' && dtype !== 'float16')
    throw badFlag(command, '--dtype', 'float32, bfloat16 or float16', dtype);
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
