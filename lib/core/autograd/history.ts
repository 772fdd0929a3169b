// The record that autograd walks back through.
import { FlashtraceError } from '../../backend/errors';
import { gradientDtype } from '../float8';
import { localShape, type DType, type Shape } from '../../backend/view';
import type { Signature } from '../dispatch/signature';
import { mode } from '../mode';
import { Tensor, type Origin, type Source } from '../tensor';

declare module '../tensor' {
  interface Origin {
    readonly node: Node;
  }
}

/** Not `'node' in source`, since looking for a name that a tensor lacks goes through a proxy. */
export const isLeaf = (source: Source): source is Tensor => source instanceof Tensor;

/** A sum over some ranks. Equal ones are the same object. */
export interface AllReduce {
  /** Of tensors of one dtype and device. It runs beside later work, until its results are asked for. */
  start(terms: readonly Tensor[]): () => Tensor[];
}

export interface Input {
  readonly source: Source;
  readonly shape: Shape;
  readonly dtype: DType;
  /** Set where the gradient must yet be summed over some ranks. */
  readonly allReduce?: AllReduce;
}

export function inputOf(tensor: Tensor): Input {
  return { source: tensor.source(), shape: localShape(tensor), dtype: gradientDtype(tensor.dtype) };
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
  node: Node,
) => readonly (Tensor | null | undefined)[];

export const unchanged: Derivative = (grads) => grads;

let nodes = 0;

export class Node {
  /** Later nodes have higher numbers, so this is a topological order. */
  readonly order = ++nodes;
  readonly outputs: readonly Origin[];
  /** Whether what it saved has been freed. */
  isFreed = false;
  /** The call of a compiled function that recorded it. */
  compiled = mode.tracer?.call;
  /** Set where the derivative depends only on this and on what it saved: a built-in op's, or a list of values. */
  signature: Signature | readonly unknown[] | undefined;
  /** Gathers the weights that the derivative reads, ahead of it. */
  prefetch: (() => void) | undefined;
  /** The latest search that has reached it. */
  mark = 0;
  private refCount = 0;

  /** It takes over the handles in `saved`. */
  constructor(
    readonly name: string,
    readonly inputs: readonly Input[],
    outputCount: number,
    public saved: readonly Saved[],
    public derivative: Derivative,
  ) {
    const outputs: Origin[] = [];
    for (let index = 0; index < outputCount; index++) outputs.push({ node: this, index });
    this.outputs = outputs;
    for (const { source } of inputs) if (!isLeaf(source)) source.node.retain();
  }

  parents(): Node[] {
    const parents: Node[] = [];
    for (const { source } of this.inputs) if (!isLeaf(source)) parents.push(source.node);
    return parents;
  }

  retain(): void {
    this.refCount += 1;
  }

  /** Disposing of a result frees what only its history kept. A loop, since histories can be deep. */
  release(): void {
    if (this.refCount > 1) return void (this.refCount -= 1);
    const dropped: Node[] = [this];
    for (let node; (node = dropped.pop());) {
      if (--node.refCount > 0) continue;
      node.freeSaved();
      for (const { source } of node.inputs) if (!isLeaf(source)) dropped.push(source.node);
    }
  }

  freeSaved(): void {
    if (this.saved.length === 0) return;
    this.isFreed = true;
    for (const { tensor } of this.saved) tensor.dispose();
    // A disposed handle still reaches its storage, which the collector then could not free.
    this.saved = [];
    this.derivative = () => [];
    this.prefetch = undefined;
  }

  expectIntact(): void {
    if (this.isFreed) {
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

let searches = 0;

/** A number that no node has as its `mark`. */
export function newMark(): number {
  return ++searches;
}

/** The nodes that `roots` depend on, themselves included, earliest first. */
export function reachableFrom(roots: readonly Source[]): Node[] {
  const mark = newMark();
  const reached: Node[] = [];
  const visit = (source: Source): void => {
    if (isLeaf(source) || source.node.mark === mark) return;
    source.node.mark = mark;
    reached.push(source.node);
  };
  roots.forEach(visit);
  for (const { inputs } of reached) for (const { source } of inputs) visit(source);
  return reached.sort((a, b) => a.order - b.order);
}
