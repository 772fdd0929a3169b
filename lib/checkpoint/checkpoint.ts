import { recomputing } from '../core/era';
import { Node, type Derivative } from '../core/history';
import { callSync, expectSyncFunction, mode, withMode } from '../core/mode';
import { expectCurrentHistory, inputOf } from '../core/record';
import { temporaries } from '../core/scope';
import { CheckpointInputs } from './inputs';
import { empty, refill, Stretch } from './stretch';

/** Passes gradients on unchanged, once `nodes` have what they need. Made out here, it holds no result. */
function recomputation(
  run: () => unknown,
  inputs: CheckpointInputs,
  nodes: readonly Node[],
): Derivative {
  const { autocast } = mode;
  const again = (): void => refill(nodes, new Stretch(run).nodes);
  return (grads) => {
    recomputing(() =>
      temporaries(() => inputs.replay(() => withMode({ grad: true, autocast }, again))),
    );
    return grads;
  };
}

function record<T>(run: () => T): T {
  const inputs = new CheckpointInputs();
  try {
    const { result, outputs, nodes } = new Stretch(() => inputs.watch(run));
    if (outputs.length > 0) inputs.expectUnchanged();
    for (const output of outputs) expectCurrentHistory('checkpoint', 'a result', output);
    const saved = inputs.saved();
    // A compiled function uses what it captures without a word, but saves what its gradient needs.
    for (const entry of empty(nodes)) {
      if (inputs.isOutside(entry.tensor)) saved.push(entry);
      else entry.tensor.dispose();
    }
    const gate = new Node(
      'checkpoint',
      outputs.map(inputOf),
      outputs.length,
      saved,
      recomputation(run, inputs, nodes),
    );
    outputs.forEach((output, i) => output.setOrigin(gate.outputs[i]));
    if (outputs.length === 0) gate.spend();
    return result;
  } catch (error) {
    for (const { tensor } of inputs.saved()) tensor.dispose();
    throw error;
  }
}

/**
 * Calls `fn(...args)` and keeps none of its activations: the backward pass calls it again, with the
 * same random draws and autocast. Like `scope`, it frees what `fn` makes and does not return.
 */
export function checkpoint<Args extends unknown[], T>(fn: (...args: Args) => T, ...args: Args): T {
  expectSyncFunction('checkpoint', fn);
  const run = (): T => temporaries(() => callSync('checkpoint', () => fn(...args)));
  return mode.grad ? record(run) : run();
}
