// Steps as CUDA or HIP source, in the functions of native/gpu/values.cuh. Op bodies, fused kernels and
// mods each add a subclass, which says how their threads find their points and reach their tensors.
import type { Parameter } from '../backend/generated-launch';
import type { DType, View } from '../backend/view';
import type { Step } from './expr';
import { rangesOf, type StepRanges } from './ranges';

/** No step loads or stores float8. */
export const STORED: Readonly<Partial<Record<DType, string>>> = {
  float32: 'float',
  float16: 'Float16',
  bfloat16: 'BFloat16',
  int32: 'int32_t',
  bool: 'bool',
  uint8: 'uint8_t',
  int8: 'signed char',
};

export const typeOf = ({ exact }: Step): string => (exact ? 'int32_t' : 'float');
export const nameOf = (number: number): string => `v${number}`;
export const namesOf = (numbers: readonly number[]): string => numbers.map(nameOf).join(', ');

export const int64s = (values: readonly number[]): Parameter[] =>
  values.map((value) => ['int64', value]);

/** The fields of a `Divisor`. */
export function divisorOf(size: number): [size: number, multiplier: number, shift: number] {
  const shift = 32 - Math.clz32(size - 1);
  const multiplier = (((1n << BigInt(shift)) - BigInt(size)) << 32n) / BigInt(size) + 1n;
  return [size, Number(multiplier), shift];
}

export const divisorParameters = (size: number): Parameter[] =>
  divisorOf(size).map((value, i) => [i === 0 ? 'int64' : 'int32', value]);

/** A kernel's parameters. Sizes, strides and numbers are among them, so that other ones need no other code. */
export class Parameters {
  readonly declarations: string[] = [];
  readonly names: string[] = [];
  /** Those of a struct's fields follow each other. */
  readonly values: Parameter[] = [];
  private faultRecord: string | undefined;

  /** Gives the new parameter's name. */
  declare(type: string, ...fields: Parameter[]): string {
    const name = `p${this.names.length}`;
    this.declarations.push(`const ${type} ${name}`);
    this.names.push(name);
    this.values.push(...fields);
    return name;
  }

  number(value: number, exact: boolean): string {
    return this.declare(exact ? 'int32_t' : 'float', [exact ? 'int32' : 'float32', value]);
  }

  faults(): string {
    return (this.faultRecord ??= this.declare('Faults', ['faultRecord']));
  }
}

export type Applied = Step & { readonly kind: 'apply' };

export abstract class Emitter {
  protected readonly known: StepRanges;

  constructor(
    protected readonly steps: readonly Step[],
    protected readonly tensors: readonly View[],
  ) {
    this.known = rangesOf(steps, tensors);
  }

  /** The value of a constant, or of any step that is not arithmetic. */
  protected abstract fetched(step: Step, number: number): string;

  /** `result`, by way of a check for the faults of int32 arithmetic. */
  protected abstract checked(result: string, step: Applied, number: number): string;

  protected applied(step: Applied, _number: number): string {
    return `apply<ScalarFunction::${step.fn}, ${typeOf(step)}>(${namesOf(step.operands)})`;
  }

  protected valueOf(number: number): string {
    const step = this.steps[number];
    const operands = namesOf(step.operands);
    switch (step.kind) {
      case 'literal':
        return `${typeOf(step)}(${step.value})`;
      case 'convert':
        return `converted<${typeOf(step)}>(${operands})`;
      case 'multiplyAdd':
        return `multiply_add(${operands})`;
      case 'apply': {
        const result = this.applied(step, number);
        return this.known.fallible.has(number) ? this.checked(result, step, number) : result;
      }
      case 'round': {
        const [stored, of] = [STORED[step.dtype], this.steps[step.operands[0]]];
        if (of.kind !== 'apply' || of.exact) return `rounded<${stored}>(${operands})`;
        return `apply_rounded<ScalarFunction::${of.fn}, ${stored}>(${namesOf(of.operands)})`;
      }
      default:
        return this.fetched(step, number);
    }
  }

  protected definitionOf(number: number, value = this.valueOf(number)): string {
    return `const auto ${nameOf(number)} = ${value};`;
  }
}
