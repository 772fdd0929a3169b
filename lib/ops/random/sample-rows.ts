import { badArgument } from '../../backend/errors';
import { expect, expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import { Tensor } from '../../core/tensor';
import { tensor } from '../host/data';
import { dense, denseFloats } from '../layout/copies';
import { expectLayout, floatOperand, SHARE } from '../shared/operands';

/** One row's settings. They apply in this order. */
export interface RowSampling {
  /** Divides the logits: 1 by default. 0 takes the largest. */
  temperature?: number;
  /** Draws only among this many of the largest. 0, the default, is all. */
  topK?: number;
  /** Then only among the fewest of the largest whose probabilities reach this share of their sum. */
  topP?: number;
  /** And only among those with at least this share of the largest probability. */
  minP?: number;
  /** A random number from 0 to 1, which decides the draw. */
  uniform: number;
}

const NAME = 'sampleRows';
const MOST_CLASSES = 2 ** 24;
const SETTINGS = {
  temperature: KINDS.nonNegative,
  topK: KINDS.size,
  topP: SHARE,
  minP: SHARE,
  uniform: SHARE,
};
const FIELDS = Object.keys(SETTINGS).length;

/** `settings` is float32, with a `Sample::Settings` of native/common/kernels.h for each row. */
const sampleRowsOp = register({
  name: NAME,
  schema: { logits: 'tensor', settings: 'tensor' },
  prepare: ({ logits, settings }) => ({
    logits: denseFloats(NAME, 'logits', logits),
    settings: dense(settings),
  }),
  meta({ logits, settings }) {
    const [rows, classes] = logits.shape;
    const fits = logits.ndim === 2 && classes > 0 && classes <= MOST_CLASSES;
    expectLayout(NAME, 'logits', logits, fits, '[rows, 1 to 2²⁴ classes]');
    expectDtype(NAME, 'settings', settings, 'float32');
    expectShape(NAME, 'settings', settings, [rows, FIELDS]);
    return { shape: [rows], dtype: 'int32' };
  },
  launches: ({ logits, settings }, out) => ({ kernel: 'Sample', logits, settings, out }),
});

/**
 * Draws one class from each row of logits `[rows, classes]`, with that row's own settings, as a server
 * must. It gives int32 `[rows]`, in one kernel that sorts nothing and reads nothing to the host.
 *
 * - A row that has NaN or only `-Infinity`, or `Infinity` at a temperature above 0, gives -1. That
 *   is no error, so that it cannot fail the other rows.
 * - The cuts keep all that tie with their last class. Logits tie when they are within 2e-6
 *   temperatures of each other, and so do all that are 256, or 32 temperatures, below the largest.
 * - A class with less than 2e-12 of the largest probability is never drawn.
 * - For a graph that is replayed, `byRow` may be float32 `[rows, 5]`, with all five settings in their
 *   order. Their values are then not checked.
 */
export function sampleRows(logits: Tensor, byRow: readonly RowSampling[] | Tensor): Tensor {
  const [rows] = floatOperand(NAME, 'logits', logits).shape;
  if (byRow instanceof Tensor) return sampleRowsOp({ logits, settings: byRow });
  if (!Array.isArray(byRow) || byRow.length !== rows)
    throw badArgument(NAME, 'byRow', `an array of ${rows}, with each row's settings`, byRow);
  const values = new Float32Array(rows * FIELDS);
  for (const [row, given] of byRow.entries()) {
    const read = readOptions(NAME, given, SETTINGS);
    const { temperature = 1, topK = 0, topP = 1, minP = 0 } = read;
    const uniform = expect(NAME, 'uniform', read.uniform, SHARE);
    values.set([temperature, topK, topP, minP, uniform], row * FIELDS);
  }
  return temporaries(() =>
    sampleRowsOp({
      logits,
      settings: tensor(values, { shape: [rows, FIELDS], device: logits.device }),
    }),
  );
}
