// What the two attention ops share: their arguments, and the checks on them.
import { badArgument, FlashtraceError, formatShape } from '../backend/errors';
import { FLOAT8, type Shape } from '../backend/view';
import {
  check,
  expectDtype,
  expectFloating,
  expectShape,
  KINDS,
  numberThat,
  oneOf,
} from '../core/checks';
import { isInteger } from '../core/dtype';
import { refuseFloat8 } from '../core/float8';
import type { ArgumentsOf, Spec } from '../core/dispatch/registry';
import { broadcastsTo, sameShape } from '../core/shape';
import type { Tensor } from '../core/tensor';
import { dense } from '../ops/layout/copies';
import { DROPOUT_P } from '../ops/random/dropout';
import { expectDescales, expectSuitedOptions, readsFloat8, type DESCALE_SCHEMA } from './float8';
import {
  AXIS_NAMES,
  inKernelOrder,
  keyLayout,
  keySizes,
  laidOutLike,
  type AttentionLayout,
} from './layout';
import { MODS_SCHEMA } from './mods/schema';
import { pathFor, PATHS, type AttentionPath } from './paths';
import { hasWideKernel } from './wide-kernel';

export const MAX_HEAD_DIM = 576;
/** As `kMaxHeadDim` in native/common/attention.h. */
export const MAX_FUSED_DIM = 256;
export const MAX_LENGTH = 2 ** 30 - 1024;

export const LAYOUT = oneOf(undefined, 'bshd', 'bhsd', 'thd');
export const CAUSAL = oneOf(undefined, false, true, 'bottom-right', 'top-left');
export const WINDOW = check<readonly number[] | undefined>(
  '[left, right], each a whole number, or -1 for no bound',
  (value) =>
    value === undefined ||
    (KINDS.ints.test(value) && value.length === 2 && value.every((side) => side >= -1)),
);
export const SOFTCAP = numberThat(
  '0 for none, or a number from 1e-6 to 1e30',
  (cap) => cap === 0 || (cap >= 1e-6 && cap <= 1e30),
);
const OPTIONAL_DROPOUT = check<number | undefined>(
  DROPOUT_P.expected,
  (value) => value === undefined || value === null || DROPOUT_P.test(value),
);

/** The options of `attention`, with each pair of tensors as two. */
export const OPTIONS_SCHEMA = {
  layout: LAYOUT,
  scale: 'finite?',
  causal: CAUSAL,
  window: WINDOW,
  /** Starts the diagonal at the first key, for a window with no causal mask. */
  topLeft: 'boolean?',
  softcap: 'nonNegative?',
  alibiSlopes: 'tensor?',
  bias: 'tensor?',
  sinks: 'tensor?',
  segmentIdsQ: 'tensor?',
  segmentIdsKv: 'tensor?',
  cuSeqlensQ: 'tensor?',
  cuSeqlensKv: 'tensor?',
  kvLengths: 'tensor?',
  /** Of each sequence's keys, the first so many do not count. */
  kvStarts: 'tensor?',
  dropout: OPTIONAL_DROPOUT,
  /** Where a shard's sequences and heads start in the whole, so that it drops what the whole would. */
  batchOffset: 'size?',
  headOffset: 'size?',
  deterministic: 'boolean?',
  ...MODS_SCHEMA,
  /** By default, what `setAttentionPath` chose. */
  path: oneOf(undefined, ...PATHS),
} as const;

export type Problem = ArgumentsOf<typeof OPTIONS_SCHEMA & typeof DESCALE_SCHEMA> & {
  readonly q: Tensor;
  readonly k: Tensor;
  readonly v: Tensor;
  /** int32 `[B, pages]`: k and v are then `[pageCount, pageSize, heads, headDim]`. */
  readonly blockTable?: Tensor;
};

export interface Sizes {
  /** Of the tensors: 1 where they are packed. */
  readonly batch: number;
  readonly sequences: number;
  readonly heads: number;
  readonly queries: number;
  readonly keys: number;
}

