// A backward pass with `createGraph` is recorded like any other ops. These give the tensors that its
// derivatives read their place in the history.
import { FlashtraceError } from '../../backend/errors';
import { holdsFloats } from '../dtype';
import { mode } from '../mode';
import type { Source, Tensor } from '../tensor';
import { inputOf, isLeaf, Node, unchanged, type Derivative } from './history';

function asOutputOf(x: Tensor, node: Node): Tensor {
  return withHistory(x, node.outputs[0]);
}

/** A handle on `x` whose gradient goes to `source`. */
export function withHistory(x: Tensor, source: Source): Tensor {
  if (isLeaf(source))
    return asOutputOf(x, new Node('leaf', [{ ...inputOf(x), source }], 1, [], unchanged));
  const handle = x.detach();
  handle.setOrigin(source);
  return handle;
}

/** A saved tensor with the history that it had as an `input` or `output` of `node`. An unused index is negative. */
export function withSavedHistory(saved: Tensor, node: Node, input: number, output: number): Tensor {
  if (input >= 0) return withHistory(saved, node.inputs[input].source);
  const hasOrigin = output >= 0 && holdsFloats(saved.dtype);
  return hasOrigin ? withHistory(saved, node.outputs[output]) : saved.detach();
}

/** A handle on `x` to differentiate by, apart from other uses of `x`. It keeps any history that `x` has. */
export function variable(x: Tensor): Tensor {
  return asOutputOf(x, new Node('variable', x.requiresGrad ? [inputOf(x)] : [], 1, [], unchanged));
}

/** Makes it an error to differentiate a user's derivative whose result has no history, since terms would be lost. */
export function guardedDerivative(derivative: Derivative): Derivative {
  return (grads, needed, node) => {
    if (!mode.grad) return derivative(grads, needed, node);
    const given = grads.map((grad) => grad && variable(grad));
    const inputs = [...node.inputs, ...given.flatMap((grad) => (grad ? inputOf(grad) : []))];
    const refuse = (): never => {
      throw new FlashtraceError(
        'AUTOGRAD',
        `${node.name}'s backward cannot be differentiated, since it gave a gradient that has no history. Write it in differentiable ops, and give null for a gradient of zero`,
      );
    };
    return derivative(given, needed, node).map((grad) =>
      !grad || grad.requiresGrad
        ? grad
        : asOutputOf(grad, new Node(node.name, inputs, 1, [], refuse)),
    );
  };
}
