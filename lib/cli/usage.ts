// What all commands share in reading their arguments.
import { parseArgs, type ParseArgsConfig } from 'node:util';
import { isDevice, type Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import type { Check } from '../core/checks';

/** A mistake on the command line, which exits with 2. */
export class UsageError extends FlashtraceError {
  constructor(message: string) {
    super('INVALID_ARGUMENT', message);
  }
}

export interface Arguments {
  readonly values: Record<string, string | boolean | undefined>;
  readonly positionals: string[];
}

/** Every command takes --help. */
export function splitArguments(
  args: string[],
  { options, allowPositionals }: ParseArgsConfig,
): Arguments {
  try {
    return parseArgs({
      args,
      allowPositionals,
      options: { ...options, help: { type: 'boolean', short: 'h' } },
    });
  } catch (error) {
    throw new UsageError((error as Error).message);
  }
}

export function badFlag(
  command: string,
  name: string,
  expected: string,
  received: unknown,
): UsageError {
  return new UsageError(badArgument(command, name, expected, received).message);
}

export function deviceFlag(command: string, { device }: Arguments['values']): Device | undefined {
  if (device === undefined || (isDevice(device) && device !== 'meta')) return device;
  throw badFlag(command, '--device', 'cpu, cuda, cuda:N, hip or hip:N', device);
}

export function numberFlag(
  command: string,
  name: string,
  values: Arguments['values'],
  kind: Check<number>,
): number | undefined {
  const typed = values[name] as string | undefined;
  if (typed === undefined) return undefined;
  if (typed.trim() === '' || !kind.test(Number(typed)))
    throw badFlag(command, `--${name}`, kind.expected, typed);
  return Number(typed) || 0; // JSON would not keep -0.
}

/** Prints one of our errors with no stack, and sets the exit code. Any other is a bug, and is thrown. */
export function reportFailure(error: unknown, command: string): void {
  if (!(error instanceof FlashtraceError)) throw error;
  const misused = error instanceof UsageError;
  console.error(`flashtrace: ${error.message}${misused ? `\nSee ${command} --help.` : ''}`);
  process.exitCode = misused ? 2 : 1;
}
