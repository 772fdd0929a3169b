// A checkpoint leaves its history in place, so gradients take the paths that they would anyway. Only the
// memory behind what the history saved goes. One node in front of the results replays the ops to refill it.
import { FlashtraceError } from '../backend/errors';
import { Storage } from '../backend/storage';
import { viewOf } from '../backend/view';
import { recomputing } from '../core/autograd/recomputation';
import { inputOf, Node, type Derivative } from '../core/autograd/history';
import { callSync, expectSyncFunction, mode, withMode } from '../core/mode';
import { expectCurrentHistory } from '../core/autograd/record';
import { temporaries, tensorsIn } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { Tape } from './tape';

const NOT_REFILLED = {
  error: () =>
    new FlashtraceError(
      'AUTOGRAD',
      'a gradient reached a tensor that was computed inside checkpoint, and not returned from it. Return it',
    ),
};

function moveOnto(tensor: Tensor, storage: Storage): void {
  const { epoch } = tensor;
  tensor.point({ ...viewOf(tensor), storage });
  tensor.epoch = epoch;
}

/** The nodes behind `outputs` that are later than `start`. */
function nodesSince(start: Node, outputs: readonly Tensor[]): Node[] {
  const nodes = new Set(outputs.flatMap(({ origin }) => origin?.node ?? []));
  for (const node of nodes)
    for (const parent of node.parents()) if (parent.order > start.order) nodes.add(parent);
  return [...nodes];
}

/** Frees what the nodes saved of the tape's results, and gives the emptied handles by placeholder. */
function empty(nodes: readonly Node[], tape: Tape): Map<Storage, Tensor[]> {
  for (const node of nodes) node.expectIntact();
  const emptied = new Map<Storage, Tensor[]>();
  for (const saved of nodes.flatMap((node) => node.saved)) {
    const { tensor } = saved;
    const placeholder = tape.madeAs(tensor.storage);
    if (!placeholder) continue;
    if (!emptied.get(placeholder)?.push(tensor)) emptied.set(placeholder, [tensor]);
    moveOnto(tensor, new Storage(tensor.device, 0, NOT_REFILLED));
    // Each backward pass refills it before it reads it, so it cannot go stale.
    saved.version = undefined;
  }
  return emptied;
}

/** Passes gradients on unchanged, once the handles are refilled. Made out here, it holds no result. */
function refilling(tape: Tape, emptied: ReadonlyMap<Storage, readonly Tensor[]>): Derivative {
  const refill = (placeholder: Storage, storage: Storage): void => {
    for (const tensor of emptied.get(placeholder) ?? [])
      if (!tensor.disposed) moveOnto(tensor, storage);
  };
  return (grads) => (recomputing(() => tape.replay(refill)), grads);
}

function record<T>(run: () => T): T {
  const start = new Node('checkpoint', [], 0, [], () => []);
  const tape = new Tape();
  try {
    const result = withMode({ tape }, run);
    const outputs = [...new Set(tensorsIn(result))].filter(
      ({ origin }) => origin && origin.node.order > start.order,
    );
    if (outputs.length > 0) tape.expectUnchangedInputs();
    for (const output of outputs) expectCurrentHistory('checkpoint', 'a result', output);
    const nodes = nodesSince(start, outputs);
    const emptied = empty(nodes, tape);
    tape.trim(new Set(emptied.keys()));
    const gate = new Node(
      'checkpoint',
      outputs.map(inputOf),
      outputs.length,
      [...tape.inputs.values()],
      refilling(tape, emptied),
    );
    // What a compiled function ran inside `fn` is replayed as a graph too.
    gate.compiled ??= nodes.find(({ compiled }) => compiled)?.compiled;
    outputs.forEach((output, i) => output.setOrigin(gate.outputs[i]));
    return result;
  } catch (error) {
    for (const { tensor } of tape.inputs.values()) tensor.dispose();
    throw error;
  }
}

/**
 * Calls `fn(...args)` once and keeps none of its activations: the backward pass runs the recorded ops
 * again, with the same random draws. Like `scope`, it frees what `fn` makes and does not return.
 */
export function checkpoint<Args extends unknown[], T>(fn: (...args: Args) => T, ...args: Args): T {
  expectSyncFunction('checkpoint', fn);
  const run = (): T => temporaries(() => callSync('checkpoint', () => fn(...args)));
  return mode.grad ? record(run) : run();
}
