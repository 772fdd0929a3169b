#!/usr/bin/env node
import { FlashtraceError } from '..';
import { USAGE } from './flags';
import { trainCommand } from './train';
import { UsageError } from './usage';

async function main([command, ...args]: string[]): Promise<void> {
  if (command === 'train') return trainCommand(args);
  if (command === '--help' || command === '-h') return console.log(USAGE);
  throw new UsageError(
    command === undefined
      ? 'a command is needed: train'
      : `the only command is train, but got ${command}`,
  );
}

// A reader such as `head` may close the pipe once it has seen enough.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code !== 'EPIPE') throw error;
  process.exit();
});

main(process.argv.slice(2)).catch((error: unknown) => {
  if (!(error instanceof FlashtraceError)) throw error;
  const misused = error instanceof UsageError;
  console.error(`flashtrace: ${error.message}${misused ? '\nSee flashtrace train --help.' : ''}`);
  process.exitCode = misused ? 2 : 1;
});