const NAMES = ['q', 'k', 'v'] as const;

/** Why q, k and v cannot be in `layout`, if they cannot. */
function disagreement(
  tensors: Qkv,
  layout: AttentionLayout,
): [name: keyof Qkv, expected: string] | undefined {
  const { q, k, v, blockTable } = tensors;
  const ofKeys = keyLayout({ layout, blockTable });
  const axes = (name: keyof Qkv): string =>
    name === 'q'
      ? AXIS_NAMES[layout]
      : AXIS_NAMES[ofKeys].replace('batch', blockTable ? 'pages' : 'batch');
  for (const name of NAMES) {
    const own = name === 'q' ? layout : ofKeys;
    if (tensors[name].ndim !== own.length) return [name, axes(name)];
    const [, length, heads, dims] = inKernelOrder(tensors[name].shape, own);
    if (dims < 1 || dims > MAX_HEAD_DIM)
      return [name, `${axes(name)}, with a head dim from 1 to ${MAX_HEAD_DIM}`];
    if (heads < 1 || length > MAX_LENGTH)
      return [name, `${axes(name)}, with a head or more, and a length of at most ${MAX_LENGTH}`];
  }
  const [batch, , heads, dims] = inKernelOrder(q.shape, layout);
  const [keyBatch, , kvHeads, keyDims] = inKernelOrder(k.shape, ofKeys);
  if (keyDims !== dims) return ['k', `${axes('k')}, with q's head dim of ${dims}`];
  if (keyBatch !== batch && !blockTable) return ['k', `${axes('k')}, with q's batch of ${batch}`];
  if (heads % kvHeads !== 0)
    return ['k', `${axes('k')}, with a number of heads that divides q's ${heads}`];
  if (!sameShape(v.shape.slice(0, -1), k.shape.slice(0, -1)))
    return ['v', `${axes('v')}, of k's shape ${formatShape(k.shape)} but for the head dim`];
  return undefined;
}

type Qkv = Pick<Problem, 'q' | 'k' | 'v' | 'blockTable'>;

/** Checks q, k and v against each other. Where the other layout would fit them, the error says so. */
function expectAgreement(where: string, tensors: Qkv, layout: AttentionLayout): void {
  const { q, k, v } = tensors;
  const problem = disagreement(tensors, layout);
  if (problem) {
    const [name, expected] = problem;
    const { message } = badArgument(where, name, expected, tensors[name]);
    const other = layout === 'bshd' ? 'bhsd' : 'bshd';
    const mixedUp = layout !== 'thd' && !disagreement(tensors, other);
    throw new FlashtraceError(
      'SHAPE_MISMATCH',
      mixedUp ? `${message}. ${transposeAdvice(other)}` : message,
    );
  }
  if (q.dtype !== FLOAT8) expectFloating(where, 'q', q);
  if (k.dtype !== FLOAT8) expectDtype(where, 'k', k, q.dtype, 'q');
  expectDtype(where, 'v', v, k.dtype, k.dtype === q.dtype ? 'q' : 'k');
}

/** For the front ends. Only one that `hasCache` takes float8, for k and v. */
export function expectQkv(
  where: string,
  tensors: Qkv,
  layout: AttentionLayout,
  hasCache = false,
): void {
  refuseFloat8(where, 'q', tensors.q);
  if (!hasCache) refuseFloat8(where, 'k', tensors.k);
  expectAgreement(where, tensors, layout);
}

export function transposeAdvice(seen: AttentionLayout): string {
  return `The shapes would fit the layout ${AXIS_NAMES[seen]}: if that is theirs, use transpose(1, 2)`;
}

export function sizesOf(problem: Problem): Sizes {
  const { q, k, layout = 'bshd', cuSeqlensQ } = problem;
  const [batch, queries, heads] = inKernelOrder(q.shape, layout);
  const [, keys] = keySizes(k, problem);
  return { batch, sequences: cuSeqlensQ ? cuSeqlensQ.shape[0] - 1 : batch, heads, queries, keys };
}

