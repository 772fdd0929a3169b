#!/usr/bin/env node
import { FlashtraceError } from '..';
import { infoCommand } from './info';
import { trainCommand } from './train';
import { UsageError } from './usage';

const COMMANDS = new Map([
  ['train', { run: trainCommand, help: 'trains a small GPT on a text file' }],
  [
    'info',
    { run: infoCommand, help: 'shows what works on this machine, and why the rest does not' },
  ],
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

main().catch((error: unknown) => {
  if (!(error instanceof FlashtraceError)) throw error;
  const misused = error instanceof UsageError;
  console.error(`flashtrace: ${error.message}`);
  if (misused) console.error(`See flashtrace ${command ? `${name} ` : ''}--help.`);
  process.exitCode = misused ? 2 : 1;
});
