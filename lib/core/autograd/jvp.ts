// A backward pass is linear in the gradient that it starts from, so its own derivative by that
// gradient is the forward one. Ops therefore need no second set of rules.
import { badArgument } from '../../backend/errors';
import { expect, expectDtype, expectFloating, expectShape, expectTensor, KINDS } from '../checks';
import { listOf } from '../dispatch/arguments';
import { callSync, expectSyncFunction, mode, withMode } from '../mode';
import { temporaries } from '../scope';
import type { Tensor } from '../tensor';
import { vjp, withinJvp } from './grad';
import { variable } from './higher-order';
import { isLeaf, reachableFrom, type Node } from './history';
import { expectCurrentHistory } from './record';

function expectPairs(primals: readonly Tensor[], tangents: readonly Tensor[]): void {
  if (tangents.length !== primals.length)
    throw badArgument('jvp', 'tangents', `one for each of the ${primals.length} primals`, tangents);
  primals.forEach((primal, i) => {
    const [name, other] = [`tangents[${i}]`, `primals[${i}]`];
    expectFloating('jvp', other, expectTensor('jvp', other, primal));
    expectCurrentHistory('jvp', other, primal);
    const tangent = expectTensor('jvp', name, tangents[i]);
    expectShape('jvp', name, tangent, primal.shape, `like ${other}`);
    expectDtype('jvp', name, tangent, primal.dtype, other);
    if (tangent.device !== primal.device)
      throw badArgument('jvp', name, `on ${primal.device}`, tangent, 'DEVICE_MISMATCH');
    if (primal.sharding ?? tangent.sharding)
      throw badArgument('jvp', `${other} and ${name}`, 'not sharded', primal, 'NOT_SUPPORTED');
  });
}

/** Whether a gradient of `outputs` could lead anywhere but to the `own` variables. */
function leadsOutside(outputs: readonly Tensor[], own: readonly (Node | undefined)[]): boolean {
  const isEnd = (node: Node): boolean =>
    node.inputs.length === 0
      ? !own.includes(node)
      : node.inputs.some(({ source }) => isLeaf(source));
  const sources = outputs.filter(({ requiresGrad }) => requiresGrad).map((x) => x.source());
  return sources.some(isLeaf) || reachableFrom(sources).some(isEnd);
}

function pushForward(
  outputs: readonly Tensor[],
  variables: readonly Tensor[],
  tangents: readonly Tensor[],
  isRecorded: boolean,
): Tensor[] {
  const zeroLike = (x: Tensor): Tensor => x.newFull(x.shape, 0);
  const seeds = outputs.map((x) => (x.requiresGrad ? variable(zeroLike(x)) : zeroLike(x)));
  const grads = vjp(outputs, seeds, variables, true);
  return vjp(grads, tangents, seeds, isRecorded).map(
    (tangent, i) => tangent ?? zeroLike(outputs[i]),
  );
}

/**
 * Returns `fn(...primals)` and its derivative in the direction of `tangents`. `fn` returns a tensor
 * or an array of them. Both results have gradients for the primals, the tangents and any parameters
 * that `fn` uses.
 *
 * It differentiates `fn`'s backward pass, so it costs about one forward and two backward passes,
 * and keeps `fn`'s activations until it returns. Calls can nest, and `fn` may call `grad`. Within
 * `fn`, `detach` and `noGrad` stop a tangent as they stop a gradient.
 */
export function jvp<Result extends Tensor | Tensor[]>(
  fn: (...primals: Tensor[]) => Result,
  primals: Tensor | readonly Tensor[],
  tangents: Tensor | readonly Tensor[],
): [output: Result, tangent: Result] {
  expectSyncFunction('jvp', fn);
  const points = expect('jvp', 'primals', listOf(primals), KINDS.tensors);
  const directions = expect('jvp', 'tangents', listOf(tangents), KINDS.tensors);
  expectPairs(points, directions);
  const variables = points.map(variable);
  // `fn` gets handles of its own, which it may change in place or dispose of.
  const result = withinJvp(() => callSync('jvp', () => fn(...variables.map((x) => x.clone()))));
  const outputs = expect('jvp', "fn's results", listOf(result), KINDS.tensors);
  outputs.forEach((output) => output.expectUsable('jvp', "fn's result"));
  const own = variables.map(({ origin }) => origin?.node);
  const hasHistory = mode.grad && leadsOutside(outputs, own);
  const isRecorded = hasHistory || (mode.grad && directions.some((x) => x.requiresGrad));
  const slopes = withMode({ grad: true }, () =>
    temporaries(() => pushForward(outputs, variables, directions, isRecorded)),
  );
  for (const each of variables) each.dispose();
  const values = hasHistory ? outputs : outputs.map((output) => output.detach());
  const [output, tangent] = Array.isArray(result) ? [values, slopes] : [values[0], slopes[0]];
  return [output as Result, tangent as Result];
}
