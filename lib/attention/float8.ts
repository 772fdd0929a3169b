// What attention on float8 inputs takes, and what it refuses.
import { FlashtraceError } from '../backend/errors';
import { FLOAT8 } from '../backend/view';
import { check, expectDtype, expectShape, isPlainObject } from '../core/checks';
import type { ArgumentsOf } from '../core/dispatch/registry';
import { refuseGradient } from '../core/float8';
import { Tensor } from '../core/tensor';
import { dense } from '../ops/layout/copies';
import { inKernelOrder, type AttentionLayout } from './layout';
import type { AttentionPath } from './paths';

/**
 * Undoes the scaling that brought float8 inputs into range. Each factor is float32 `[B, Hkv]` on
 * q's device, and 1 by default. For batch b and key head h, the scores are multiplied by
 * `q[b, h] * k[b, h]`, and the result by `v[b, h]`. The result is bfloat16.
 *
 * - Float8 attention has no backward pass. It takes `causal`, `window`, `scale` and the layouts
 *   `'bshd'` and `'bhsd'`. Other options, sharded tensors and the front ends are refused.
 * - On Hopper, the softmax's weights are rounded to e4m3 too, so each may be off by 2⁻⁴ of itself
 *   or 2⁻¹⁶ of its row's largest. The tensor cores keep about 14 bits of a sum, so they sum 128
 *   keys at a time, and float32 does the rest. Each call makes a transposed copy of v.
 * - The CPU computes in float32, on copies, so it is no faster there. Other GPUs refuse it.
 */
export interface Descale {
  readonly q?: Tensor;
  readonly k?: Tensor;
  readonly v?: Tensor;
}

export const DESCALE = check<Descale>(
  '{ q, k, v }, each a tensor or left out',
  (value) =>
    isPlainObject(value) &&
    Object.entries(value).every(
      ([name, x]) => ['q', 'k', 'v'].includes(name) && (x === undefined || x instanceof Tensor),
    ),
);

export const DESCALE_SCHEMA = {
  descaleQ: 'tensor?',
  descaleK: 'tensor?',
  descaleV: 'tensor?',
} as const;

type Descales = ArgumentsOf<typeof DESCALE_SCHEMA>;

const DESCALES = [
  ['descaleQ', 'descale.q'],
  ['descaleK', 'descale.k'],
  ['descaleV', 'descale.v'],
] as const;

const OPTIONS = ['layout', 'scale', 'causal', 'window', 'descale'];
const RAW_ARGUMENTS = ['q', 'k', 'v', 'topLeft', 'path', ...Object.keys(DESCALE_SCHEMA)];

/** For the options of `attention` and the arguments of its op alike. One that is 0 or false is off. */
export function expectSuitedOptions(q: Tensor, options: object): void {
  for (const [name, value] of Object.entries(options)) {
    if (!value) continue;
    if (q.dtype !== FLOAT8 && name.startsWith('descale')) {
      throw new FlashtraceError(
        'NOT_SUPPORTED',
        `attention: descale is only for ${FLOAT8} inputs, but q is a ${q.summary()}`,
      );
    }
    if (q.dtype === FLOAT8 && !OPTIONS.includes(name) && !RAW_ARGUMENTS.includes(name)) {
      throw new FlashtraceError(
        'NOT_SUPPORTED',
        `attention: ${name} does not go with ${FLOAT8} inputs, whose options are ${OPTIONS.join(', ')}. Convert them with to('bfloat16')`,
      );
    }
  }
}

/** Checks the path and the descales of a float8 problem, and gives those as the kernels read them. */
export function prepareFloat8(
  problem: Descales & { q: Tensor; k: Tensor; layout?: AttentionLayout },
  path: AttentionPath,
): Descales {
  if (path !== 'cpu' && path !== 'sm90') {
    throw new FlashtraceError(
      'NOT_SUPPORTED',
      `attention: ${FLOAT8} inputs run on the CPU and on the path 'sm90' (H100 and H200), but ${problem.q.device} is on '${path}'. Convert them with to('bfloat16')`,
    );
  }
  const [batch, , kvHeads] = inKernelOrder(problem.k.shape, problem.layout ?? 'bshd');
  for (const [argument, name] of DESCALES) {
    const factors = problem[argument];
    if (!factors) continue;
    expectDtype('attention', name, factors, 'float32');
    expectShape('attention', name, factors, [batch, kvHeads], '[batch, kvHeads]');
    refuseGradient('attention', name, factors);
  }
  return Object.fromEntries(DESCALES.map(([argument]) => [argument, dense(problem[argument])]));
}
