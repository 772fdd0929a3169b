import type { Device } from '../backend/device';
import { badArgument, FlashtraceError, formatShape } from '../backend/errors';
import { Storage } from '../backend/storage';
import { localShape, type DType, type Shape, type View } from '../backend/view';
import { describeSharding, type Sharding } from '../backend/world/mesh';
import { isFloating } from './dtype';
import { refuseFloat8 } from './float8';
import { currentScope, moveTo, type Scope } from './lifetime';
import { mode } from './mode';
import { countOf, isContiguous, sameShape } from './shape';
import { captureSite, userLine, type Site } from './site';
import { typeFor, type TensorType } from './tensor-type';

const OPERATORS =
  "JavaScript's operators do not work on tensors. Use add, sub, mul, div, remainder, pow and neg for + - * / % ** and -x; lt, le, gt and ge for < <= > and >=; or item() for the number in it";

/** `array[tensor]` converts to a string just as printing does. lib/conditions tells them apart. */
export const stringConversion: { check?: (site: Site) => void } = {};

/** How many times a tensor has been given other memory. */
export const moves = { count: 0 };

/** One output of a recorded op. autograd/history.ts adds the op's `node`. */
export interface Origin {
  readonly index: number;
}

/** Where a gradient goes next: to an op's output, or to a leaf. */
export type Source = Origin | Tensor;

/**
 * An array of up to 8 dims on one device. Make one with `tensor`, `zeros`, `randn` and the like.
 * Several tensors may be views of the same memory.
 *
 * JavaScript's arithmetic and ordering operators throw on a tensor, and so does assigning to
 * `data`, `device` or an index. Use methods such as `add`, `lt` and `copy_` instead.
 * `JSON.stringify`, `Array.from` and spread give the values of `toArray()`. `console.log` shows the
 * values, or past 1,000 elements the first and last three along each dim.
 *
 * Kernels check the values that they are given, such as indices and int32 results that overflow. On
 * the CPU the op throws, and on a GPU the next read or `synchronize` does. What the op wrote is
 * then undefined.
 *
 * Gradients follow an in-place op through the tensor that was changed, the one that it is a view of,
 * and that one's other views. Where they cannot, using the tensor with gradients on is an error: if
 * the views' base has been disposed of or is sharded, if the view was made under `noGrad` or by
 * `detach`, or for overlapping windows of `unfold`.
 *
 * `scatter_` and `indexCopy_` write only the elements that they name, unless a gradient must follow
 * them, while the other in-place indexing ops compute a whole result and copy it.
 *
 * On a GPU, the less common ops are compiled at first use for each rank and dtype. They need NVRTC
 * or hipRTC, and dims of fewer than 2³¹ elements.
 */
export class Tensor {
  /** @internal */ storage!: Storage;
  /** @internal */ offset!: number;
  /** @internal */ type!: TensorType;
  /** @internal */ sharding: Sharding | undefined;

  /** @internal */ scope: Scope | undefined;
  /** @internal */ place = 0;
  /** @internal */ disposed = false;
  /** @internal The op that made it, if that was recorded. */
  origin: Origin | undefined;
  /** @internal The storage's `historyVersion` when `origin` was set, or undefined once detached. */
  historyVersion: number | undefined;
  /** @internal For a view that was made with gradients on: see lib/core/autograd/views.ts. */
  viewBase: Tensor | undefined;
  /** @internal */ isLeaf = false;
  /** @internal See lib/core/autograd/deferred-gradient.ts. */
  storedGrad: Tensor | null = null;
  /** @internal */ gradScale: Tensor | undefined;
  /** @internal Whether users' code has held this gradient, so that it is not ours to free. */
  exposed = false;

  /** @internal */
  constructor(view: View);
  /** @internal */
  constructor(view: Pick<View, 'storage' | 'offset'>, type: TensorType, isScoped?: boolean);
  constructor(view: Pick<View, 'storage' | 'offset'>, type?: TensorType, isScoped = true) {
    if (!((view as Partial<View> | undefined)?.storage instanceof Storage)) {
      throw new FlashtraceError(
        'INVALID_ARGUMENT',
        'Tensor is not to be constructed: use ft.tensor(data)',
      );
    }
    if (type) {
      this.storage = view.storage.retain();
      this.offset = view.offset;
      this.type = type;
      this.historyVersion = view.storage.historyVersion;
    } else this.point(view as View);
    if (isScoped) moveTo(this, currentScope());
  }

  /** @internal Points this handle at other memory, as `Module.to` needs. */
  point(view: View): void {
    const previous = this.storage as Storage | undefined;
    const { storage, offset, dtype, shape, strides } = view;
    this.type = view instanceof Tensor ? view.type : typeFor(storage.device, dtype, shape, strides);
    this.storage = storage.retain();
    this.offset = offset;
    this.sharding = view.sharding;
    this.historyVersion = storage.historyVersion;
    storage.hasLeaf ||= this.isLeaf;
    if (previous) moves.count += 1;
    previous?.release();
  }

  get shape(): Shape {
    return this.type.shape;
  }

  /** In elements. */
  get strides(): Shape {
    return this.type.strides;
  }

  get dtype(): DType {
    return this.type.dtype;
  }

  get device(): Device {
    return this.storage.device;
  }

  get ndim(): number {
    return this.shape.length;
  }

