// The arguments by which an op takes mods.
import { check } from '../../core/checks';
import type { ArgumentsOf } from '../../core/dispatch/registry';
import { Expression } from './expression';

const EXPRESSION = check<Expression | undefined>(
  'a traced mod (pass functions to ft.attention)',
  (value) => value === undefined || value instanceof Expression,
);

export const MASK_SCHEMA = {
  maskMod: EXPRESSION,
  maskTensors: 'tensors?',
  /** Queries and keys. */
  blockSize: 'ints?',
} as const;

export const MODS_SCHEMA = {
  /** It has taken in softcap, ALiBi and the bias. */
  scoreMod: EXPRESSION,
  scoreTensors: 'tensors?',
  ...MASK_SCHEMA,
  /** What `attentionBlocks` made of the mask mod. */
  blocks: 'tensor?',
} as const;

export type Mods = ArgumentsOf<typeof MODS_SCHEMA>;
