// What attention on float8 inputs takes, and what it refuses.
import { FlashtraceError } from '../backend/errors';
import { FLOAT8 } from '../backend/view';
import { check, expectDtype, expectShape, isPlainObject } from '../core/checks';
import { refuseGradient } from '../core/float8';
import { Tensor } from '../core/tensor';
import { dense } from '../ops/layout/copies';
import { inKernelOrder } from './layout';
import type { AttentionPath } from './paths';
import type { Problem } from './problem';

/** What the elements of float8 inputs are multiplied by. Each is float32 `[B, Hkv]`, and 1 by default. */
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
export function prepareFloat8(problem: Problem, path: AttentionPath): Partial<Problem> {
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
