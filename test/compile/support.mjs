import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { valuesOf } from '../support/numbers.mjs';

/** For a suite that compares bits: fused kernels may round otherwise than eager ones. */
export function deterministically() {
  beforeEach(() => ft.setDeterministic(true));
  afterEach(() => ft.setDeterministic(false));
}

/** The number of the line that calls this, or that calls its caller. */
export function lineNumber(depth = 0) {
  return Number(/:(\d+):\d+\)?$/.exec(new Error().stack.split('\n')[2 + depth])[1]);
}

/** Matches the place of the line that calls this. */
export function thisLine() {
  return new RegExp(`\\.(test|slow)\\.mjs:${lineNumber(1)}:`);
}

function plain(value) {
  if (value instanceof ft.Tensor) return [value.dtype, value.shape, valuesOf(value)];
  return Array.isArray(value) ? value.map(plain) : value;
}

/** `scenario(wrap)` must give the same tensors and values when `wrap` compiles as when it does nothing. */
export function assertLikeEager(scenario, label) {
  const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) => {
    ft.manualSeed(7);
    return plain(scenario(wrap));
  });
  assert.deepEqual(actual, expected, label);
}

/** The messages of the warnings that `fn` emits. */
export function warningsOf(fn) {
  const { emitWarning } = process;
  const messages = [];
  process.emitWarning = (message) => messages.push(message);
  try {
    fn();
  } finally {
    process.emitWarning = emitWarning;
  }
  return messages;
}

export const kernelsOf = (fn, ...args) =>
  ft
    .explain(fn)(...args)
    .kernelsPerGraph.flat();
