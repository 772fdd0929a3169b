// The one attention op, forward and backward. To the tracer each is one opaque node. Every front end
// only translates its arguments into these.
import { badArgument, FlashtraceError } from '../backend/errors';
import type { Launch } from '../backend/kernels/launch';
import type { View } from '../backend/view';
import { expectDtype, expectShape } from '../core/checks';
import { tensorsOf } from '../core/dispatch/arguments';
import { register } from '../core/dispatch/dispatch';
import { isFloating } from '../core/dtype';
import { mode, withMode } from '../core/mode';
import type { Spec } from '../core/dispatch/registry';
import type { Tensor } from '../core/tensor';
import { where } from '../ops/pointwise/binary';
import { dense } from '../ops/layout/copies';
import { copy } from '../ops/shared/elementwise';
import { generatorOn } from '../ops/random/generator';
import { lowered } from '../ops/shared/precision';
import { DESCALE_SCHEMA } from './float8';
import { withHigherDerivatives } from './higher';
import { forwardLaunch, overScores, problemOf } from './launches';
import { kernelView, laidOutLike } from './layout';
import { modsOfProblem } from './mods/launches';
import { describeResults, OPTIONS_SCHEMA, prepareProblem, sizesOf, type Problem } from './problem';
import { attentionSharding } from './sharding';

const QKV = { q: 'tensor', k: 'tensor', v: 'tensor' } as const;

type ResultName = 'out' | 'dOut' | 'lse' | 'dLse' | 'lseResidual' | 'rngState';

/** How far two roundings of one `lse` can be apart, as a share of it. */
const LSE_PRECISION = 2 ** -23;

function stateSpec({ dropout }: Problem): Spec {
  return { shape: [dropout ? 4 : 0], dtype: 'int32' };
}

function capturedGradientSpecs({ scoreMod, scoreTensors = [] }: Problem): Spec[] {
  const places = scoreMod?.differentiated() ?? [];
  return places.map((place) => ({ shape: scoreTensors[place].shape, dtype: 'float32' }));
}

function optionsOf(problem: Problem): Partial<Problem> {
  const names = Object.keys(OPTIONS_SCHEMA) as (keyof typeof OPTIONS_SCHEMA)[];
  return Object.fromEntries(names.map((name) => [name, problem[name]]));
}

/**
 * For a caller who kept only `lse`, at the cost of a forward pass. An `lse` that is not this problem's
 * own, but one over more keys, is taken to be exact.
 */
function recoverResidual(problem: Problem, lse: Tensor): Tensor {
  const { q, k, v } = problem;
  return withMode({ grad: false, autocast: undefined }, () => {
    const [, own, , residual] = attentionForward({ ...optionsOf(problem), q, k, v, dropout: 0 });
    const apart = own.sub(lse);
    const isOwn = apart.abs().lt(lse.abs().mul(LSE_PRECISION));
    return where(isOwn, apart.add(residual), 0);
  });
}

function expectResults(args: Problem & Partial<Record<ResultName, Tensor>>): void {
  const [out, lse] = describeResults(args);
  const expected = { out, dOut: out, lse, dLse: lse, lseResidual: lse, rngState: stateSpec(args) };
  for (const name of Object.keys(expected) as ResultName[]) {
    const tensor = args[name];
    if (tensor) expectShape('attentionBackward', name, tensor, expected[name].shape);
    if (tensor) expectDtype('attentionBackward', name, tensor, expected[name].dtype);
  }
  if (args.dropout && !args.rngState)
    throw badArgument(
      'attentionBackward',
      'rngState',
      "the forward pass's, with dropout",
      undefined,
    );
}

/**
 * Gives `[dq, dk, dv, softmaxD]`, and with `biasGrad` the bias's gradient in float32, or with a
 * score mod those of the tensors that it has derivatives for. `softmaxD` is
 * shaped like `lse`: each row's sum of `dOut * out`, less `dLse`.
 */