  /** Changes whenever its memory is written or replaced. Compare it to tell whether a cached result is stale. */
  get version(): string {
    return `${this.storage.serial}.${this.storage.version}`;
  }

  numel(): number {
    return countOf(this.shape);
  }

  isContiguous(): boolean {
    const { offset, strides } = this;
    return isContiguous(this.sharding ? { offset, shape: localShape(this), strides } : this);
  }

  get requiresGrad(): boolean {
    this.updateHistory();
    return this.isLeaf || this.origin !== undefined;
  }

  set requiresGrad(required: boolean) {
    this.expectUsable('requiresGrad', 'the tensor');
    if (typeof required !== 'boolean')
      throw badArgument('requiresGrad', 'the value', 'a boolean', required);
    if (required === this.requiresGrad) return;
    if (this.origin)
      throw new FlashtraceError('AUTOGRAD', 'requiresGrad can be set only on a leaf: use detach()');
    refuseFloat8('requiresGrad', 'the tensor', this);
    if (!isFloating(this.dtype))
      throw badArgument('requiresGrad', 'the tensor', 'floating', this, 'DTYPE_MISMATCH');
    this.isLeaf = required;
    this.storage.hasLeaf ||= required;
  }

  /** What backward passes have added up for this leaf. */
  get grad(): Tensor | null {
    const grad = this.peekGrad();
    if (grad) grad.exposed = true;
    return grad;
  }

  set grad(grad: Tensor | null) {
    if (grad !== null) {
      if (!(
        grad instanceof Tensor &&
        grad.dtype === this.dtype &&
        grad.device === this.device &&
        sameShape(grad.shape, this.shape) &&
        describeSharding(grad.sharding) === describeSharding(this.sharding)
      )) {
        throw badArgument('grad', 'the value', `null or a ${this.summary()}`, grad);
      }
      grad.expectUsable('grad', 'the value');
      grad.exposed = true;
    }
    this.replaceGrad(grad);
  }

  /** @internal */
  replaceGrad(grad: Tensor | null): void {
    if (grad) moveTo(grad, undefined);
    const old = this.storedGrad;
    this.storedGrad = grad;
    this.gradScale?.dispose();
    this.gradScale = undefined;
    if (!old || old.exposed || old.disposed) return;
    mode.tracer?.dropsGradient(this, old);
    old.dispose();
  }

  /** @internal Where its gradient goes. */
  source(): Source {
    this.updateHistory();
    return this.origin ?? this;
  }

  /** @internal Catches up with any change in place to the tensor that this is a view of. */
  updateHistory(): void {
    if (this.viewBase && this.viewBase.historyVersion !== this.historyVersion) this.rebase();
  }

  /** @internal */
  setOrigin(origin: Origin | undefined): void {
    origin?.node.retain();
    this.origin?.node.release();
    this.origin = origin;
  }

  /** Another handle on the same memory, with no history. */
  detach(): Tensor {
    this.expectUsable('detach', 'the tensor');
    const detached = new Tensor(this);
    detached.historyVersion = undefined;
    return detached;
  }

  /** Drops this handle. The memory goes once no view, saved tensor or pending read holds it. */
  dispose(): void {
    if (this.disposed) return;
    moveTo(this, undefined);
    this.disposed = true;
    this.storage.release();
    this.setOrigin(undefined);
    this.viewBase = undefined;
    if (this.storedGrad) this.replaceGrad(null);
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal */
  expectUsable(where: string, name: string): void {
    if (this.disposed) {
      throw new FlashtraceError(
        'DISPOSED',
        `${where}: ${name} (a ${this.summary()}) has been disposed of. If a scope did that, return the tensor from it or pass it to keep()`,
      );
    }
    const { fake } = this.storage;
    if (!fake || (mode.mod && fake.trace === mode.mod)) return;
    throw (
      fake.error?.(`${where}: ${name}`) ??
      new FlashtraceError(
        'TRACING',
        `${where}: ${name} escaped from a mod, and has no data. Its scalars exist only inside the kernel`,
      )
    );
  }

  /** @internal */
  summary(): string {
    return `${this.dtype} tensor ${formatShape(this.shape)} on ${this.device}${describeSharding(this.sharding)}`;
  }

  toString(): string {
    return this.summary();
  }

  [Symbol.toPrimitive](hint: string): string {
    if (hint !== 'string') {
      const place = mode.tracer && !mode.mod ? `at ${userLine(captureSite())}: ` : '';
      throw new FlashtraceError('INVALID_ARGUMENT', place + OPERATORS);
    }
    if ((mode.tracer ?? mode.mod) && this.numel() === 1) stringConversion.check?.(captureSite());
    return this.summary();
  }
}

const placeholders = new WeakMap<TensorType, Tensor>();

/** @internal A tensor with this shape, dtype and device, and no data. It counts as disposed of. */
export function placeholderOf(type: TensorType): Tensor {
  let placeholder = placeholders.get(type);
  if (placeholder) return placeholder;
  placeholder = new Tensor({ storage: new Storage(type.device, 0), offset: 0 }, type, false);
  placeholder.dispose();
  placeholders.set(type, placeholder);
  return placeholder;
}

/** Adds methods that are declared by merging into the `Tensor` interface. */
export function defineMethods(methods: Partial<Tensor> & ThisType<Tensor>): void {
  for (const [name, value] of Object.entries(methods)) {
    Object.defineProperty(Tensor.prototype, name, { value, writable: true, configurable: true });
  }
}
