// `flashtrace bench`: checks the command line, and starts bench/attention.mjs.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { accessSync, constants } from 'node:fs';
import { dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { ROOT } from '../backend/addon';
import { FlashtraceError } from '../backend/errors';
import { badFlag, splitArguments } from './usage';

const FOLDER = join(ROOT, 'bench');

function usage(suites: readonly string[]): string {
  return [
    'Usage: flashtrace bench [SUITE...] [--no-peers] [--json FILE]',
    '',
    "Checks and times attention, beside PyTorch's kernels, and prints Markdown tables.",
    `The suites are ${suites.join(', ')}. With none, all run. All but cpu need a GPU.`,
    '',
    "  --no-peers    leave out PyTorch's kernels, which need a python3 (or $PYTHON) with PyTorch",
    '  --json FILE   also write the times there',
    '  --help',
    '',
    'Exits with 0 when done; with 1 if no GPU works, a result is wrong or the peers fail; with 2 on a bad flag.',
  ].join('\n');
}

async function knownSuites(): Promise<string[]> {
  const { SUITES } = (await import(pathToFileURL(join(FOLDER, 'workloads.mjs')).href)) as {
    SUITES: string[];
  };
  return SUITES;
}

export async function benchCommand(args: string[]): Promise<void> {
  const { values, positionals } = splitArguments(args, {
    allowPositionals: true,
    options: { json: { type: 'string' }, 'no-peers': { type: 'boolean' } },
  });
  const suites = await knownSuites();
  if (values.help) return console.log(usage(suites));
  for (const suite of positionals)
    if (!suites.includes(suite))
      throw badFlag('bench', 'SUITE', `one of ${suites.join(', ')}`, suite);
  try {
    if (typeof values.json === 'string') accessSync(dirname(values.json), constants.W_OK);
  } catch {
    throw badFlag('bench', '--json', 'a file in a folder that can be written', values.json);
  }

  const child = spawn(process.execPath, [join(FOLDER, 'attention.mjs'), ...args], {
    stdio: 'inherit',
  });
  process.once('SIGTERM', () => child.kill());
  const [code, signal] = (await once(child, 'exit')) as [number | null, string | null];
  if (code === null) throw new FlashtraceError('DEVICE_ERROR', `the benchmark ended on ${signal}`);
  process.exitCode = code;
}
