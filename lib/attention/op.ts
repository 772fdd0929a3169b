// The one attention op, forward and backward. To the tracer each is one opaque node.
import { badArgument } from '../backend/errors';
import type { Launch } from '../backend/launch';
import { check, expectDtype, expectFloating, expectShape, KINDS, oneOf } from '../core/checks';
import { register } from '../core/dispatch';
import { mode } from '../core/mode';
import type { ArgumentsOf, Spec, ViewsOf } from '../core/registry';
import type { Tensor } from '../core/tensor';
import type { View } from '../backend/view';
import { dense } from '../ops/copies';
import { lowered } from '../ops/precision';
import { AXIS_NAMES, inKernelOrder, kernelView, laidOutLike } from './layout';
import { expectKernelFor } from './paths';

const MAX_HEAD_DIM = 256;
const MAX_LENGTH = 2 ** 30 - 1024;

export const SETTINGS = {
  layout: oneOf(undefined, 'bshd', 'bhsd'),
  scale: 'finite?',
  causal: oneOf(undefined, false, true, 'bottom-right', 'top-left'),
  window: check<readonly number[] | undefined>(
    '[left, right], each a whole number, or -1 for no bound',
    (value) =>
      value === undefined ||
      (KINDS.ints.test(value) && value.length === 2 && value.every((side) => side >= -1)),
  ),
  deterministic: 'boolean?',
} as const;

const SCHEMA = { q: 'tensor', k: 'tensor', v: 'tensor', ...SETTINGS } as const;
type Problem = ArgumentsOf<typeof SCHEMA>;

/** Checks q, k and v against each other, and describes `out` and `lse`. */
function describeResults({ q, k, v, layout = 'bshd' }: Problem): Spec[] {
  const axes = `${AXIS_NAMES[layout]} in layout '${layout}'`;
  const mismatch = (name: string, expected: string, tensor: Tensor): Error =>
    badArgument('attention', name, `${axes}${expected}`, tensor, 'SHAPE_MISMATCH');
  for (const [name, tensor] of Object.entries({ q, k, v })) {
    if (tensor.ndim !== 4) throw mismatch(name, '', tensor);
    expectFloating('attention', name, tensor);
    expectDtype('attention', name, tensor, q.dtype, 'q');
    const [, length, heads, dims] = inKernelOrder(tensor.shape, layout);
    if (dims < 1 || dims > MAX_HEAD_DIM)
      throw mismatch(name, `, with a head dim from 1 to ${MAX_HEAD_DIM}`, tensor);
    if (heads < 1 || length > MAX_LENGTH)
      throw mismatch(name, `, with a head or more, and a length of at most ${MAX_LENGTH}`, tensor);
  }
  const [batch, queries, heads, dims] = inKernelOrder(q.shape, layout);
  const [keyBatch, , kvHeads, keyDims] = inKernelOrder(k.shape, layout);
  if (keyBatch !== batch || keyDims !== dims)
    throw mismatch('k', `, with q's batch of ${batch} and head dim of ${dims}`, k);
  if (heads % kvHeads !== 0)
    throw mismatch('k', `, with a number of heads that divides q's ${heads}`, k);
  expectShape('attention', 'v', v, k.shape.with(3, v.shape[3]), 'like k but for the head dim');
  expectKernelFor(q, v);
  return [laidOutLike(q, v.shape[3]), { shape: [batch, heads, queries], dtype: 'float32' }];
}

/** The bounds on key - query of native/common/band.h. */
function band(
  { causal, window = [-1, -1] }: ViewsOf<Problem>,
  queries: number,
  keys: number,
): number[] {
  const diagonal = causal === 'top-left' ? 0 : keys - queries;
  const [left, right] = window.map((side) => (side < 0 ? Infinity : side));
  return [diagonal - left, diagonal + (causal ? 0 : right)].map((bound) =>
    Math.min(Math.max(bound, -queries), keys),
  );
}

function launchOf(
  kernel: string,
  problem: ViewsOf<Problem>,
  out: View,
  lse: View,
): Required<Launch> {
  const { layout = 'bshd' } = problem;
  const [q, k, v, result] = [problem.q, problem.k, problem.v, out].map((view) =>
    kernelView(view, layout),
  );
  const scale = problem.scale ?? 1 / Math.sqrt(q.shape[3]);
  return {
    kernel,
    tensors: [q, k, v, result, lse],
    numbers: [...band(problem, q.shape[1], k.shape[1]), scale],
  };
}

/** Gives `[dq, dk, dv, softmaxD]`. `softmaxD` is float32 `[B, H, Sq]`: each row's sum of `dOut * out`, less `dLse`. */
export const attentionBackward = register({
  name: 'attentionBackward',
  schema: {
    dOut: 'tensor',
    q: 'tensor',
    k: 'tensor',
    v: 'tensor',
    out: 'tensor',
    lse: 'tensor',
    dLse: 'tensor?',
    ...SETTINGS,
  },
  prepare: ({ lse, dLse, deterministic }) => ({
    lse: dense(lse),
    dLse: dense(dLse),
    deterministic: deterministic || mode.deterministic,
  }),
  meta(args): Spec[] {
    const [out, lse] = describeResults(args);
    for (const [name, spec] of [
      ['out', out],
      ['dOut', out],
      ['lse', lse],
      ['dLse', lse],
    ] as const) {
      const tensor = args[name];
      if (tensor) expectShape('attentionBackward', name, tensor, spec.shape);
      if (tensor) expectDtype('attentionBackward', name, tensor, spec.dtype);
    }
    return [laidOutLike(args.q), laidOutLike(args.k), laidOutLike(args.v), lse];
  },
  launches(args, [dq, dk, dv, softmaxD]) {
    const { kernel, tensors, numbers } = launchOf('AttentionBackward', args, args.out, args.lse);
    const [dOut, ...grads] = [args.dOut, dq, dk, dv].map((view) =>
      kernelView(view, args.layout ?? 'bshd'),
    );
    return {
      kernel,
      tensors: [...tensors, dOut, args.dLse, ...grads, softmaxD],
      numbers: [...numbers, args.deterministic ?? false],
    };
  },
});

/** Gives `[out, lse]`. */
export const attentionForward = register({
  name: 'attentionForward',
  schema: SCHEMA,
  prepare: ({ q, k, v }) => ({ q: lowered(q), k: lowered(k), v: lowered(v) }),
  meta: describeResults,
  launches: (args, [out, lse]) => launchOf('AttentionForward', args, out, lse),
  saves: ['q', 'k', 'v', 'out'],
  backward([grad, dLse], { out: [out, lse], ...problem }) {
    const dOut = grad ?? out.newFull([], 0).expand(out.shape);
    const [q, k, v] = attentionBackward({ ...problem, dOut, out, lse, dLse: dLse ?? undefined });
    return { q, k, v };
  },
});
