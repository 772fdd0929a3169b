#!/usr/bin/env node
import { trainInThread } from './train/thread';
import { reportFailure, UsageError } from './usage';

interface Command {
  readonly help: string;
  readonly run: (args: string[]) => Promise<void>;
}

/** The others are loaded on demand, since the main thread of `train` has no use for the library. */
const COMMANDS = new Map<string, Command>(
  Object.entries({
    train: { help: 'trains a small GPT on a text file', run: trainInThread },
    generate: {
      help: 'answers a prompt with a pretrained model, or chats with it',
      run: async (args) => (await import('./generate.js')).generateCommand(args),
    },
    serve: {
      help: "serves a pretrained model over HTTP, in OpenAI's protocol",
      run: async (args) => (await import('./serve.js')).serveCommand(args),
    },
    finetune: {
      help: 'fine-tunes a pretrained model on a file',
      run: async (args) => (await import('./finetune.js')).finetuneCommand(args),
    },
    info: {
      help: 'shows what works on this machine, and why the rest does not',
      run: async (args) => (await import('./info.js')).infoCommand(args),
    },
    test: {
      help: 'checks attention against a float64 reference',
      run: async (args) => (await import('./test.js')).testCommand(args),
    },
    bench: {
      help: "times attention on a GPU, beside PyTorch's",
      run: async (args) => (await import('./bench.js')).benchCommand(args),
    },
  } satisfies Record<string, Command>),
);

const USAGE = [
  'Usage: flashtrace COMMAND [options]',
  '',
  ...[...COMMANDS].map(([name, { help }]) => `  ${name.padEnd(10)}${help}`),
  '',
  'Each command takes --help.',
].join('\n');

const [name, ...args] = process.argv.slice(2) as [string?, ...string[]];
const command = COMMANDS.get(name ?? '');

async function main(): Promise<void> {
  if (command) return command.run(args);
  if (name === '--help' || name === '-h') return console.log(USAGE);
  const names = new Intl.ListFormat('en-GB', { type: 'disjunction' }).format(COMMANDS.keys());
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
