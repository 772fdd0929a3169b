// What a mod traces to: steps of lib/ir, with the results that a pass needs. Mods which differ only in
// their numbers and tensors have one structure, and share their kernels.
import { createHash } from 'node:crypto';
import type { Enum } from '../../backend/kernels/enums';
import { describeLeaf, VALUE_KEY } from '../../core/dispatch/arguments';
import { stepsBehind, type Step } from '../../ir/expr';

/** As in native/common/mods.h. */
export const LIMITS = { tensors: 8, rank: 5, numbers: 96, steps: 1024 };

export type InputName = Enum<'ModInput'>;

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

export function rootsOf({ value, slope, partials = [] }: Results): number[] {
  const roots = slope === undefined ? [value] : [value, slope];
  for (const { load, derivative } of partials) roots.push(load, derivative);
  return roots;
}

export class Expression {
  readonly steps: readonly Step[];
  /** The values of its constants, in order. */
  readonly numbers: readonly number[];
  readonly results: Results;
  /** Equal for expressions that differ only in their numbers and tensors. */
  readonly structure: string;
  private readonly valueKey: string;

  /** Keeps only what the results depend on. */
  constructor(steps: readonly Step[], results: Results) {
    const { value, slope, partials = [] } = results;
    const kept = [...stepsBehind(steps, rootsOf(results))].sort((a, b) => a - b);
    const places = new Map(kept.map((index, place) => [index, place]));
    const place = (index: number): number => places.get(index) as number;
    this.steps = kept.map((index) => ({
      ...steps[index],
      operands: steps[index].operands.map(place),
    }));
    this.numbers = this.steps.flatMap((step) => (step.kind === 'constant' ? step.value : []));
    this.results = {
      value: place(value),
      slope: slope === undefined ? undefined : place(slope),
      partials: partials.map((p) => ({ load: place(p.load), derivative: place(p.derivative) })),
    };
    this.structure = `${this.steps.map(spell).join(' ')} ${JSON.stringify(this.results)}`;
    // Users read this as a reason for a new trace.
    const digest = createHash('sha256').update(this.structure).digest('hex').slice(0, 16);
    this.valueKey = `with the numbers [${this.numbers.map(describeLeaf).join(', ')}] in the ops ${digest}`;
  }

  withoutDerivatives(): Expression {
    const { value, slope } = this.results;
    return slope === undefined ? this : new Expression(this.steps, { value });
  }

  withoutPartials(): Expression {
    return new Expression(this.steps, { ...this.results, partials: [] });
  }

  reads(input: InputName): boolean {
    return this.steps.some((step) => step.kind === 'input' && step.input === input);
  }

  /** The places of the tensors that it has derivatives for. */
  differentiated(): number[] {
    const { partials = [] } = this.results;
    return [...new Set(partials.map(({ load }) => tableOf(this.steps[load])))];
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

/** The place of the tensor that a lookup reads. */
export const tableOf = (step: Step): number => (step as { tensor: number }).tensor;

/** What tells apart two steps of one kind, in the structure of a mod. */
export function detailOf(step: Step): string | number | undefined {
  if (step.kind === 'apply') return step.fn;
  if (step.kind === 'input') return step.input;
  if (step.kind === 'lookup') return step.tensor;
  return step.kind === 'literal' ? step.value : undefined;
}

export function spell(step: Step): string {
  return `${step.exact ? 'i' : 'f'}:${step.kind}:${detailOf(step) ?? ''}(${step.operands.join()})`;
}

export function isOne(step: Step): boolean {
  return step.kind === 'literal' && step.value === 1;
}
