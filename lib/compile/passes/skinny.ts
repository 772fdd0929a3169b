// Products of one token take on the residual sum and the RMS norm before them, and after them a SwiGLU,
// or rotary embeddings and writes to a cache (native/gpu/skinny.h). As one task these stay neighbours,
// and none reuses another's memory.
import { backendOf } from '../../backend/device';
import type { Launch } from '../../backend/kernels/launch';
import { BYTES } from '../../backend/view';
import { countOf } from '../../core/shape';
import { isWhole, joinedTask, soleLaunch, type Task } from './task';

const PRODUCTS = ['Matmul', 'FusedMatmul', 'QuantizedMatmul'];

/** Whether the task turns or stores the whole of a result of one of `earlier`. */
function finishes(task: Task | undefined, earlier: readonly Task[]): boolean {
  const rotary = task && soleLaunch(task, 'Rotary');
  const turns = rotary && !rotary.interleaved && rotary.x.shape[3] === 2 * rotary.cos.shape[3];
  const input = turns ? rotary.x : task && soleLaunch(task, 'StoreRow')?.row;
  return !!input && isWhole(input) && earlier.some(({ writes }) => writes.includes(input.storage));
}

/** The tasks around a norm at `place` that are to be one. */
function runAt(tasks: readonly Task[], place: number): [start: number, end: number] | undefined {
  const norm = backendOf(tasks[place].device) === 'cuda' && soleLaunch(tasks[place], 'Norm');
  if (!norm || norm.mean || norm.bias || !norm.weight || BYTES[norm.x.dtype] !== 2) return;
  if (countOf(norm.x.shape.slice(0, -1)) !== 1) return;
  const feeds = (from: number, to: number): boolean =>
    !!tasks[to]?.uses.some((storage) => tasks[from]?.writes.includes(storage));
  const fnAt = (at: number): string | undefined => soleLaunch(tasks[at], 'Pointwise')?.fn;
  let end = place + 1;
  while (feeds(place, end) && PRODUCTS.includes(tasks[end].launches[0]?.kernel)) end += 1;
  if (end === place + 1) return;
  const hasSum = feeds(place - 1, place) && fnAt(place - 1) === 'add';
  const hasGate = feeds(place + 1, end) && feeds(end, end + 1) && feeds(place + 2, end + 1);
  const isSwiglu = hasGate && end === place + 3 && fnAt(end) === 'silu' && fnAt(end + 1) === 'mul';
  if (isSwiglu) end += 2;
  else if (tasks[end]?.launches[0]?.kernel === 'Rotary')
    while (finishes(tasks[end], tasks.slice(place + 1, end))) end += 1;
  return [place - Number(hasSum), end];
}

export function withSkinnyRuns(given: readonly Task[]): Task[] {
  const tasks = [...given];
  for (let place = 0; place < tasks.length; place++) {
    const [start, end] = runAt(tasks, place) ?? [];
    if (start === undefined) continue;
    const members = tasks.slice(start, end);
    const launches = members
      .flatMap((member) => member.launches)
      .map((norm): Launch => (norm.kernel === 'Norm' ? { kernel: 'FusedNorm', norm } : norm));
    tasks.splice((place = start), members.length, joinedTask(members, launches));
  }
  return tasks;
}
