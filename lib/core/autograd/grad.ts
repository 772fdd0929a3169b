// `backward` and `grad`: where a backward pass starts, and what becomes of its results.
import { badArgument, FlashtraceError } from '../../backend/errors';
import { BYTES, localShape } from '../../backend/view';
import { check, expect, expectShape, expectTensor, KINDS, readOptions } from '../checks';
import { listOf } from '../dispatch/arguments';
import { currentScope } from '../lifetime';
import { gradientDtype } from '../float8';
import { withMode } from '../mode';
import { temporaries } from '../scope';
import { sameShape } from '../shape';
import { localOf, wholeOf } from '../shards';
import { defineMethods, Tensor, type Source } from '../tensor';
import { propagate, type PassOptions, type Root } from './backward';
import { withHistory } from './higher-order';
import { isLeaf } from './history';
import { expectCurrentHistory } from './record';

function rootOf(
  where: string,
  output: Tensor,
  grad: Tensor | null | undefined,
  { createGraph }: PassOptions,
): Root {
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
  const seed = withMode({ grad: createGraph }, () => {
    const whole = grad?.to(gradientDtype(output.dtype)) ?? output.newFull(output.shape, 1);
    if (!whole.sharding && !output.sharding) return whole;
    const shard = output.newFull(localShape(output), 0);
    wholeOf(shard, output.sharding).copy_(whole);
    return shard;
  });
  return { source: output.source(), grad: seed };
}

/** A leaf's gradient is dense and shares its memory with nothing, so that it can be updated in place. */
function accumulate(leaf: Tensor, grad: Tensor): void {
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
  // One with a history is replaced, since that history may need it as it is.
  if (earlier && (earlier.origin ?? grad.origin)) return leaf.replaceGrad(earlier.add(grad));
  if (earlier) return void (earlier.sharding ? localOf(earlier) : earlier).add_(grad);
  const { storage } = grad;
  const isOwn =
    storage.refCount === 1 &&
    grad.isContiguous() &&
    grad.numel() * BYTES[grad.dtype] === storage.bytes;
  const own = isOwn ? grad : grad.clone();
  leaf.replaceGrad(leaf.sharding ? wholeOf(own, leaf.sharding) : own);
  if (!isOwn) grad.dispose();
}

export interface BackwardOptions {
  /** Keeps what the ops saved, for another backward pass. By default, as `createGraph`. */
  retainGraph?: boolean;
  /**
   * Records the backward pass, so that the gradients can be differentiated in turn. Activations
   * under `checkpoint` then stay in memory, and sharded tensors are not supported. The `backward`
   * of a custom gradient or op must be written in differentiable ops.
   */
  createGraph?: boolean;
}

export interface GradOptions extends BackwardOptions {
  /** The gradient of each output. One that is a single number needs none. */
  gradOutputs?: Tensor | readonly (Tensor | null)[];
}

let jvpDepth = 0;

/** Runs the function of a `jvp`, which must be able to follow the gradients that it takes. */
export function withinJvp<T>(fn: () => T): T {
  jvpDepth += 1;
  try {
    return withMode({ grad: true }, fn);
  } finally {
    jvpDepth -= 1;
  }
}

function passOptions({
  createGraph = false,
  retainGraph = createGraph,
}: BackwardOptions): PassOptions {
  const caller = { scope: currentScope() };
  return jvpDepth > 0
    ? { retainGraph: true, createGraph: true, caller }
    : { retainGraph, createGraph, caller };
}

/**
 * `grad` for the library's own use, within `temporaries`. It keeps the history, passes over outputs
 * that have none, and gives nothing for an input that they do not depend on.
 */
export function vjp(
  outputs: readonly (Tensor | undefined)[],
  seeds: readonly Tensor[],
  inputs: readonly Tensor[],
  createGraph: boolean,
): (Tensor | undefined)[] {
  const options = { retainGraph: true, createGraph };
  const roots = outputs.flatMap((output, i) =>
    output?.requiresGrad ? rootOf('jvp', output, seeds[i], options) : [],
  );
  const wanted = new Set<Source>(inputs.map((input) => input.source()));
  const found = propagate(roots, (source) => wanted.has(source), options);
  return inputs.map((input) => found.get(input.source()));
}

const BACKWARD_OPTIONS = { retainGraph: KINDS.boolean, createGraph: KINDS.boolean };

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
  const read = readOptions('grad', options, { gradOutputs: GRAD_OUTPUTS, ...BACKWARD_OPTIONS });
  const [{ gradOutputs }, pass] = [read, passOptions(read)];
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
      rootOf('grad', expectTensor('grad', `outputs[${i}]`, output), seeds[i], pass),
    );
    const wanted = new Set(sources);
    const found = propagate(roots, (source) => wanted.has(source), pass);
    return sources.map((source, i) => {
      const gradient = found.get(source);
      if (gradient?.requiresGrad) return withHistory(gradient, gradient.source());
      if (gradient) return wholeOf(gradient.detach(), listOf(inputs)[i].sharding);
      throw new FlashtraceError(
        'AUTOGRAD',
        `grad: the outputs do not depend on inputs[${i}]. Leave it out`,
      );
    });
  });
}

declare module '../tensor' {
  interface Tensor {
    /**
     * Computes this tensor's gradient with respect to each leaf that it depends on, and adds it to
     * that leaf's `grad`. It throws if a tensor that a derivative needs has been changed in place.
     */
    backward(gradient?: Tensor | null, options?: BackwardOptions): void;
  }
}

defineMethods({
  backward(gradient, options) {
    const pass = passOptions(readOptions('backward', options, BACKWARD_OPTIONS));
    this.expectUsable('backward', 'the output');
    if (gradient !== undefined && gradient !== null) expectTensor('backward', 'gradient', gradient);
    temporaries(() => {
      const found = propagate([rootOf('backward', this, gradient, pass)], isLeaf, pass);
      withMode({ grad: pass.createGraph }, () => {
        for (const [leaf, grad] of found) {
          if (isLeaf(leaf) && !leaf.disposed && leaf.requiresGrad) accumulate(leaf, grad);
        }
      });
    });
  },
});
