// `flashtrace train` works in a thread of its own. A step on the CPU, a trace or a large text can
// each take seconds, and the main thread must answer Ctrl-C meanwhile.
import { once } from 'node:events';
import { isMainThread, Worker, workerData } from 'node:worker_threads';
import { rankInfoOf } from '../../backend/world/launcher';
import { Interruption } from './interruption';
import { reportFailure } from '../usage';

interface Task {
  readonly args: string[];
  readonly shared: Interruption['shared'];
  readonly isTTY: boolean;
}

export async function trainInThread(args: string[]): Promise<void> {
  const interruption = new Interruption();
  interruption.listen();
  // MPI belongs to the main thread, and a launcher answers Ctrl-C itself.
  if (rankInfoOf(process.env).size > 1) {
    await (await import('./command.js')).trainCommand(args, interruption);
    return void (process.exitCode = interruption.exitCode);
  }
  const task: Task = { args, shared: interruption.shared, isTTY: process.stdout.isTTY };
  const [code] = (await once(new Worker(__filename, { workerData: task }), 'exit')) as [number];
  process.exitCode = code || interruption.exitCode;
}

if (!isMainThread && require.main === module) {
  const { args, shared, isTTY } = workerData as Task;
  process.stdout.isTTY = isTTY;
  import('./command.js')
    .then(({ trainCommand }) => trainCommand(args, new Interruption(shared)))
    .catch((error: unknown) => reportFailure(error, 'flashtrace train'));
}
