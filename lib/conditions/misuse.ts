// The uses of a tensor that JavaScript lets pass, and what to write in their place.
import type { AnyNode } from 'acorn';
import { FlashtraceError } from '../backend/errors';
import { formatPosition } from '../core/site';
import type { Position } from '../core/source-map';

export interface Misuse {
  /** The expression that gives the tensor. */
  readonly node: AnyNode;
  readonly use: 'condition' | 'comparison' | 'index';
  /** As it is written, such as `||`. */
  readonly operator: string;
}

/** Its message starts with the place of the misuse, which may be on no stack. */
export class ConditionError extends FlashtraceError {
  constructor({ use, operator }: Misuse, position: Position | undefined, inMod: boolean) {
    const orRead = inMod ? '' : ', or read its value with item()';
    const problem = {
      condition: `a tensor is the condition of ${operator}, and JavaScript takes every tensor to be true. Use and, or, not and ft.where${orRead}`,
      comparison: `a tensor is compared by ${operator}, which never looks at its value. Use eq or ne, and ft.where`,
      index: `a tensor is the index of a JavaScript array or object, which never looks at its value. Put the table in a tensor and use at${orRead}`,
    }[use];
    super('TRACING', `at ${formatPosition(position)}: ${problem}`);
  }
}
