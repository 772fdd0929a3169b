// Activation checkpointing. The history stays as it is, so gradients take their usual paths, but the memory
// of its saved tensors is freed. A node in front of the results recomputes them in the backward pass.
import { FlashtraceError } from '../backend/errors';
import { Storage } from '../backend/storage';
import { viewOf } from '../backend/view';
import { inputOf, Node, type Derivative } from '../core/autograd/history';
import { recomputing } from '../core/autograd/recomputation';
import { expectCurrentHistory } from '../core/autograd/record';
import { callSync, expectSyncFunction, mode, withMode } from '../core/mode';
import { temporaries, tensorsIn } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { Tape } from './tape';

const NOT_RECOMPUTED = {
  error: () =>
    new FlashtraceError(
      'AUTOGRAD',
      'a gradient reached a tensor that was computed inside checkpoint, and not returned from it. Return it',
    ),
};

function setStorage(tensor: Tensor, storage: Storage): void {
  const { historyVersion } = tensor;
  tensor.point({ ...viewOf(tensor), storage });
  tensor.historyVersion = historyVersion;
}

/** The nodes behind `outputs` that are later than `start`. */
function nodesSince(start: Node, outputs: readonly Tensor[]): Node[] {
  const nodes = new Set(outputs.flatMap(({ origin }) => origin?.node ?? []));
  for (const node of nodes)
    for (const parent of node.parents()) if (parent.order > start.order) nodes.add(parent);
  return [...nodes];
}

/** Frees what the nodes saved of the tape's results, and gives the freed handles by placeholder. */
function freeSavedTensors(nodes: readonly Node[], tape: Tape): Map<Storage, Tensor[]> {
  for (const node of nodes) node.expectIntact();
  const freed = new Map<Storage, Tensor[]>();
  for (const saved of nodes.flatMap((node) => node.saved)) {
    const { tensor } = saved;
    const placeholder = tape.madeAs(tensor.storage);
    if (!placeholder) continue;
    if (!freed.get(placeholder)?.push(tensor)) freed.set(placeholder, [tensor]);
    setStorage(tensor, new Storage(tensor.device, 0, NOT_RECOMPUTED));
    // Each backward pass recomputes it before it reads it, so it cannot go stale.
    saved.version = undefined;
  }
  return freed;
}

/** Passes gradients on unchanged, after recomputing the freed tensors. As a separate function it captures no result. */
function recomputeThenPass(tape: Tape, freed: ReadonlyMap<Storage, readonly Tensor[]>): Derivative {
  const restore = (placeholder: Storage, storage: Storage): void => {
    for (const tensor of freed.get(placeholder) ?? [])
      if (!tensor.disposed) setStorage(tensor, storage);
  };
  return (grads) => (recomputing(() => tape.replay(restore)), grads);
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
    const freed = freeSavedTensors(nodes, tape);
    tape.trim(new Set(freed.keys()));
    const recompute = new Node(
      'checkpoint',
      outputs.map(inputOf),
      outputs.length,
      [...tape.inputs.values()],
      recomputeThenPass(tape, freed),
    );
    // What a compiled function ran inside `fn` is replayed as a graph too.
    recompute.compiled ??= nodes.find(({ compiled }) => compiled)?.compiled;
    outputs.forEach((output, i) => output.setOrigin(recompute.outputs[i]));
    return result;
  } catch (error) {
    for (const { tensor } of tape.inputs.values()) tensor.dispose();
    throw error;
  }
}

/**
 * Returns `fn(...args)` without keeping its activations, which the backward pass computes again.
 * `fn` itself is called only once. Its recorded ops are replayed with the same random draws, so the
 * gradients are unchanged. Calls can nest, and do not break a compiled graph.
 *
 * - `fn` may capture tensors, and captured parameters get their gradients. Whatever its ops read
 *   from outside is kept until the backward pass, and changing that in place is an `AUTOGRAD`
 *   error.
 * - Like `scope`, it frees what `fn` makes and does not return. Gradients pass only through what it
 *   returns.
 */
export function checkpoint<Args extends unknown[], T>(fn: (...args: Args) => T, ...args: Args): T {
  expectSyncFunction('checkpoint', fn);
  const run = (): T => temporaries(() => callSync('checkpoint', () => fn(...args)));
  return mode.grad ? record(run) : run();
}
