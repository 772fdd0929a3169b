// The benchmark's patterns, compiled with their two passes held apart, against eager mode.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { bothPasses, heldApart, inputsOf, patternsOf } from '../../bench/pattern-list.mjs';
import { relativeError } from './numbers.mjs';

export const SIZES = { batch: 2, length: 40, heads: 2, width: 48, few: 64, vocabulary: 4200 };

/** A function that runs both passes of the pattern. */
export function patternStep(name, sizes, { dtype, device } = {}) {
  const [fn, ...specs] = patternsOf({ ...SIZES, ...sizes })[name];
  ft.manualSeed(1);
  const inputs = inputsOf(specs, dtype, device);
  const dOut = ft.noGrad(() => ft.randnLike(fn(...inputs)));
  return bothPasses(heldApart(fn, dOut), inputs, dOut);
}

export function assertPatternAgrees(name, sizes, place) {
  const step = patternStep(name, sizes, place);
  const [expected, bound] = [step(), place.dtype === 'float32' ? 2 ** -18 : 2 ** -7];
  ft.compile(step)().forEach((actual, i) => {
    const error = relativeError(actual, expected[i]);
    assert.ok(error < bound, `${name}, ${JSON.stringify({ sizes, place })}, result ${i}: ${error}`);
  });
}