export const attentionBackward = register({
  name: 'attentionBackward',
  schema: {
    dOut: 'tensor',
    ...QKV,
    out: 'tensor',
    lse: 'tensor',
    rngState: 'tensor?',
    dLse: 'tensor?',
    biasGrad: 'boolean?',
    ...OPTIONS_SCHEMA,
    lseResidual: 'tensor?',
  },
  prepare(args) {
    const prepared = prepareProblem(args, 'backward');
    expectResults(args);
    return {
      ...prepared,
      lse: dense(args.lse),
      lseResidual: dense(args.lseResidual ?? recoverResidual({ ...args, ...prepared }, args.lse)),
      dLse: dense(args.dLse),
      rngState: dense(args.rngState),
      deterministic: args.deterministic || mode.deterministic,
    };
  },
  meta(args): Spec[] {
    const [, lse] = describeResults(args);
    const grads = [laidOutLike(args.q), laidOutLike(args.k), laidOutLike(args.v), lse];
    if (args.scoreMod) return [...grads, ...capturedGradientSpecs(args)];
    if (!args.biasGrad) return grads;
    if (!args.bias || !isFloating(args.bias.dtype))
      throw badArgument('attentionBackward', 'bias', 'floating, for biasGrad', args.bias);
    // Sums over what broadcasts would arrive in any order, so a repeatable one is left to the caller.
    const { batch, heads, queries, keys } = sizesOf(args);
    return [
      ...grads,
      {
        shape: args.deterministic ? [batch, heads, queries, keys] : args.bias.shape,
        dtype: 'float32',
      },
    ];
  },
  launches(args, [dq, dk, dv, softmaxD, ...sums]) {
    const seen = (view: View): View => kernelView(view, args.layout ?? 'bshd');
    return [
      ...sums.map((sum) => copy(sum, 0)),
      {
        kernel: 'AttentionBackward',
        problem: problemOf(args, args),
        mods: modsOfProblem(args, sums),
        dOut: seen(args.dOut),
        dLse: args.dLse,
        dq: seen(dq),
        dk: seen(dk),
        dv: seen(dv),
        softmaxD,
        dBias: args.biasGrad ? overScores(sums[0], args) : undefined,
        deterministic: args.deterministic ?? false,
      },
    ];
  },
});

/** A sink is a key with no value, so its score's gradient is its weight times -softmaxD. */
function sinksGradient(sinks: Tensor, lse: Tensor, lseResidual: Tensor, softmaxD: Tensor): Tensor {
  const weights = sinks.unsqueeze(1).sub(lse).sub(lseResidual).exp();
  const terms = where(lse.eq(-Infinity), 0, weights.mul(softmaxD));
  return terms.sum(lse.ndim === 3 ? [0, 2] : 1).neg();
}

/**
 * Gives `[out, lse, rngState, lseResidual]`, with the stored probabilities before the last if
 * `returnSDmask` is set. `rngState` is int32 `[4]` with dropout, and `[0]` without. `lseResidual` is
 * what rounding took from `lse`, which the backward pass needs where scores are large.
 */
