// Collects a mod's steps as it is traced, and shares those that repeat.
import { sameShape } from '../../core/shape';
import type { Step } from '../../ir/expr';
import { detailOf, Expression, isOne, rootsOf, spell, type Results } from './expression';

/**
 * One sequence of additions to a list. A compiled function traces its mods on each call, and nearly always
 * to a sequence that it has made before, whose places and expression are then at hand.
 */
class Sequence {
  readonly next: Sequence[] = [];
  /** That of the latest list that ended here. */
  finished: { results: Results; numbers: readonly number[]; expression: Expression } | undefined;

  /** `place` is where in the list the last step is, which may have been there already. */
  constructor(
    readonly step?: Step,
    readonly place = -1,
  ) {}
}

/** Past this many the sequences are forgotten. */
const MAX_SEQUENCES = 1 << 14;
const sequences = { root: new Sequence(), count: 0 };

const areAlike = (a: Step | undefined, b: Step): boolean =>
  a?.kind === b.kind &&
  a.exact === b.exact &&
  detailOf(a) === detailOf(b) &&
  sameShape(a.operands, b.operands);

export class StepList {
  readonly steps: Step[] = [];
  private readonly numbers: number[] = [];
  private sequence = sequences.root;
  /** Of the first `spelled` steps, as far as a new sequence has needed them. */
  private readonly places = new Map<string, number>();
  private spelled = 0;

  add(step: Step): number {
    let next = this.sequence.next.find((each) => areAlike(each.step, step));
    if (!next) {
      next = new Sequence(step, this.placeFor(step));
      this.sequence.next.push(next);
      if (++sequences.count % MAX_SEQUENCES === 0) sequences.root = new Sequence();
    }
    this.sequence = next;
    this.steps[next.place] = step;
    return next.place;
  }

  /** Equal constants are not shared, or the structure would depend on their values. */
  private placeFor(step: Step): number {
    const { places, steps } = this;
    if (step.kind === 'constant') return steps.length;
    while (this.spelled < steps.length) places.set(spell(steps[this.spelled]), this.spelled++);
    return places.get(spell(step)) ?? steps.length;
  }

  expressionOf(results: Results): Expression {
    const { sequence, steps, numbers } = this;
    const known = sequence.finished;
    const isSame =
      known?.numbers.every((number, i) => Object.is(number, numbers[i])) === true &&
      sameShape(rootsOf(known.results), rootsOf(results));
    if (isSame) return known.expression;
    sequence.finished = { results, numbers, expression: new Expression(steps, results) };
    return sequence.finished.expression;
  }

  constant(value: number, exact: boolean): number {
    this.numbers.push(value);
    return this.add({ kind: 'constant', value, exact, operands: [] });
  }

  literal(value: number, exact: boolean): number {
    return this.add({ kind: 'literal', value, exact, operands: [] });
  }

  converted(step: number, exact: boolean): number {
    if (this.steps[step].exact === exact) return step;
    return this.add({ kind: 'convert', exact, operands: [step] });
  }

  /** The same float, with no gradient. No other step is a copy. */
  detached(step: number): number {
    return this.add({ kind: 'apply', fn: 'copy', exact: false, operands: [step] });
  }

  /** A function of native/common/scalar.h. */
  apply(fn: string, exact: boolean, given: readonly number[]): number {
    const operands = given.map((step) => this.converted(step, exact));
    if (fn === 'copy') return operands[0];
    // Differentiation starts from a literal 1, and an added term should cost a backward pass nothing.
    if (fn === 'mul' && isOne(this.steps[operands[0]])) return operands[1];
    return this.add({ kind: 'apply', fn, exact, operands });
  }
}
