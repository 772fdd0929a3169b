// What all commands share in reading their arguments.
import { parseArgs, type ParseArgsConfig } from 'node:util';
import { FlashtraceError } from '../backend/errors';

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

/** Prints one of our errors with no stack, and sets the exit code. Any other is a bug, and is thrown. */
export function reportFailure(error: unknown, command: string): void {
  if (!(error instanceof FlashtraceError)) throw error;
  const misused = error instanceof UsageError;
  console.error(`flashtrace: ${error.message}${misused ? `\nSee ${command} --help.` : ''}`);
  process.exitCode = misused ? 2 : 1;
}
