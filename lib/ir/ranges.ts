// The values that an expression's int32 steps can take. A step that cannot fault, such as `qIdx - kvIdx`, costs
// no check, and an index that cannot be negative is not wrapped.
import type { Enum } from '../backend/kernels/enums';
import type { View } from '../backend/view';
import { DIVISIONS, FALLIBLE_IN_INT32 } from '../core/faults';
import type { Step } from './expr';

type Range = readonly [least: number, most: number];

const ANY: Range = [-(2 ** 31), 2 ** 31 - 1];
const FLAG: Range = [0, 1];

/** No sequence is as long as 2^30, even with its last tile's padding. */
const LAST = 2 ** 30 - 1;
const INPUT_RANGES: Partial<Record<Enum<'ModInput'>, Range>> = {
  query: [0, LAST],
  key: [0, LAST],
  diagonal: [-LAST, LAST],
};

/** Of the true result. Undefined for a function that may fault whatever its operands' ranges. */
function resultRange(fn: string, [x, y]: readonly Range[]): Range | undefined {
  switch (fn) {
    case 'add':
      return [x[0] + y[0], x[1] + y[1]];
    case 'sub':
      return [x[0] - y[1], x[1] - y[0]];
    case 'neg':
      return [-x[1], -x[0]];
    case 'abs':
      return [0, Math.max(-x[0], x[1])];
    case 'logicalAnd':
    case 'logicalOr':
      return [x, y].every(([least, most]) => least >= 0 && most <= 1) ? FLAG : undefined;
    default:
      if (['eq', 'ne', 'lt', 'le', 'gt', 'ge'].includes(fn)) return FLAG;
      return FALLIBLE_IN_INT32.has(fn) ? undefined : ANY;
  }
}

export interface StepRanges {
  readonly fallible: ReadonlySet<number>;
  readonly ranges: readonly Range[];
}

export function rangesOf(steps: readonly Step[], tensors: readonly View[]): StepRanges {
  const fallible = new Set<number>();
  const ranges: Range[] = [];
  const rangeOf = (step: Step): Range | undefined => {
    const { exact, operands } = step;
    const given = operands.map((operand) => ranges[operand]);
    switch (step.kind) {
      case 'input':
        return INPUT_RANGES[step.input] ?? ANY;
      case 'read':
      case 'lookup':
        return tensors[step.tensor].dtype === 'bool' ? FLAG : ANY;
      case 'round':
        return step.dtype === 'bool' ? FLAG : ANY;
      // A comparison of floats gives a float, which is then converted.
      case 'convert':
        return given[0] === FLAG ? FLAG : ANY;
      case 'apply': {
        // The op has refused a number that is 0, which leaves only -2^31 over -1.
        if (exact && DIVISIONS.includes(step.fn) && steps[operands[1]].kind === 'constant')
          return step.fn === 'remainder' || given[0][0] > ANY[0] ? ANY : undefined;
        const range = resultRange(step.fn, given);
        return exact || range === FLAG ? range : ANY;
      }
      default:
        return ANY;
    }
  };
  steps.forEach((step, index) => {
    const range = rangeOf(step);
    const isSafe = range !== undefined && range[0] >= ANY[0] && range[1] <= ANY[1];
    if (!isSafe) fallible.add(index);
    ranges.push(isSafe ? range : ANY);
  });
  return { fallible, ranges };
}