export function widestDim({ q, v }: Qkv): number {
  return Math.max(q.shape.at(-1) ?? 0, v.shape.at(-1) ?? 0);
}

function expectInts(name: string, tensor: Tensor | undefined, shape: Shape, why: string): void {
  if (!tensor) return;
  expectDtype('attention', name, tensor, 'int32');
  expectShape('attention', name, tensor, shape, why);
}

function expectPair(name: string, q: Tensor | undefined, kv: Tensor | undefined): void {
  if (!q !== !kv) throw badArgument('attention', name, 'given for both q and kv', { q, kv });
}

function expectPacking({ layout, cuSeqlensQ, cuSeqlensKv, blockTable }: Problem): void {
  if (!blockTable || cuSeqlensKv) expectPair('cuSeqlens', cuSeqlensQ, cuSeqlensKv);
  if ((layout === 'thd') !== !!cuSeqlensQ)
    throw badArgument(
      'attention',
      'cuSeqlens',
      "given with layout 'thd', and only with it",
      cuSeqlensQ,
    );
  if (!cuSeqlensQ) return;
  if (cuSeqlensQ.ndim !== 1 || cuSeqlensQ.shape[0] === 0)
    throw badArgument('attention', 'cuSeqlens.q', '[sequences + 1]', cuSeqlensQ, 'SHAPE_MISMATCH');
  expectDtype('attention', 'cuSeqlens.q', cuSeqlensQ, 'int32');
  expectInts('cuSeqlens.kv', cuSeqlensKv, cuSeqlensQ.shape, 'like cuSeqlens.q');
}

function expectPages(problem: Problem, { sequences, keys }: Sizes): void {
  const { blockTable, k, layout, bias, segmentIdsQ } = problem;
  if (!blockTable) return;
  expectInts(
    'blockTable',
    blockTable,
    [sequences, blockTable.shape.at(-1) ?? 0],
    'a row of pages for each sequence',
  );
  if (k.numel() === 0)
    throw badArgument('attention', 'k', 'a cache with room in it', k, 'SHAPE_MISMATCH');
  if (keys > MAX_LENGTH)
    throw badArgument(
      'attention',
      'blockTable',
      `rows that span at most ${MAX_LENGTH} keys`,
      blockTable,
      'SHAPE_MISMATCH',
    );
  const [name, perKey] = bias ? ['bias', bias] : ['segmentIds', segmentIdsQ];
  if (layout === 'thd' && perKey)
    throw badArgument(
      'attention',
      name,
      'left out for packed queries over pages (use a mod)',
      perKey,
    );
}

function expectOptions(problem: Problem, { batch, sequences, heads, queries, keys }: Sizes): void {
  const { segmentIdsQ, segmentIdsKv, alibiSlopes, sinks, bias, softcap = 0 } = problem;
  if (!SOFTCAP.test(softcap)) throw badArgument('attention', 'softcap', SOFTCAP.expected, softcap);
  expectInts('kvLengths', problem.kvLengths, [sequences], 'one for each sequence');
  expectInts('kvStarts', problem.kvStarts, [sequences], 'one for each sequence');
  expectPair('segmentIds', segmentIdsQ, segmentIdsKv);
  const leading = problem.layout === 'thd' ? [] : [batch];
  expectInts('segmentIds.q', segmentIdsQ, [...leading, queries], 'one for each query');
  expectInts('segmentIds.kv', segmentIdsKv, [...leading, keys], 'one for each key');
  if (alibiSlopes) {
    expectFloating('attention', 'alibiSlopes', alibiSlopes);
    expectShape(
      'attention',
      'alibiSlopes',
      alibiSlopes,
      alibiSlopes.ndim === 2 ? [sequences, heads] : [heads],
      '[heads] or [batch, heads]',
    );
  }
  if (sinks) {
    expectFloating('attention', 'sinks', sinks);
    expectShape('attention', 'sinks', sinks, [heads], 'one for each head');
  }
  if (bias && isInteger(bias.dtype))
    throw badArgument('attention', 'bias', 'floating or bool', bias, 'DTYPE_MISMATCH');
  if (bias && !broadcastsTo(bias.shape, [batch, heads, queries, keys])) {
    const scores = formatShape([batch, heads, queries, keys]);
    throw badArgument(
      'attention',
      'bias',
      `a tensor that broadcasts to [batch, heads, queries, keys], ${scores}`,
      bias,
      'SHAPE_MISMATCH',
    );
  }
}

