// Attention's higher derivatives. The first one's values come from the fused kernel, and the others
// from ordinary ops over one block of queries at a time, so memory stays linear in the length.
import { FlashtraceError } from '../../backend/errors';
import { listOf, mapTensors, tensorsOf } from '../../core/dispatch/arguments';
import { conform } from '../../core/autograd/backward';
import { mode, withMode } from '../../core/mode';
import type { Arguments } from '../../core/dispatch/registry';
import { placeholderOf, Tensor } from '../../core/tensor';
import type { Problem } from '../problem';
import { attendBlock, blocksOf, type Dropping, type Rows } from '../unfused/block';
import { recordGradients, type Term } from './terms';

/** The arguments that a block follows. */
const FOLLOWED: readonly string[] = [
  ...['q', 'k', 'v', 'layout', 'scale', 'causal', 'window', 'topLeft', 'softcap', 'alibiSlopes'],
  ...['bias', 'sinks', 'segmentIdsQ', 'segmentIdsKv', 'cuSeqlensQ', 'cuSeqlensKv', 'kvLengths'],
  ...['kvStarts', 'dropout', 'batchOffset', 'headOffset', 'path'],
  ...['scoreMod', 'scoreTensors', 'maskMod', 'maskTensors'],
];

/** Those that change no derivative. */
const PASSED_OVER: readonly string[] = [
  ...['out', 'generator', 'deterministic', 'blocks', 'blockSize'],
  ...['returnSDmask', 'maxSeqlenQ', 'maxSeqlenK'],
];

/** A problem, with the gradients of its results. */
type Weighted = Dropping & { readonly dOut?: Tensor; readonly dLse?: Tensor };

/** The block's share of the sum of `dOut * out` and `dLse * lse`, whose gradients are the backward pass's. */
function weightedResults(problem: Weighted, block: Rows): Tensor {
  const { dOut, dLse } = problem;
  const { out, logTotal, rowsOf } = attendBlock(problem, block);
  const ofOut = dOut && out().mul(rowsOf(dOut)).sum();
  const ofLse =
    dLse &&
    logTotal()
      .mul(dLse.narrow(-1, block.start, block.rows).unsqueeze(-1))
      .sum();
  return (ofOut && ofLse ? ofOut.add(ofLse) : (ofOut ?? ofLse)) as Tensor;
}

function termsOf(problem: Weighted): Term[] {
  const template = mapTensors(problem, ({ tensor }) => placeholderOf(tensor.type));
  return blocksOf(problem).map(
    (block) => (inputs) =>
      weightedResults(mapTensors(template, (_, place) => inputs[place]) as Weighted, block),
  );
}

function followed(args: Arguments): Problem {
  const names = Object.keys(args).filter((name) => args[name] !== undefined);
  const other = names.find((name) => !FOLLOWED.includes(name) && !PASSED_OVER.includes(name));
  if (other !== undefined)
    throw new FlashtraceError('AUTOGRAD', `attention has no second derivative with ${other}`);
  const kept = names.filter((name) => FOLLOWED.includes(name));
  return Object.fromEntries(kept.map((name) => [name, args[name]])) as Problem;
}

type Grads = readonly (Tensor | null)[];
type Call = Problem & { readonly out: readonly Tensor[] };

/** The gradients that `fused` gives by name, with a history. */
function recorded([dOut, dLse]: Grads, args: Call, fused: () => Arguments): Arguments {
  const results = { dOut: dOut ?? undefined, dLse: dLse ?? undefined, rngState: args.out[2] };
  const problem = { ...followed(args), ...results };
  const inputs = tensorsOf(problem);
  const named: Record<string, (Tensor | undefined)[] | Tensor | undefined> = {};
  const gradients = withMode({ grad: false }, () => {
    const given = fused();
    return inputs.map(({ name, index, tensor }) => {
      const grad: unknown = listOf(given[name])[index ?? 0];
      const own =
        tensor.requiresGrad && grad instanceof Tensor
          ? conform('attention', grad, tensor)
          : undefined;
      if (index === undefined) named[name] = own;
      else ((named[name] ??= []) as (Tensor | undefined)[])[index] = own;
      return own;
    });
  });
  recordGradients(
    gradients,
    termsOf(problem),
    inputs.map(({ tensor }) => tensor),
  );
  return named;
}

/** Makes attention's `backward` serve a pass with `createGraph` too. */
export function withHigherDerivatives<Args extends Call, Needs, Named extends Arguments>(
  backward: (grads: Grads, args: Args, needs: Needs) => Named,
): typeof backward {
  return (grads, args, needs) =>
    mode.grad
      ? (recorded(grads, args, () => backward(grads, args, needs)) as Named)
      : backward(grads, args, needs);
}
