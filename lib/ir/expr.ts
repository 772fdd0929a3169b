// A kernel as a list of typed steps, run once for each point of a shape. native/common/interpreted.h
// says what each kind of step does.
import type { Launch } from '../backend/launch';
import type { Shape, View } from '../backend/view';

export type Operation =
  | { readonly kind: 'coordinate'; readonly dim: number }
  | { readonly kind: 'constant'; readonly value: number }
  /** `fn` is a function of native/common/scalar.h. */
  | { readonly kind: 'apply'; readonly fn: string }
  | { readonly kind: 'load' | 'store'; readonly tensor: number }
  | { readonly kind: 'update'; readonly fn: string; readonly tensor: number }
  | { readonly kind: 'loop'; readonly count: number }
  | { readonly kind: 'convert' | 'check' | 'variable' | 'assign' | 'end' };

export interface Step {
  readonly operation: Operation;
  /** Whether its value is int32, or else float32. */
  readonly exact: boolean;
  /** The numbers of earlier steps. */
  readonly operands: readonly number[];
}

export interface Expression {
  /** Like each of `tensors`, it has at least one dim. */
  readonly shape: Shape;
  readonly tensors: readonly View[];
  readonly steps: readonly Step[];
}

/** A launch whose points each load their own element of every tensor but the last, and store it to that. */
export interface ElementwiseLaunch extends Launch {
  readonly steps: readonly Step[];
}

export function isElementwise(launch: Launch): launch is ElementwiseLaunch {
  return 'steps' in launch;
}
