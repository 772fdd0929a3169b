// The record that autograd walks back through.
import { FlashtraceError } from '../backend/errors';
import type { DType, Shape } from '../backend/view';
import type { Debt } from './debts';
import type { Tensor } from './tensor';

/** One output of a recorded op. */
export interface Origin {
  readonly node: Node;
  readonly index: number;
}

/** Where a gradient goes next: to an op's output, or to a leaf. */
export type Source = Origin | Tensor;

export interface Input {
  readonly source: Source;
  readonly shape: Shape;
  readonly dtype: DType;
  /** Set where the gradient must yet be summed over some ranks. */
  readonly owes?: Debt;
}

/** Something that the derivative reads, and the version that it had. */
export interface Saved {
  readonly name: string;
  readonly tensor: Tensor;
  /** Undefined where another record does the checking. */
  version: number | undefined;
}

/** Gives a gradient for each input that is `needed`, or nothing where it is zero. */
export type Derivative = (
  grads: readonly (Tensor | null)[],
  needed: readonly boolean[],
) => readonly (Tensor | null | undefined)[];

let nodes = 0;

export class Node {
  /** Later nodes have higher numbers, so this is a topological order. */
  readonly order = ++nodes;
  readonly outputs: readonly Origin[];
  /** Whether what it saved has been freed. */
  spent = false;
  private holders = 0;

  /** It takes over the handles in `saved`. */
  constructor(
    readonly name: string,
    public inputs: readonly Input[],
    outputCount: number,
    public saved: readonly Saved[],
    public derivative: Derivative,
  ) {
    this.outputs = Array.from({ length: outputCount }, (_, index) => ({ node: this, index }));
    for (const parent of this.parents()) parent.retain();
  }

  parents(): Node[] {
    return this.inputs.flatMap(({ source }) => ('node' in source ? [source.node] : []));
  }

  /** Sends each input's gradient where `redirected` says. */
  redirect(redirected: (source: Source) => Source): void {
    const before = this.parents();
    this.inputs = this.inputs.map((input) => ({ ...input, source: redirected(input.source) }));
    for (const parent of this.parents()) parent.retain();
    for (const parent of before) parent.release();
  }

  retain(): void {
    this.holders += 1;
  }

  /** Disposing of a result frees what only its history kept. A loop, since histories can be deep. */
  release(): void {
    const dropped: Node[] = [this];
    for (let node; (node = dropped.pop());) {
      if (--node.holders > 0) continue;
      node.spend();
      for (const parent of node.parents()) dropped.push(parent);
    }
  }

  spend(): void {
    if (this.saved.length === 0) return;
    this.spent = true;
    for (const { tensor } of this.saved) tensor.dispose();
    // A disposed handle still reaches its storage, which the collector then could not free.
    this.saved = [];
    this.derivative = () => [];
  }

  expectIntact(): void {
    if (this.spent) {
      throw new FlashtraceError(
        'AUTOGRAD',
        `an earlier backward pass freed what ${this.name} had saved. Pass { retainGraph: true } to that one, or detach() the tensor that links the two`,
      );
    }
    for (const { name, tensor, version } of this.saved) {
      if (version === undefined || tensor.storage.version === version) continue;
      throw new FlashtraceError(
        'AUTOGRAD',
        `the gradient of ${this.name} needs ${name}, which has since been changed in place. Call backward() before the change, or change a clone()`,
      );
    }
  }
}

/** The nodes that `roots` depend on, themselves included, latest first. */
export function reachableFrom(roots: readonly Source[]): Node[] {
  const reached = new Set(roots.flatMap((source) => ('node' in source ? [source.node] : [])));
  for (const node of reached) for (const parent of node.parents()) reached.add(parent);
  return [...reached].sort((a, b) => b.order - a.order);
}

/** `roots`, and every source that a gradient can reach from them. */
export function sourcesBehind(roots: readonly Source[]): Set<Source> {
  return new Set([
    ...roots,
    ...reachableFrom(roots).flatMap(({ inputs }) => inputs.map(({ source }) => source)),
  ]);
}
