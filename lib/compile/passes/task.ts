// What a graph's nodes are lowered to, for the passes that look at kernels and not at ops.
import type { Device } from '../../backend/device';
import { mapViews, viewsOf, type Kernel, type Launch } from '../../backend/kernels/launch';
import type { Storage } from '../../backend/storage';
import { isView, BYTES, type View } from '../../backend/view';
import { isNative, launchesOf } from '../../core/dispatch/kernels';
import { countOf, isContiguous } from '../../core/shape';
import { isElementwise } from '../../ir/launch';
import { renamed, type GraphNode } from '../graph/node';

export interface Task {
  readonly name: string;
  readonly device: Device;
  readonly launches: readonly Launch[];
  /** In place of launches: the node whose TypeScript kernel runs. */
  readonly typeScriptNode?: GraphNode;
  /** Every storage that it touches, and those of them that it writes. */
  readonly uses: readonly Storage[];
  readonly writes: readonly Storage[];
  /** A collective, which keeps its place among the others whatever it touches. */
  readonly ordered?: boolean;
  /** Running it twice might give other bits, as with atomic sums, or have other effects. */
  readonly unrepeatable?: boolean;
}

export type Touches = Pick<Task, 'uses' | 'writes' | 'ordered'>;

export type StorageTest = (storage: Storage) => boolean;

export function taskOf(
  name: string,
  device: Device,
  launches: readonly Launch[],
  writes: readonly Storage[],
): Task {
  return { name, device, launches, writes, uses: viewsOf(launches).map(({ storage }) => storage) };
}

/** Several tasks as one, by default with their own launches. */
export function joinedTask(
  tasks: readonly Task[],
  launches = tasks.flatMap((t) => t.launches),
): Task {
  const [name, writes] = [tasks.map((t) => t.name).join('+'), tasks.flatMap((t) => t.writes)];
  const unrepeatable = tasks.some((t) => t.unrepeatable);
  return { ...taskOf(name, tasks[0].device, launches, writes), unrepeatable };
}

/** Each copy of a join is a task of its own, which may fuse with what feeds it. */
export function lower(node: GraphNode): Task[] {
  const { op, args, out, device, uses, writes } = node;
  const { name, ordered } = op;
  if (!isNative(op, device))
    return [{ name, device, launches: [], typeScriptNode: node, uses, writes, unrepeatable: true }];
  const launches = launchesOf(op, args, out, device);
  if (launches.length > 1 && launches.every(({ kernel }) => kernel === 'Pointwise'))
    return launches.map((launch) => taskOf(name, device, [launch], writes));
  const mayVary = (launch: Launch): boolean =>
    launch.kernel === 'AttentionBackward' ||
    (launch.kernel === 'Generated' && !isElementwise(launch));
  const unrepeatable = ordered || launches.some(mayVary);
  if (op.hasUnreadArguments) return [{ ...taskOf(name, device, launches, writes), unrepeatable }];
  return [{ name, device, launches, uses, writes, ordered, unrepeatable }];
}

/** Its launch, if it has just one, of this kernel. */
export function soleLaunch<K extends Kernel>({ launches }: Task, kernel: K): Launch<K> | undefined {
  const isSole = (launch: Launch): launch is Launch & Launch<K> =>
    launches.length === 1 && launch.kernel === kernel;
  return launches.find(isSole);
}

/** The output and then the input tensors, of a task that is one pointwise launch. */
export function pointwiseViews(task: Task): readonly [View, ...View[]] | undefined {
  const launch = soleLaunch(task, 'Pointwise');
  return launch && [launch.out, ...launch.inputs.filter(isView)];
}

/** The same task on the storages that `swap` gives. */
export function redirected(task: Task, swap: (storage: Storage) => Storage): Task {
  const launches = task.launches.map((launch) =>
    mapViews(launch, (view) => ({ ...view, storage: swap(view.storage) })),
  );
  const typeScriptNode = task.typeScriptNode && renamed(task.typeScriptNode, swap);
  return {
    ...task,
    launches,
    typeScriptNode,
    uses: task.uses.map(swap),
    writes: task.writes.map(swap),
  };
}

/** What some tasks touch, to tell which others must keep their order with them. */
export class Footprint {
  // By serial, which is equal for storages that may share memory.
  private readonly used = new Set<number>();
  private readonly written = new Set<number>();
  private ordered = false;

  add({ uses, writes, ordered = false }: Touches): this {
    this.ordered ||= ordered;
    for (const { serial } of uses) this.used.add(serial);
    for (const { serial } of writes) this.written.add(serial);
    return this;
  }

  conflictsWith({ uses, writes, ordered = false }: Touches): boolean {
    return (
      (ordered && this.ordered) ||
      uses.some(({ serial }) => this.written.has(serial)) ||
      writes.some(({ serial }) => this.used.has(serial))
    );
  }
}

/** Whether it is all of its storage, in order. */
export function isWhole(view: View): boolean {
  return isContiguous(view) && countOf(view.shape) * BYTES[view.dtype] === view.storage.bytes;
}
