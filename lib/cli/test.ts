// `flashtrace test`: the attention test matrix, in a process for each dtype.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import * as ft from '..';
import { ROOT } from '../backend/addon';
import { rankInfoOf } from '../backend/world/launcher';
import { KINDS } from '../core/checks';
import { deviceThatRuns } from '../ops/best-device';
import { testRanks } from './test-ranks';
import { badFlag, deviceFlag, numberFlag, splitArguments, UsageError } from './usage';

const DTYPES = ['float32', 'float16', 'bfloat16'];
const RUNNER = join(ROOT, 'selftest', 'runner.mjs');

const USAGE = [
  'Usage: flashtrace test [options]',
  '',
  'Runs the attention test matrix: dtypes, head dims, masks, packing and dropout, forward and backward,',
  'eager and compiled, on each attention path of one device, against a float64 reference.',
  '',
  'Under mpirun, srun or torchrun it checks the ranks instead: each collective, and training steps under',
  'each sharding against one device. It then takes only --device, and prints a report to send with a bug.',
  '',
  '  --device D   cpu, cuda, cuda:N, hip or hip:N (the GPU, or the CPU on a machine that has none)',
  `  --dtype T    one of ${DTYPES.join(', ')} (all)`,
  '  --runs N     random combinations of every option, for each dtype (40)',
  '  --grep TEXT  only the cases that have TEXT in their title, such as "dim: 64"',
  '  --help',
  '',
  'Exits with 0 if every case passes; with 1 if one fails, or the GPU does not work; with 2 on a bad flag.',
].join('\n');

interface Job {
  readonly device: ft.Device;
  readonly dtype: string;
  readonly runs?: number;
  readonly grep: string;
}

interface Outcome {
  readonly title: string;
  readonly failure?: string;
}

/** Unlike `train`, it does not pass over a GPU that is broken. */
function chooseDevice(): ft.Device {
  const { device, obstacle } = deviceThatRuns((gpu) => void ft.ones([1], { device: gpu }));
  if (!obstacle) return device;
  const message = `the GPU does not work, so only --device cpu can be tested: ${obstacle.message}`;
  throw new ft.FlashtraceError(obstacle.code, message);
}

async function outcomesOf(job: Job): Promise<Outcome[]> {
  const outcomes: Outcome[] = [];
  const record = (outcome: Outcome): void => {
    outcomes.push(outcome);
    if (outcome.failure === undefined) process.stdout.write('.');
    else console.log(`\nFAILED ${job.dtype}, ${outcome.title}\n${outcome.failure}`);
  };
  // Fresh memory holds NaN, so an element that a kernel leaves unwritten shows.
  const env = { FLASHTRACE_DEBUG_MEMORY: 'poison', ...process.env };
  const child = fork(RUNNER, [JSON.stringify(job)], { env }).on('message', record);
  const [code, signal] = (await once(child, 'close')) as [number | null, string | null];
  if (code !== 0)
    record({ title: 'the remaining cases', failure: `The process ended with ${signal ?? code}` });
  return outcomes;
}

export async function testCommand(args: string[]): Promise<void> {
  const string = { type: 'string' } as const;
  const { values } = splitArguments(args, {
    options: { device: string, dtype: string, runs: string, grep: string },
  });
  if (values.help) return console.log(USAGE);
  if (rankInfoOf(process.env).size > 1) {
    const other = Object.keys(values).find((name) => name !== 'device');
    if (other) throw new UsageError(`--${other} is for one process, and not for several ranks`);
    return testRanks(deviceFlag('test', values) ?? chooseDevice());
  }
  const dtypes = DTYPES.filter((dtype) => dtype === (values.dtype ?? dtype));
  if (dtypes.length === 0)
    throw badFlag('test', '--dtype', `one of ${DTYPES.join(', ')}`, values.dtype);
  const runs = numberFlag('test', 'runs', values, KINDS.count);
  const grep = String(values.grep ?? '');
  const device = deviceFlag('test', values) ?? chooseDevice();

  const { name, architecture } = ft.deviceInfo(device);
  console.log(`Device  ${device}: ${name}, ${architecture}`);
  console.log(`Paths   ${ft.attentionPaths(device).join(', ')}`);
  const jobs = dtypes.map((dtype) => outcomesOf({ device, dtype, runs, grep }));
  const outcomes = (await Promise.all(jobs)).flat();
  if (outcomes.length === 0) throw badFlag('test', '--grep', "a part of some case's title", grep);
  const failed = outcomes.filter(({ failure }) => failure !== undefined).length;
  console.log(`\n${outcomes.length - failed} passed, ${failed} failed`);
  if (failed > 0) process.exitCode = 1;
}