export const attentionForward = register({
  name: 'attentionForward',
  schema: {
    ...QKV,
    ...OPTIONS_SCHEMA,
    blockTable: 'tensor?',
    returnSDmask: 'boolean?',
    /** Gives `[out]` alone, unless a backward pass or dropout needs the rest. */
    outputOnly: 'boolean?',
    maxSeqlenQ: 'size?',
    maxSeqlenK: 'size?',
    /** The state that dropout takes its offset from: by default, the device's. */
    generator: 'tensor?',
    ...DESCALE_SCHEMA,
  },
  takesFloat8: ['q', 'k', 'v'],
  mutates: ['generator'],
  prepare(args) {
    const inputs = { q: lowered(args.q), k: lowered(args.k), v: lowered(args.v) };
    const generator = args.dropout ? (args.generator ?? generatorOn(args.q.device)) : undefined;
    const needsRest =
      !args.outputOnly ||
      generator ||
      args.returnSDmask ||
      (mode.grad && tensorsOf(args).some(({ tensor }) => tensor.requiresGrad));
    return {
      ...inputs,
      ...prepareProblem({ ...args, ...inputs }, 'forward'),
      generator,
      outputOnly: !needsRest || undefined,
    };
  },
  meta(args): Spec[] {
    const [out, lse] = describeResults(args);
    if (args.outputOnly) return [out];
    const results = [out, lse, stateSpec(args)];
    if (!args.returnSDmask) return [...results, lse];
    if (args.blockTable)
      throw badArgument(
        'attention',
        'blockTable',
        'left out, for the probabilities',
        args.blockTable,
      );
    const { sequences, heads, queries, keys } = sizesOf(args);
    const [rows, columns] =
      args.layout === 'thd' ? [args.maxSeqlenQ, args.maxSeqlenK] : [queries, keys];
    if (rows === undefined || columns === undefined) {
      throw badArgument(
        'attention',
        'maxSeqlenQ and maxSeqlenK',
        'given, for the probabilities of packed sequences',
        { maxSeqlenQ: rows, maxSeqlenK: columns },
      );
    }
    return [...results, { shape: [sequences, heads, rows, columns], dtype: 'float32' }, lse];
  },
  sharding: attentionSharding,
  launches(args, [out, lse, rngState, ...rest]): Launch[] {
    const { generator, returnSDmask } = args;
    const results = { out, lse, rngState, lseResidual: rest.at(-1) };
    const launches = [forwardLaunch(args, results)];
    if (generator) launches.unshift({ kernel: 'NextRandomState', generator, state: rngState });
    if (returnSDmask)
      launches.push({
        kernel: 'AttentionWeights',
        problem: problemOf(args, results),
        weights: rest[0],
      });
    return launches;
  },
  saves: [
    ...(['q', 'k', 'v', 'alibiSlopes', 'bias', 'sinks', 'segmentIdsQ', 'segmentIdsKv'] as const),
    ...([
      'cuSeqlensQ',
      'cuSeqlensKv',
      'kvLengths',
      'kvStarts',
      'scoreTensors',
      'maskTensors',
      'blocks',
      'out[0]',
      'out[1]',
      'out[2]',
      'out[3]',
      'out[4]',
    ] as const),
  ],
  backward: withHigherDerivatives(([grad, dLse, , ...others], args, needs) => {
    const lacking = args.blockTable
      ? 'a paged cache'
      : needs.alibiSlopes
        ? 'alibiSlopes (use bias)'
        : others.some(Boolean) && (args.returnSDmask && others[0] ? 'sDmask' : 'lseResidual');
    if (lacking)
      throw new FlashtraceError(
        'AUTOGRAD',
        `attention has no gradient for ${lacking}: detach() it`,
      );
    const [out, lse, rngState] = args.out;
    const lseResidual = args.out[args.out.length - 1];
    const scoreMod = needs.scoreTensors ? args.scoreMod : args.scoreMod?.withoutPartials();
    const [q, k, v, softmaxD, ...sums] = attentionBackward({
      ...optionsOf(args),
      ...{ q: args.q, k: args.k, v: args.v, out, lse, lseResidual, rngState, scoreMod },
      dOut: grad ?? out.newFull([], 0).expand(out.shape),
      dLse: dLse ?? undefined,
      biasGrad: needs.bias,
    });
    return {
      q,
      k,
      v,
      bias: sums[0],
      scoreTensors: args.scoreTensors?.map(
        (_, i) => sums[scoreMod?.differentiated().indexOf(i) ?? -1],
      ),
      sinks: needs.sinks && args.sinks && sinksGradient(args.sinks, lse, lseResidual, softmaxD),
    };
  }),
});
