// The launch of a kernel that was compiled at run time.
import type { LoadedKernel } from './addon-types';
import type { Launch } from './launch';
import type { View } from './view';

/** In the order of `Generated::Kind` in native/common/gpu_kernels.h. */
const PARAMETER_KINDS = [
  'pointer',
  'widePointer',
  'bool',
  'int32',
  'int64',
  'float32',
  'float64',
  'faultRecord',
] as const;

/** A kernel's parameter, or a field of one. A pointer with no view is null, and a `faultRecord` is the device's `Fault*`. */
export type Parameter =
  | readonly [kind: 'faultRecord']
  | readonly [kind: 'pointer' | 'widePointer', view: View | undefined]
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
  const tensors: (View | undefined)[] = [];
  const numbers = [kernel.id, unaligned.id, ...threeOf(grid), ...threeOf(block), sharedBytes];
  numbers.push(Number(call.startsEarly ?? false), parameters.length);
  for (const [kind, value] of parameters) {
    numbers.push(PARAMETER_KINDS.indexOf(kind));
    if (typeof value === 'number') numbers.push(value);
    else if (kind !== 'faultRecord') tensors.push(value);
  }
  return { kernel: 'Generated', tensors, numbers };
}
