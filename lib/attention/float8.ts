// What attention on float8 inputs takes, and which of that has a kernel of its own.
import { badArgument, FlashtraceError } from '../backend/errors';
import { BYTES, FLOAT8 } from '../backend/view';
import { check, expectDtype, expectShape, isPlainObject } from '../core/checks';
import type { ArgumentsOf } from '../core/dispatch/registry';
import { refuseGradient } from '../core/float8';
import { mode } from '../core/mode';
import { Tensor } from '../core/tensor';
import { usesAny } from './demands';
import type { AttentionPath } from './paths';

/**
 * Undoes the scaling that brought float8 inputs into range. Each factor is float32 `[B, Hkv]` on
 * q's device, has no gradient, and is 1 by default. For sequence b and key head h, the scores are
 * multiplied by `q[b, h] * k[b, h]`, and the result by `v[b, h]`.
 *
 * With q, k and v in float8, the result is bfloat16. The options are `layout`, `scale`, `causal`,
 * `window`, `cuSeqlens`, `kvLengths`, `blockTable` and `deterministic`.
 *
 * - On Hopper, the softmax's weights are rounded to e4m3 too, so each may be off by 2⁻⁴ of itself
 *   or 2⁻¹⁶ of its row's largest. The tensor cores keep about 14 bits of a sum, so they sum 128
 *   keys at a time, and float32 does the rest. Each call makes a transposed copy of v.
 * - With gradients or pages, at head dims above 256, and on other GPUs, the inputs are first
 *   converted to bfloat16, so float8 is no faster there. The CPU converts them to float32.
 *
 * With k and v alone in float8, as in a cache, the result has q's dtype. Every option but `keyIndices` applies.
 *
 * - NVIDIA's GPUs since Ampere read such a cache in place for 16-bit queries, fewer than 64 to a
 *   sequence, with no gradient, bias, segments, dropout, mod or batch invariance.
 * - Otherwise all the keys and values that the tensors or the block table span are converted first.
 *
 * Sharded tensors are refused, and of the front ends only `flashAttnWithKvcache` takes float8.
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

type Inputs = Readonly<Record<'q' | 'k' | 'v', Tensor>>;

const DESCALES = [
  ['descaleQ', 'q'],
  ['descaleK', 'k'],
  ['descaleV', 'v'],
] as const;

const OPTIONS = [
  ...['layout', 'scale', 'causal', 'window', 'cuSeqlens', 'kvLengths', 'blockTable'],
  ...['deterministic', 'descale'],
];
const RAW_ARGUMENTS = [
  ...['q', 'k', 'v', 'topLeft', 'path', 'cuSeqlensQ', 'cuSeqlensKv', 'kvStarts', 'outputOnly'],
  ...Object.keys(DESCALE_SCHEMA),
];

function expectFloat8(name: string, input: Tensor): void {
  if (input.dtype === FLOAT8) return;
  throw new FlashtraceError(
    'NOT_SUPPORTED',
    `attention: descale is only for ${FLOAT8} inputs, but ${name} is a ${input.summary()}`,
  );
}

/** For the options of `attention` and the arguments of its op alike. One that is 0 or false is off. */
export function expectSuitedOptions(q: Tensor, k: Tensor, options: object): void {
  if ('descale' in options && options.descale) expectFloat8('k', k);
  if (q.dtype !== FLOAT8) return;
  for (const [name, value] of Object.entries(options)) {
    if (!value || OPTIONS.includes(name) || RAW_ARGUMENTS.includes(name)) continue;
    throw new FlashtraceError(
      'NOT_SUPPORTED',
      `attention: ${name} does not go with ${FLOAT8} queries, whose options are ${OPTIONS.join(', ')}. Convert them with to('bfloat16')`,
    );
  }
}

export function expectDescales(
  problem: Inputs & ArgumentsOf<typeof DESCALE_SCHEMA>,
  sequences: number,
  kvHeads: number,
): void {
  for (const [argument, input] of DESCALES) {
    const [factors, name] = [problem[argument], `descale.${input}`];
    if (!factors) continue;
    expectFloat8(input, problem[input]);
    const { device } = problem.q;
    if (factors.device !== device)
      throw badArgument('attention', name, `on ${device}, like q`, factors, 'DEVICE_MISMATCH');
    expectDtype('attention', name, factors, 'float32');
    expectShape('attention', name, factors, [sequences, kvHeads], '[batch, kvHeads]');
    refuseGradient('attention', name, factors, 'a descale');
  }
}

const RAGGED = ['cuSeqlensQ', 'kvLengths', 'kvStarts'];
const UNDECODED = ['bias', 'segmentIdsQ', 'dropout', 'scoreMod', 'maskMod', 'returnSDmask'];
const DECODING_PATHS: AttentionPath[] = ['sm90', 'portable-sm80', 'portable-sm86'];

/** Whether a kernel reads a problem's float8 tensors as they are. */
export function readsFloat8(problem: Inputs, path: AttentionPath): boolean {
  if (problem.q.dtype === FLOAT8)
    return (
      !usesAny(problem, ['blockTable']) &&
      (path === 'sm90' || (path === 'cpu' && !usesAny(problem, RAGGED)))
    );
  const decodes =
    DECODING_PATHS.includes(path) && !mode.batchInvariant && !usesAny(problem, UNDECODED);
  return decodes && BYTES[problem.q.dtype] === 2;
}
