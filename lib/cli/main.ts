#!/usr/bin/env node
import { trainInThread } from './train-thread';
import { reportFailure, UsageError } from './usage';

/** Loaded on demand, since the main thread of `train` has no use for the library. */
async function info(args: string[]): Promise<void> {
  (await import('./info.js')).infoCommand(args);
}

const COMMANDS = new Map([
  ['train', { run: trainInThread, help: 'trains a small GPT on a text file' }],
  ['info', { run: info, help: 'shows what works on this machine, and why the rest does not' }],
]);

const USAGE = [
  'Usage: flashtrace COMMAND [options]',
  '',
  ...[...COMMANDS].map(([name, { help }]) => `  ${name.padEnd(8)}${help}`),
  '',
  'Each command takes --help.',
].join('\n');

const [name, ...args] = process.argv.slice(2) as [string?, ...string[]];
const command = COMMANDS.get(name ?? '');

async function main(): Promise<void> {
  if (command) return command.run(args);
  if (name === '--help' || name === '-h') return console.log(USAGE);
  const names = [...COMMANDS.keys()].join(' or ');
  throw new UsageError(
    name === undefined
      ? `a command is needed: ${names}`
      : `the command must be ${names}, but got ${name}`,
  );
}

// A reader such as `head` may close the pipe once it has seen enough.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code !== 'EPIPE') throw error;
  process.exit();
});

main().catch((error: unknown) =>
  reportFailure(error, command ? `flashtrace ${name}` : 'flashtrace'),
);
