// The part of a history that one run of a checkpointed function records. It stays in place, so that
// gradients take the paths and the order that they would anyway, and only what its nodes saved comes and goes.
import { FlashtraceError, formatShape } from '../backend/errors';
import { Node, type Derivative, type Saved } from '../core/history';
import { tensorsIn } from '../core/scope';
import type { Tensor } from '../core/tensor';

/** For a node of a second run, the one that took its place: a checkpoint nested in that run refills it. */
const heirs = new WeakMap<Node, Node>();

const withoutSaved: Derivative = () => {
  throw new FlashtraceError(
    'AUTOGRAD',
    'a gradient reached a tensor that was computed inside checkpoint, and not returned from it. Return it',
  );
};

function describeNode(node: Node | undefined): string {
  if (!node) return 'nothing more';
  const inputs = node.inputs.map(({ dtype, shape }) => dtype + formatShape(shape));
  return `${node.name}(${inputs.join(', ')})`;
}

export class Stretch<T> {
  readonly result: T;
  /** The tensors of `result` whose histories end in it. */
  readonly outputs: readonly Tensor[];
  /** Earliest first. */
  readonly nodes: readonly Node[];

  constructor(run: () => T) {
    const { order: start } = new Node('', [], 0, [], withoutSaved);
    this.result = run();
    const isOwn = (node: Node | undefined): node is Node =>
      node !== undefined && node.order > start;
    this.outputs = [...new Set(tensorsIn(this.result))].filter(({ origin }) => isOwn(origin?.node));
    const nodes = new Set(this.outputs.flatMap(({ origin }) => origin?.node ?? []));
    for (const node of nodes)
      for (const parent of node.parents()) if (isOwn(parent)) nodes.add(parent);
    this.nodes = [...nodes].sort((a, b) => a.order - b.order);
  }
}

/** Takes from the nodes all that they saved. The caller frees it. */
export function empty(nodes: readonly Node[]): Saved[] {
  for (const node of nodes) node.expectIntact();
  return nodes.flatMap((node) => {
    const { saved } = node;
    node.saved = [];
    node.derivative = withoutSaved;
    return saved;
  });
}

/** Gives each of `nodes` what its twin from a second run has saved. */
export function refill(nodes: readonly Node[], twins: readonly Node[]): void {
  for (let i = 0; i < Math.max(nodes.length, twins.length); i++) {
    const [first, second] = [nodes.at(i), twins.at(i)].map(describeNode);
    if (first === second) continue;
    throw new FlashtraceError(
      'AUTOGRAD',
      `checkpoint: fn must run the same ops when it is called again, but ran ${first} and then ${second} in its place`,
    );
  }
  twins.forEach((twin, i) => {
    let node = nodes[i];
    for (let heir; (heir = heirs.get(node));) node = heir;
    for (const { tensor } of node.saved) tensor.dispose();
    // Each backward pass refills them before it reads them, so none can go stale.
    node.saved = twin.saved.map((saved) => ({ ...saved, version: undefined }));
    node.derivative = twin.derivative;
    twin.saved = [];
    heirs.set(twin, node);
  });
}
