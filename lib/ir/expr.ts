// A kernel as a list of typed steps, run once for each point of a shape.
import type { Launch } from '../backend/kernels/launch';
import type { Shape, View } from '../backend/view';

export type Operation =
  /** The point's place along `dim`. */
  | { readonly kind: 'coordinate'; readonly dim: number }
  | { readonly kind: 'constant'; readonly value: number }
  /** A function of native/common/scalar.h, whose operands have the step's type. */
  | { readonly kind: 'apply'; readonly fn: string }
  /** From the other type. */
  | { readonly kind: 'convert' }
  /** Its first operand, and a fault unless that is from 0 to below its second. */
  | { readonly kind: 'check' }
  /** The operands index the tensor. */
  | { readonly kind: 'load'; readonly tensor: number }
  /** Writes its first operand where the others index the tensor. */
  | { readonly kind: 'store'; readonly tensor: number }
  /** Likewise, but writes `fn` of what is there and that operand. */
  | { readonly kind: 'update'; readonly fn: string; readonly tensor: number }
  /** A variable starts as its operand. An assignment sets its first operand to its second. */
  | { readonly kind: 'variable' | 'assign' }
  /** Counts from 0 to below `count`, and runs the steps up to the `end` each time. */
  | { readonly kind: 'loop'; readonly count: number }
  | { readonly kind: 'end' };

export type Step = Operation & {
  /** Whether its value is int32, or else float32. */
  readonly exact: boolean;
  /** The numbers of earlier steps. */
  readonly operands: readonly number[];
};

export interface Expression {
  /** Like each of `tensors`, it has at least one dim. */
  readonly shape: Shape;
  readonly tensors: readonly View[];
  readonly steps: readonly Step[];
}

/** A launch whose points each load their own element of every tensor but the last, and store it to that. */
export type ElementwiseLaunch = Launch & { readonly body: readonly Step[] };

export function isElementwise(launch: Launch): launch is ElementwiseLaunch {
  return 'body' in launch;
}
