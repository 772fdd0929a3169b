// A compiled step leaves each gradient as its optimizer reads it: in the 16 bits that the product gave,
// and beside the factor that clips it. Writing it in full would be a quarter of the optimizer's memory
// traffic, so that waits until something else asks for it.
import type { Storage } from '../../backend/storage';
import { mode, withMode } from '../mode';
import { keep, temporaries } from '../scope';
import { defineMethods, type Tensor } from '../tensor';

/** Of elements. A smaller gradient saves the device less time than its new handle costs the host. */
const LEAST_NARROWED = 2 ** 18;

/** A leaf's gradient, which is `values` in that leaf's dtype, times the float32 scalar `scale`. */
export interface StoredGradient {
  readonly values: Tensor;
  readonly scale: Tensor | undefined;
}

/** Equal for the same gradient, until that is changed. */
export type Stamp = readonly [serial: number, version: number];

const stampsOfCompleted = new WeakMap<Storage, Stamp>();

export function storedGradient(leaf: Tensor): StoredGradient | undefined {
  const { storedGrad, gradScale } = leaf;
  return storedGrad && !storedGrad.disposed ? { values: storedGrad, scale: gradScale } : undefined;
}

export function stampOf({ values, scale }: StoredGradient): Stamp {
  const { storage } = values;
  const earlier = !scale && storage.version === 0 && stampsOfCompleted.get(storage);
  return earlier || [(scale?.storage ?? storage).serial, storage.version];
}

export function completed({ values, scale }: StoredGradient, { dtype }: Tensor): Tensor {
  const widened = values.to(dtype);
  return scale ? widened.mul(scale) : widened;
}

/** Whether a compiled function is running, and nothing but `leaf` can see its gradient. */
export function mayDefer(leaf: Tensor): boolean {
  const grad = leaf.storedGrad;
  if (!mode.tracer?.defersGradients || !grad) return false;
  return !grad.exposed && !grad.origin && grad.storage.refCount === 1;
}

/** The leaf's gradient. If the running function has cast that from 16 bits, the leaf keeps those instead. */
export function narrowedGradient(leaf: Tensor): StoredGradient | undefined {
  const { storedGrad: grad, gradScale } = leaf;
  const isWorthIt = grad && !gradScale && !grad.sharding && grad.numel() >= LEAST_NARROWED;
  const narrow = isWorthIt && mayDefer(leaf) && mode.tracer?.beforeWidening(grad);
  if (narrow) leaf.replaceGrad(narrow);
  return storedGradient(leaf);
}

/** Only where `mayDefer`, and the gradient has no scale yet. */
export function deferScale(leaf: Tensor, scale: Tensor): void {
  leaf.gradScale = keep(scale.detach());
}

declare module '../tensor' {
  interface Tensor {
    /** @internal `grad`, for the library's own use. */
    peekGrad(): Tensor | null;
  }
}

defineMethods({
  peekGrad() {
    const stored = storedGradient(this);
    if (!stored || (!stored.scale && stored.values.dtype === this.dtype))
      return stored?.values ?? null;
    const grad = withMode({ grad: false, mod: undefined, tape: undefined }, () =>
      temporaries(() => completed(stored, this)),
    );
    stampsOfCompleted.set(grad.storage, stampOf(stored));
    this.replaceGrad(grad);
    return grad;
  },
});
