// Products of one token take on the residual sum and the RMS norm before them, and a SwiGLU after them
// (native/gpu/skinny.h). As one task these stay neighbours, and none reuses another's memory.
import { backendOf } from '../../backend/device';
import { BYTES } from '../../backend/view';
import { countOf } from '../../core/shape';
import { joinedTask, soleLaunch, type Task } from './task';

const PRODUCTS = ['Matmul', 'FusedMatmul', 'QuantizedMatmul'];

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
  return [place - Number(hasSum), isSwiglu ? end + 2 : end];
}

export function withSkinnyRuns(given: readonly Task[]): Task[] {
  const tasks = [...given];
  for (let place = 0; place < tasks.length; place++) {
    const [start, end] = runAt(tasks, place) ?? [];
    if (start === undefined) continue;
    const members = tasks.slice(start, end);
    tasks.splice((place = start), members.length, joinedTask(members));
  }
  return tasks;
}
