// The values that a mod's int32 steps can take. A step that cannot fault, such as `qIdx - kvIdx`, costs
// no check, and an index that cannot be negative is not wrapped.
import { DIVISIONS, FALLIBLE_IN_INT32 } from '../../core/faults';
import { INPUTS, type InputName, type Step } from './expression';

type Range = readonly [least: number, most: number];

const ANY: Range = [-(2 ** 31), 2 ** 31 - 1];
const FLAG: Range = [0, 1];

/** No sequence is as long as 2^30, even with its last tile's padding. */
const LAST = 2 ** 30 - 1;
const INPUT_RANGES: Partial<Record<InputName, Range>> = {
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

/** `holdsFlags` says whether the captured tensor at a place is bool. */
export function rangesOf(
  steps: readonly Step[],
  holdsFlags: (place: number) => boolean,
): StepRanges {
  const fallible = new Set<number>();
  const ranges: Range[] = [];
  const rangeOf = ({ kind, slot, isFloat, operands }: Step): Range | undefined => {
    const given = operands.map((operand) => ranges[operand]);
    if (kind === 'input') return INPUT_RANGES[INPUTS[+slot]] ?? ANY;
    if (kind === 'load') return holdsFlags(+slot) ? FLAG : ANY;
    // A comparison of floats gives a float, which is then converted.
    if (kind === 'convert') return given[0] === FLAG ? FLAG : ANY;
    if (kind !== 'apply') return ANY;
    // The op has refused a number that is 0, which leaves only -2^31 over -1.
    if (!isFloat && DIVISIONS.includes(String(slot)) && steps[operands[1]].kind === 'number')
      return slot === 'remainder' || given[0][0] > ANY[0] ? ANY : undefined;
    const range = resultRange(String(slot), given);
    return isFloat && range !== FLAG ? ANY : range;
  };
  steps.forEach((step, index) => {
    const range = rangeOf(step);
    const isSafe = range !== undefined && range[0] >= ANY[0] && range[1] <= ANY[1];
    if (!isSafe) fallible.add(index);
    ranges.push(isSafe ? range : ANY);
  });
  return { fallible, ranges };
}
