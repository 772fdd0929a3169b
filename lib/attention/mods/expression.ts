// What a mod traces to: a list of steps over scalars, with its numbers and tensors kept apart, so
// that mods which differ only in those share their kernels.
import { createHash } from 'node:crypto';
import { ENUMS, type Enum } from '../../backend/kernels/enums';
import { describeLeaf, VALUE_KEY } from '../../core/dispatch/arguments';
import { sameShape } from '../../core/shape';
import { stepsBehind } from '../../ir/expr';

/** As in native/common/mods.h. */
export const LIMITS = { tensors: 8, rank: 5, numbers: 96, steps: 1024 };

export const INPUTS = ENUMS.ModInput;
export type InputName = (typeof INPUTS)[number];

/** A float32, or an int32, which also holds a bool. Its operands are earlier steps. */
export interface Step {
  readonly kind: Enum<'ModStepKind'>;
  readonly isFloat: boolean;
  /** The input's place in INPUTS, the number's or the tensor's place, the literal, or the function. */
  readonly slot: number | string;
  readonly operands: readonly number[];
}

/** The derivative of a score with respect to the element that a load reads. */
export interface Partial {
  readonly load: number;
  readonly derivative: number;
}

export interface Results {
  readonly value: number;
  /** For a backward pass: the derivative with respect to the score, and those for the tensors. */
  readonly slope?: number;
  readonly partials?: readonly Partial[];
}

function rootsOf({ value, slope, partials = [] }: Results): number[] {
  const roots = slope === undefined ? [value] : [value, slope];
  for (const { load, derivative } of partials) roots.push(load, derivative);
  return roots;
}

export class Expression {
  readonly steps: readonly Step[];
  readonly numbers: readonly number[];
  readonly results: Results;
  /** Equal for expressions that differ only in their numbers and tensors. */
  readonly structure: string;
  private readonly valueKey: string;

  /** Keeps only what the results depend on. */
  constructor(steps: readonly Step[], numbers: readonly number[], results: Results) {
    const { value, slope, partials = [] } = results;
    const kept = [...stepsBehind(steps, rootsOf(results))].sort((a, b) => a - b);
    const places = new Map(kept.map((index, place) => [index, place]));
    const place = (index: number): number => places.get(index) as number;
    const used: number[] = [];
    this.steps = kept.map((index) => {
      const { kind, isFloat, slot, operands } = steps[index];
      const own = kind === 'number' ? used.push(numbers[slot as number]) - 1 : slot;
      return { kind, isFloat, slot: own, operands: operands.map(place) };
    });
    this.numbers = used;
    this.results = {
      value: place(value),
      slope: slope === undefined ? undefined : place(slope),
      partials: partials.map((p) => ({ load: place(p.load), derivative: place(p.derivative) })),
    };
    this.structure = `${this.steps.map(spell).join(' ')} ${JSON.stringify(this.results)}`;
    // Users read this as a reason for a new trace.
    const digest = createHash('sha256').update(this.structure).digest('hex').slice(0, 16);
    this.valueKey = `with the numbers [${used.map(describeLeaf).join(', ')}] in the ops ${digest}`;
  }

  withoutDerivatives(): Expression {
    const { value, slope } = this.results;
    return slope === undefined ? this : new Expression(this.steps, this.numbers, { value });
  }

  withoutPartials(): Expression {
    return new Expression(this.steps, this.numbers, { ...this.results, partials: [] });
  }

  reads(input: InputName): boolean {
    return this.steps.some(({ kind, slot }) => kind === 'input' && slot === INPUTS.indexOf(input));
  }

  /** The places of the tensors that it has derivatives for. */
  differentiated(): number[] {
    const { partials = [] } = this.results;
    return [...new Set(partials.map(({ load }) => this.steps[load].slot as number))];
  }

  /** Equal for expressions that differ only in their tensors. */
  [VALUE_KEY](): string {
    return this.valueKey;
  }

  /** For the structure of a graph, which leaves out numbers. */
  toJSON(): object {
    return { structure: this.structure, numbers: this.numbers };
  }
}

export function spell({ kind, isFloat, slot, operands }: Step): string {
  return `${isFloat ? 'f' : 'i'}:${kind}:${slot}(${operands.join()})`;
}

/**
 * One sequence of additions to a list. A compiled function traces its mods on each call, and nearly always
 * to a sequence that it has made before, whose steps and expression are then at hand.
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

/** Collects steps, and shares those that repeat. */
export class StepList {
  readonly steps: Step[] = [];
  readonly numbers: number[] = [];
  private sequence = sequences.root;
  /** Of the steps, as far as a new sequence has needed them. */
  private readonly places = new Map<string, number>();

  add(kind: Step['kind'], isFloat: boolean, slot: Step['slot'], operands: number[] = []): number {
    const isSame = (step: Step | undefined): boolean =>
      step?.kind === kind &&
      step.isFloat === isFloat &&
      step.slot === slot &&
      sameShape(step.operands, operands);
    let next = this.sequence.next.find(({ step }) => isSame(step));
    if (!next) {
      const step = { kind, isFloat, slot, operands };
      next = new Sequence(step, this.placeFor(step));
      this.sequence.next.push(next);
      if (++sequences.count % MAX_SEQUENCES === 0) sequences.root = new Sequence();
    }
    this.sequence = next;
    this.steps[next.place] = next.step as Step;
    return next.place;
  }

  private placeFor(step: Step): number {
    const { places, steps } = this;
    while (places.size < steps.length) places.set(spell(steps[places.size]), places.size);
    return places.get(spell(step)) ?? steps.length;
  }

  expressionOf(results: Results): Expression {
    const { sequence, steps, numbers } = this;
    const known = sequence.finished;
    const isSame =
      known?.numbers.every((number, i) => Object.is(number, numbers[i])) === true &&
      sameShape(rootsOf(known.results), rootsOf(results));
    if (isSame) return known.expression;
    sequence.finished = { results, numbers, expression: new Expression(steps, numbers, results) };
    return sequence.finished.expression;
  }

  /** Equal numbers are not shared, or the structure would depend on their values. */
  number(value: number, isFloat: boolean): number {
    return this.add('number', isFloat, this.numbers.push(value) - 1);
  }

  converted(step: number, isFloat: boolean): number {
    return this.steps[step].isFloat === isFloat ? step : this.add('convert', isFloat, 0, [step]);
  }

  /** The same float, with no gradient. No other step is a copy. */
  detached(step: number): number {
    return this.add('apply', true, 'copy', [step]);
  }

  /** A function of native/common/scalar.h. */
  apply(fn: string, isFloat: boolean, given: readonly number[]): number {
    const operands = given.map((step) => this.converted(step, isFloat));
    if (fn === 'copy') return operands[0];
    // Differentiation starts from a literal 1, and an added term should cost a backward pass nothing.
    if (fn === 'mul' && isOne(this.steps[operands[0]])) return operands[1];
    return this.add('apply', isFloat, fn, operands);
  }
}

export function isOne({ kind, slot }: Step): boolean {
  return kind === 'literal' && slot === 1;
}
