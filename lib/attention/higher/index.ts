// Attention's higher derivatives. The first one's values come from the fused kernel, and the others
// from ordinary ops over one block of queries at a time, so memory stays linear in the length.
import { FlashtraceError } from '../../backend/errors';
import { listOf, mapTensors, tensorsOf } from '../../core/dispatch/arguments';
import { conform } from '../../core/autograd/backward';
import { mode, withMode } from '../../core/mode';
import type { Arguments } from '../../core/dispatch/registry';
import { placeholderOf, Tensor } from '../../core/tensor';
import { MAX_HEAD_DIM, sizesOf, type Problem } from '../problem';
import { weightedResults, type Rows, type Weighted } from './block';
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

/** How many scores a block is to have: a CPU's should stay in its cache, and a GPU's fill the device. */
const BLOCK_SCORES = { cpu: 2 ** 18, gpu: 2 ** 24 };
const LEAST_ROWS = 32;

function blocksOf(problem: Problem): Rows[] {
  const { batch, sequences, heads, queries, keys } = sizesOf(problem);
  if (sequences * keys === 0) return [];
  const fitting = BLOCK_SCORES[problem.q.device === 'cpu' ? 'cpu' : 'gpu'] / (batch * heads * keys);
  // For dropout's mask, a block's rows are the head dim of a launch.
  const rows = Math.min(Math.max(Math.floor(fitting), LEAST_ROWS), MAX_HEAD_DIM);
  return Array.from({ length: Math.ceil(queries / rows) }, (_, i) => ({
    start: i * rows,
    rows: Math.min(rows, queries - i * rows),
  }));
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
