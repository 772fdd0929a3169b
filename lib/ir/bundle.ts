// A small kernel takes a GPU about as long as an empty one, so a run of them becomes one launch. Those
// that are independent get blocks of their own. One that reads only what the same thread has written
// follows it in that thread.
import type { Device } from '../backend/device';
import { viewsOf, type Launch } from '../backend/kernels/launch';
import { sameView, type View } from '../backend/view';
import { countOf, sameShape } from '../core/shape';
import { compiledLaunch } from './emit-points';
import type { Expression } from './expr';

/** Past this many points, a hand-written kernel's wide loads save more than its launch costs. */
const MOST_POINTS = 1 << 16;

/** A kernel's parameters may take 4 KB, and a tensor takes up to 136 bytes. */
const MOST_BYTES = 3584;

/** `tensors` are the launch's own, in order, which the compiler may have changed since. */
type Describe = (tensors: readonly View[]) => Expression;

/** The same launch, with an expression that gives the same bits. */
export const described = (launch: Launch, describe: Describe): Launch =>
  Object.assign(launch, { describe });

/** An upper bound. */
const parameterBytes = ({ shape, tensors, steps }: Expression): number =>
  16 * (shape.length + 1) +
  tensors.reduce((sum, { shape }) => sum + 8 + 16 * shape.length, 0) +
  4 * steps.filter(({ kind }) => kind === 'constant' || kind === 'loop').length;

interface Access {
  readonly view: View;
  readonly writes: boolean;
  /** Whether each point touches only the element that has its coordinates. */
  readonly isOwn: boolean;
}

function accessesOf({ shape, tensors, steps }: Expression): Access[] {
  return steps.flatMap((step) => {
    if (!('tensor' in step)) return [];
    const view = tensors[step.tensor];
    const writes = step.kind !== 'load' && step.kind !== 'read';
    const isOwn = step.operands.slice(writes ? 1 : 0).every((operand, dim) => {
      const index = steps[operand];
      return index.kind === 'coordinate' && index.dim === dim;
    });
    return { view, writes, isOwn: isOwn && sameShape(view.shape, shape) };
  });
}

const conflict = (a: Access, b: Access): boolean =>
  (a.writes || b.writes) && a.view.storage === b.view.storage;

const isInOneThread = (a: Access, b: Access): boolean =>
  a.isOwn && b.isOwn && sameView(a.view, b.view);

class Bundle {
  readonly chains: Expression[][] = [];

  /** Gives false, and changes nothing, for an expression that cannot join. */
  add(expression: Expression): boolean {
    const all = [...this.chains.flat(), expression];
    if (all.reduce((sum, each) => sum + parameterBytes(each), 0) > MOST_BYTES) return false;
    const own = accessesOf(expression);
    const conflictsOf = (chain: Expression[]): [Access, Access][] =>
      chain
        .flatMap(accessesOf)
        .flatMap((a) => own.filter((b) => conflict(a, b)).map((b): [Access, Access] => [a, b]));
    const needed = this.chains.filter((chain) => conflictsOf(chain).length > 0);
    if (needed.length === 0) return (this.chains.push([expression]), true);
    const follows = needed.length === 1 && conflictsOf(needed[0]).every((p) => isInOneThread(...p));
    if (follows) needed[0].push(expression);
    return follows;
  }
}

function smallExpressionOf(launches: readonly Launch[]): Expression | undefined {
  if (launches.length !== 1) return undefined;
  const expression = (launches[0] as { describe?: Describe }).describe?.(viewsOf(launches));
  return expression && countOf(expression.shape) <= MOST_POINTS ? expression : undefined;
}

/** Makes one item of each run whose launches can be one, such as a decoding step's rotary and cache writes. */
export function bundled<
  T extends { readonly device: Device; readonly launches: readonly Launch[] },
>(items: readonly T[], join: (members: readonly T[], launches: Launch[]) => T): T[] {
  const runs: { members: T[]; bundle?: Bundle }[] = [];
  for (const item of items) {
    const expression = smallExpressionOf(item.launches);
    const joins = (bundle?: Bundle) => expression && bundle?.add(expression);
    const [last, bundle] = [runs.at(-1), new Bundle()];
    if (joins(last?.bundle)) last?.members.push(item);
    else runs.push({ members: [item], bundle: joins(bundle) ? bundle : undefined });
  }
  return runs.map(({ members, bundle }) =>
    bundle && members.length > 1
      ? join(members, [compiledLaunch(bundle.chains, members[0].device)])
      : members[0],
  );
}
