// Gradients through in-place changes to views. A view refers to its base, the tensor that it was cut from.
// A change through the view becomes a node of the base's history, and each view then takes a new history
// from the base when it is next used. Only layouts matter, so this serves every kind of view.
import { viewOf, type Layout } from '../../backend/view';
import { mode, withMode } from '../mode';
import { temporaries } from '../scope';
import { keepsElementsApart, spanOf } from '../shape';
import { defineMethods, Tensor, type Origin } from '../tensor';
import { inputOf, Node, type Derivative, type Input } from './history';

/** The `historyVersion` of a tensor whose history has missed a change. No storage has it. */
const STALE = -1;

const baseOf = ({ viewBase: base, storage }: Tensor): Tensor | undefined =>
  base?.storage === storage ? base : undefined; // `Module.to` moves a base away from its views.

/** Whether its history accounts for every recorded change to its memory. A detached tensor's need not. */
export function hasCurrentHistory(x: Tensor): boolean {
  const version = x.historyVersion;
  if (version !== undefined && version !== x.storage.historyVersion) return false;
  return (baseOf(x) ?? x).historyVersion === version;
}

/** For the output of a view op on `input`. Where the base has been disposed of, `input` takes its place. */
export function linkView(view: Tensor, input: Tensor): void {
  const base = baseOf(input);
  view.viewBase = base && !base.disposed ? base : input;
}

/** Without its repeats along expanded dims. */
function unexpanded({ offset, shape, strides }: Layout): Layout {
  return { offset, strides, shape: shape.map((n, dim) => (strides[dim] ? n : Math.min(n, 1))) };
}

const isOverlapping = ({ shape, strides }: Layout): boolean => !keepsElementsApart(shape, strides);

function canFollow(view: Tensor, base: Tensor): boolean {
  const isUsable = !base.disposed && !base.sharding && hasCurrentHistory(base);
  return isUsable && !isOverlapping(base) && !isOverlapping(unexpanded(view));
}

function originOf(inputs: readonly Input[], derivative: Derivative): Origin | undefined {
  return inputs.length > 0 ? new Node('view', inputs, 1, [], derivative).outputs[0] : undefined;
}

/** Puts `x` in zeroed memory at the layout `from`, and gives what is then at the layout `to`. */
function restride(x: Tensor, from: Layout, to: Layout): Tensor {
  const moved = withMode({ grad: false }, () =>
    temporaries(() => {
      const ends = [from, to].map(({ offset, shape, strides }) => offset + spanOf(shape, strides));
      const memory = x.newFull([Math.max(...ends)], 0);
      const target = unexpanded(from);
      const repeated = [...from.shape.keys()].filter((dim) => target.shape[dim] < from.shape[dim]);
      const terms = repeated.length > 0 ? x.sum(repeated, { keepdim: true }) : x;
      new Tensor(viewOf(memory, target)).copy_(terms);
      return new Tensor(viewOf(memory, to));
    }),
  );
  // It is linear, and its transpose is the move the other way.
  if (mode.grad && x.requiresGrad) moved.setOrigin(originOf([inputOf(x)], restriding(to, from)));
  return moved;
}

function restriding(from: Layout, to: Layout): Derivative {
  return ([grad]) => [restride(grad as Tensor, from, to)];
}

/** The layouts of a view and its base, counted from the base's start. They hold no tensor. */
function layoutsOf(view: Tensor, base: Tensor): Layout[] {
  return [view, base].map(({ offset, shape, strides }) => ({
    offset: offset - base.offset,
    shape,
    strides,
  }));
}

/** The written elements' gradient goes to the new values, and the others' to the base as it was. */
function overwriting([part, whole]: readonly Layout[], toOld: boolean, toNew: boolean): Derivative {
  return (grads, needed) => {
    const grad = grads[0] as Tensor;
    const ofNew = (): Tensor => restride(grad, whole, part);
    const ofOld = (): Tensor =>
      grad.maskedFill(restride(grad.newFull(part.shape, 1), part, whole).ne(0), 0);
    return [...(toOld ? [ofOld] : []), ...(toNew ? [ofNew] : [])].map((of, i) =>
      needed[i] ? of() : null,
    );
  };
}

/** Records that `x` has just been overwritten with `values`, which have its shape and dtype. */
export function recordOverwrite(x: Tensor, values: Tensor): void {
  const base = baseOf(x);
  const changed = base && canFollow(x, base) ? base : x;
  if (changed === x) x.setOrigin(values.origin);
  else {
    const inputs = [changed, values].filter(({ requiresGrad }) => requiresGrad).map(inputOf);
    const layouts = layoutsOf(x, changed);
    changed.setOrigin(
      originOf(inputs, overwriting(layouts, changed.requiresGrad, values.requiresGrad)),
    );
  }
  // A base that could not be updated is now an error to use, and so are its other views.
  const missed = baseOf(changed);
  if (missed) missed.historyVersion = STALE;
  changed.viewBase = undefined;
  changed.historyVersion = ++x.storage.historyVersion;
  // Now, since the base may be disposed of before `x` is used again.
  x.updateHistory();
}

declare module '../tensor' {
  interface Tensor {
    /** @internal For a view whose base has been changed in place: takes a new history from it. */
    rebase(): void;
  }
}

defineMethods({
  rebase() {
    const base = baseOf(this);
    if (!base || !canFollow(this, base)) return;
    const [part, whole] = layoutsOf(this, base);
    this.setOrigin(originOf(base.requiresGrad ? [inputOf(base)] : [], restriding(part, whole)));
    this.historyVersion = base.historyVersion;
  },
});