/** Checks all that the host can see, without launching anything, and gives the path that will run. */
export function expectProblem(problem: Problem): AttentionPath {
  expectAgreement('attention', problem, problem.layout ?? 'bshd');
  expectSuitedOptions(problem.q, problem.k, problem);
  expectPacking(problem);
  const sizes = sizesOf(problem);
  expectPages(problem, sizes);
  expectOptions(problem, sizes);
  expectDescales(problem, sizes.sequences, keySizes(problem.k, problem)[2]);
  return problem.path ?? pathFor(problem.q.device);
}

/** Keys in pages have no offsets, so those of a checked problem only say how long each sequence is. */
export function lengthsInPages({ blockTable, cuSeqlensKv, kvLengths }: Problem): Partial<Problem> {
  if (!blockTable || !cuSeqlensKv) return {};
  const part = (first: number): Tensor => cuSeqlensKv.narrow(0, first, blockTable.shape[0]);
  return { cuSeqlensKv: undefined, kvLengths: dense(kvLengths ?? part(1).sub(part(0))) };
}

/** Checks a problem, and gives its options in the form that the kernels read. */
export function prepareProblem(problem: Problem, pass: 'forward' | 'backward'): Partial<Problem> {
  const path = expectProblem(problem);
  if (widestDim(problem) > MAX_FUSED_DIM && !(pass === 'forward' && hasWideKernel(problem, path))) {
    const expected = `at most ${MAX_FUSED_DIM} in the raw ops`;
    throw badArgument('attention', 'the head dim', expected, widestDim(problem), 'SHAPE_MISMATCH');
  }
  if (problem.k.dtype === FLOAT8 && !readsFloat8(problem, path)) {
    throw new FlashtraceError(
      'NOT_SUPPORTED',
      `attentionForward: no kernel on the path '${path}' reads ${FLOAT8} with these arguments. attention() converts them`,
    );
  }
  const prepared: { -readonly [Name in keyof Problem]?: Problem[Name] } = { path };
  const { alibiSlopes, sinks } = problem;
  const sizes = sizesOf(problem);
  for (const name of [
    'segmentIdsQ',
    'segmentIdsKv',
    'cuSeqlensQ',
    'cuSeqlensKv',
    'kvLengths',
    'kvStarts',
    'blockTable',
    'descaleQ',
    'descaleK',
    'descaleV',
  ] as const) {
    if (problem[name]) prepared[name] = dense(problem[name]);
  }
  Object.assign(prepared, lengthsInPages(problem));
  if (alibiSlopes)
    prepared.alibiSlopes = dense(alibiSlopes.expand([sizes.sequences, sizes.heads]).to('float32'));
  if (sinks) prepared.sinks = dense(sinks.to('float32'));
  return prepared;
}

/** `out` and `lse`. */
export function describeResults(problem: Problem): [Spec, Spec] {
  const { batch, heads, queries } = sizesOf(problem);
  const rows = problem.layout === 'thd' ? [heads, queries] : [batch, heads, queries];
  const out = laidOutLike(problem.q, problem.v.shape.at(-1));
  return [
    out.dtype === FLOAT8 ? { ...out, dtype: 'bfloat16' } : out,
    { shape: rows, dtype: 'float32' },
  ];
}
