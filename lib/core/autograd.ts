// Reverse mode. Derivatives are ordinary ops, so under a trace the backward pass is traced too.
import { badArgument, FlashtraceError, formatShape } from '../backend/errors';
import { BYTES, localShape } from '../backend/view';
import { check, expect, expectShape, expectTensor, KINDS, readOptions } from './checks';
import { Debts } from './debts';
import { listOf } from './dispatch';
import { reachableFrom, sourcesBehind, type Input, type Node, type Source } from './history';
import { mode, withMode } from './mode';
import { expectCurrentHistory } from './record';
import { temporaries } from './scope';
import { broadcastsTo, sameShape } from './shape';
import { localOf, wholeOf } from './shards';
import { fromOneSite } from './site';
import { defineMethods, Tensor } from './tensor';

export interface Root {
  readonly source: Source;
  readonly grad: Tensor;
}

/** Undoes broadcasting and casts. The result is a new handle. */
function conform(node: Node, grad: Tensor, { shape, dtype }: Input): Tensor {
  if (!broadcastsTo(shape, grad.shape)) {
    throw badArgument(
      `${node.name}'s backward`,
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

/**
 * Carries gradients back from `roots`, through the nodes that lead to a wanted source, and gives what
 * reaches each of those. Call it inside `temporaries`, which frees the rest.
 */
export function propagate(
  roots: readonly Root[],
  isWanted: (source: Source) => boolean,
  retainGraph: boolean,
): Map<Source, Tensor> {
  const nodes = reachableFrom(roots.map(({ source }) => source));
  // The inputs are taken now, since a graph break within a derivative redirects them.
  const useful = new Map<Node, readonly Input[]>();
  const isNeeded = ({ source }: Input): boolean =>
    isWanted(source) || ('node' in source && useful.has(source.node));
  for (const node of nodes.toReversed())
    if (node.inputs.some(isNeeded)) useful.set(node, node.inputs);
  for (const node of useful.keys()) node.expectIntact();

  const pending = new Map<Source, Tensor>();
  const deliver = (source: Source, grad: Tensor): void => {
    const earlier = pending.get(source);
    pending.set(source, earlier ? earlier.add(grad) : grad);
    if (earlier) for (const term of [earlier, grad]) term.dispose();
  };

  const debts = new Debts(deliver);

  const walk = (): void => {
    for (const { source, grad } of roots) deliver(source, grad.detach());
    for (const node of nodes) {
      const inputs = useful.get(node);
      if (!inputs) continue;
      debts.settle(node.outputs);
      const grads = node.outputs.map((origin) => pending.get(origin) ?? null);
      if (grads.some(Boolean)) {
        const needed = inputs.map(isNeeded);
        const results = temporaries(() =>
          node
            .derivative(grads, needed)
            .map((grad, i) => grad && needed[i] && conform(node, grad, inputs[i])),
        );
        results.forEach((grad, i) => {
          const { source, owes } = inputs[i];
          if (grad && owes) debts.add(source, grad, owes);
          else if (grad) deliver(source, grad);
        });
      }
      for (const origin of node.outputs) {
        if (isWanted(origin)) continue;
        pending.get(origin)?.dispose();
        pending.delete(origin);
      }
      if (!retainGraph) node.spend();
    }
    debts.settleAll();
  };
  withMode({ grad: false, autocast: undefined }, () => fromOneSite(walk));
  return pending;
}

function rootOf(where: string, output: Tensor, grad: Tensor | null | undefined): Root {
  expectCurrentHistory(where, 'the output', output);
  if (!output.requiresGrad) {
    throw new FlashtraceError(
      'AUTOGRAD',
      `${where}: the output depends on nothing that has requiresGrad, or was computed under noGrad`,
    );
  }
  if (!grad && output.numel() !== 1) {
    throw badArgument(
      where,
      'an output that is given no gradient',
      'a single number (use sum() or mean())',
      output,
      'SHAPE_MISMATCH',
    );
  }
  if (grad) {
    expectShape(where, 'the gradient', grad, output.shape, 'like the output');
    if (grad.device !== output.device)
      throw badArgument(where, 'the gradient', `on ${output.device}`, grad, 'DEVICE_MISMATCH');
  }
  const seed = withMode({ grad: false }, () => {
    const whole = grad?.to(output.dtype) ?? output.newFull(output.shape, 1);
    if (!whole.sharding && !output.sharding) return whole;
    const shard = output.newFull(localShape(output), 0);
    wholeOf(shard, output.sharding).copy_(whole);
    return shard;
  });
  return { source: output.source(), grad: seed };
}

function computedOutside(where: string, tensor: Tensor): FlashtraceError {
  return new FlashtraceError(
    'TRACING',
    `${where} inside a compiled function reached a ${tensor.summary()} that was computed outside it. Compute it inside, or detach() it`,
  );
}

/** A leaf's gradient is dense and shares its memory with nothing, so that it can be updated in place. */
function accumulate(leaf: Tensor, grad: Tensor): void {
  if (mode.tracer?.hidesHistory(leaf)) throw computedOutside('backward', leaf);
  const { dtype, device } = leaf;
  // Its module has been moved since the forward pass.
  if (grad.dtype !== dtype || grad.device !== device)
    return accumulate(leaf, grad.to({ dtype, device }));
  if (!sameShape(grad.shape, localShape(leaf))) {
    throw new FlashtraceError(
      'AUTOGRAD',
      `backward: a ${leaf.summary()} has been split another way since the forward pass`,
    );
  }
  const earlier = leaf.peekGrad();
  if (earlier) return void (earlier.sharding ? localOf(earlier) : earlier).add_(grad);
  const { storage } = grad;
  const isOwn =
    storage.holders === 1 &&
    grad.isContiguous() &&
    grad.numel() * BYTES[grad.dtype] === storage.bytes;
  const own = isOwn ? grad : grad.clone();
  leaf.replaceGrad(leaf.sharding ? wholeOf(own, leaf.sharding) : own);
  if (!isOwn) grad.dispose();
}

/** A trace cannot see whether a tensor that was computed outside it depends on another from outside. */
function expectWholeHistory(roots: readonly Root[], targets: readonly Source[]): void {
  const { tracer } = mode;
  if (!tracer) return;

  const outsiders = targets.filter((target) => target instanceof Tensor && tracer.observe(target));
  for (const source of sourcesBehind(roots.map((root) => root.source))) {
    if (
      !(source instanceof Tensor && tracer.hidesHistory(source)) ||
      outsiders.every((target) => target === source)
    )
      continue;
    throw computedOutside('grad', source);
  }
}

export interface GradOptions {
  /** The gradient of each output. One that is a single number needs none. */
  gradOutputs?: Tensor | readonly (Tensor | null)[];
  /** Keeps what the ops saved, for another backward pass. */
  retainGraph?: boolean;
}

const GRAD_OUTPUTS = check<Tensor | readonly (Tensor | null)[]>(
  'a tensor, or an array of tensors and nulls',
  (value) => listOf(value).every((item) => item === null || item instanceof Tensor),
);

/** The gradients of `outputs` with respect to each of `inputs`. It leaves every `grad` as it is. */
export function grad(
  outputs: Tensor | readonly Tensor[],
  inputs: Tensor | readonly Tensor[],
  options?: GradOptions,
): Tensor[] {
  const { gradOutputs, retainGraph = false } = readOptions('grad', options, {
    gradOutputs: GRAD_OUTPUTS,
    retainGraph: KINDS.boolean,
  });
  const results = expect('grad', 'outputs', listOf(outputs), KINDS.tensors);
  const seeds = listOf(gradOutputs ?? results.map(() => null));
  if (seeds.length !== results.length)
    throw badArgument(
      'grad',
      'gradOutputs',
      `one for each of the ${results.length} outputs`,
      gradOutputs,
    );
  const sources = listOf(inputs).map((input, i) => {
    if (expectTensor('grad', `inputs[${i}]`, input).requiresGrad) return input.source();
    throw badArgument('grad', `inputs[${i}]`, 'a tensor that has requiresGrad', input, 'AUTOGRAD');
  });
  return temporaries(() => {
    const roots = results.map((output, i) =>
      rootOf('grad', expectTensor('grad', `outputs[${i}]`, output), seeds[i]),
    );
    expectWholeHistory(roots, sources);
    const wanted = new Set(sources);
    const found = propagate(roots, (source) => wanted.has(source), retainGraph);
    return sources.map((source, i) => {
      const gradient = found.get(source);
      if (gradient) return wholeOf(gradient.detach(), listOf(inputs)[i].sharding);
      throw new FlashtraceError(
        'AUTOGRAD',
        `grad: the outputs do not depend on inputs[${i}]. Leave it out`,
      );
    });
  });
}

declare module './tensor' {
  interface Tensor {
    /** Adds this tensor's gradient to the `grad` of each leaf that it depends on. */
    backward(gradient?: Tensor | null, options?: { retainGraph?: boolean }): void;
  }
}

defineMethods({
  backward(gradient, options) {
    const { retainGraph = false } = readOptions('backward', options, {
      retainGraph: KINDS.boolean,
    });
    this.expectUsable('backward', 'the output');
    if (gradient !== undefined && gradient !== null) expectTensor('backward', 'gradient', gradient);
    temporaries(() => {
      const found = propagate(
        [rootOf('backward', this, gradient)],
        (source) => source instanceof Tensor,
        retainGraph,
      );
      withMode({ grad: false }, () => {
        for (const [leaf, grad] of found) {
          if (leaf instanceof Tensor && !leaf.disposed && leaf.requiresGrad) accumulate(leaf, grad);
        }
      });
    });
  },
});
