// The launch of a kernel that was compiled at run time.
import type { LoadedKernel } from './addon-types';
import type { Launch } from './kernels/launch';
import type { View } from './view';

/**
 * A kernel's parameter, or a field of one. A pointer with no view is null, and a `faultRecord` is the
 * device's `Fault*`. A `tensorMap` is Hopper's, for squares of 64 × 64 from a 16-bit matrix with dense rows.
 * A kernel that has one takes all of its parameters as one struct.
 */
export type Parameter =
  | readonly [kind: 'faultRecord']
  | readonly [kind: 'pointer' | 'widePointer' | 'tensorMap', view: View | undefined]
  | readonly [kind: 'bool' | 'int32' | 'int64' | 'float32' | 'float64', value: number];

export interface KernelCall {
  readonly kernel: LoadedKernel;
  /** Runs in place of `kernel` when a `widePointer` is not aligned to 16 bytes. */
  readonly unaligned?: LoadedKernel;
  /** One to three sizes each. */
  readonly grid: readonly number[];
  readonly block: readonly number[];
  readonly sharedBytes?: number;
  /** For a kernel that calls `await_last_kernel` before it touches memory. */
  readonly startsEarly?: boolean;
  /** They are packed in order, each at its own alignment. */
  readonly parameters: readonly Parameter[];
}

export function generatedLaunch(call: KernelCall): Launch {
  const { kernel, unaligned = kernel, grid, block, sharedBytes = 0, parameters } = call;
  const threeOf = ([x, y = 1, z = 1]: readonly number[]): number[] => [x, y, z];
  return {
    kernel: 'Generated',
    aligned: kernel.id,
    unaligned: unaligned.id,
    grid: threeOf(grid),
    block: threeOf(block),
    sharedBytes,
    startsEarly: call.startsEarly ?? false,
    parameters: parameters.map(([kind, value]) => ({ kind, value })),
  };
}
