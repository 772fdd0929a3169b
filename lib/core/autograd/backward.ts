// The walk back through a history. Derivatives are ordinary ops, so a compiled function records them too.
import { badArgument, FlashtraceError, formatShape } from '../../backend/errors';
import type { Scope } from '../lifetime';
import { mode, withMode } from '../mode';
import { temporaries } from '../scope';
import { broadcastsTo, sameShape } from '../shape';
import { fromOneSite } from '../site';
import type { Source, Tensor } from '../tensor';
import { isLeaf, newMark, reachableFrom, type Input, type Node } from './history';
import { afterHooks, hasHooks, hooks } from './hooks';
import { PendingAllReduces } from './pending-all-reduces';

export interface Root {
  readonly source: Source;
  readonly grad: Tensor;
}

export interface BackwardStep {
  readonly node: Node;
  /** For each input, whether its gradient leads to a wanted source. */
  readonly needed: readonly boolean[];
}

/** Consecutive steps of a backward pass. */
export interface BackwardPass {
  readonly steps: readonly BackwardStep[];
  /** The gradients that have arrived, and have not been passed on. */
  readonly pending: Map<Source, Tensor>;
  readonly isWanted: (source: Source) => boolean;
  readonly retainGraph: boolean;
  /** False where the steps call hooks or are recorded, and so do more than give gradients. */
  readonly isPlain: boolean;
  /** Takes the steps. */
  run(): void;
}

export interface PassOptions {
  readonly retainGraph: boolean;
  readonly createGraph: boolean;
  /** Left out for a pass of the library's own, which calls no hooks. */
  readonly caller?: { readonly scope: Scope | undefined };
}

/** Undoes broadcasting and casts, for the op of this `name`. The result is a new handle. */
export function conform(
  name: string,
  grad: Tensor,
  { shape, dtype }: Pick<Input, 'shape' | 'dtype'>,
): Tensor {
  if (!broadcastsTo(shape, grad.shape)) {
    throw badArgument(
      `${name}'s backward`,
      'a gradient',
      `of shape ${formatShape(shape)}`,
      grad,
      'SHAPE_MISMATCH',
    );
  }
  if (sameShape(shape, grad.shape)) return grad.to(dtype);
  const added = grad.ndim - shape.length;
  const dims = [...grad.shape.keys()].filter(
    (dim) => dim < added || shape[dim - added] !== grad.shape[dim],
  );
  return grad.sum(dims, { dtype }).view(shape);
}

/** The nodes that lead from `roots` to a wanted source, latest first. */
function stepsFrom(roots: readonly Root[], isWanted: (source: Source) => boolean): BackwardStep[] {
  const useful = newMark();
  const isNeeded = ({ source }: Input): boolean =>
    (!isLeaf(source) && source.node.mark === useful) || isWanted(source);
  const steps: BackwardStep[] = [];
  for (const node of reachableFrom(roots.map(({ source }) => source))) {
    const needed = node.inputs.map(isNeeded);
    if (!needed.includes(true)) continue;
    node.expectIntact();
    node.mark = useful;
    steps.push({ node, needed });
  }
  return steps.reverse();
}

/** Splits the steps where they enter or leave a compiled call. */
function byCompiledCall(steps: readonly BackwardStep[]): BackwardStep[][] {
  const groups: BackwardStep[][] = [];
  steps.forEach((step, i) => {
    if (i === 0 || step.node.compiled !== steps[i - 1].node.compiled) groups.push([]);
    groups[groups.length - 1].push(step);
  });
  return groups;
}

function expectUnsharded(steps: readonly BackwardStep[]): void {
  if (!steps.some(({ node }) => node.name === 'shard')) return;
  const message = 'createGraph and jvp cannot follow a gradient through a sharded tensor';
  throw new FlashtraceError('NOT_SUPPORTED', message);
}

/**
 * Carries gradients back from `roots`, through the nodes that lead to a wanted source, and gives what
 * reaches each of those. Call it inside `temporaries`, which frees the rest.
 */
export function propagate(
  roots: readonly Root[],
  isWanted: (source: Source) => boolean,
  { retainGraph, createGraph, caller }: PassOptions,
): Map<Source, Tensor> {
  const pending = new Map<Source, Tensor>();
  const deliver = (source: Source, grad: Tensor): void => {
    const earlier = pending.get(source);
    pending.set(source, earlier ? earlier.add(grad) : grad);
    if (earlier) for (const term of [earlier, grad]) term.dispose();
  };
  const allReduces = new PendingAllReduces(deliver);

  const hooked = caller && hooks.exist ? new Set<Source>() : undefined;
  const callHooks = (source: Source): void => {
    const grad = pending.get(source);
    if (!grad || !hooked || !hasHooks(source) || hooked.has(source)) return;
    hooked.add(source);
    pending.set(source, afterHooks(source, grad, caller?.scope));
    grad.dispose();
  };

  const all = stepsFrom(roots, isWanted);
  const regathering = all.filter(({ node }) => node.prefetch);
  let regathered = 0;

  const take = ({ node, needed }: BackwardStep): void => {
    allReduces.finishFor(node.outputs);
    if (hooked) node.outputs.forEach(callHooks);
    const grads = node.outputs.map((origin) => pending.get(origin) ?? null);
    if (grads.some(Boolean)) {
      const results = temporaries(() =>
        node
          .derivative(grads, needed, node)
          .map((grad, i) => grad && needed[i] && conform(node.name, grad, node.inputs[i])),
      );
      results.forEach((grad, i) => {
        const { source, allReduce } = node.inputs[i];
        if (grad && allReduce) allReduces.add(source, grad, allReduce);
        else if (grad) deliver(source, grad);
      });
    }
    // To overlap this derivative, the next gather must come before its gradient's reduction. Eager mode
    // keeps the same order, so that ranks agree whichever of them run compiled.
    if (node.prefetch) regathering.at(++regathered)?.node.prefetch?.();
    for (const origin of node.outputs) {
      if (isWanted(origin)) continue;
      pending.get(origin)?.dispose();
      pending.delete(origin);
    }
    if (!retainGraph) node.freeSaved();
  };

  if (createGraph) expectUnsharded(all);
  const isPlain = !createGraph && !(hooked && all.some(({ node }) => node.outputs.some(hasHooks)));
  const walk = (): void => {
    for (const { source, grad } of roots)
      deliver(source, createGraph ? grad.expand(grad.shape) : grad.detach());
    for (const steps of mode.tracer ? [all] : byCompiledCall(all)) {
      const run = (): void => steps.forEach(take);
      const compiled = mode.tracer ?? steps[0].node.compiled;
      if (compiled) compiled.differentiate({ steps, pending, isWanted, retainGraph, isPlain, run });
      else run();
    }
    allReduces.finishAll();
    if (hooked) [...pending.keys()].forEach(callHooks);
  };
  withMode({ grad: createGraph, autocast: undefined }, () => fromOneSite(walk));
  return pending;
}
