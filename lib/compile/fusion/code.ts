// Builds the body of a fused kernel, in the primitives of native/gpu/fused.cuh.
import type { Parameter } from '../../backend/generated-launch';
import type { View } from '../../backend/view';
import { FALLIBLE_IN_INT32 } from '../../core/faults';

/** The C++ name of a thread's values. */
export type Value = string;
export type Combine = 'Sum' | 'Max' | 'Min';

/** No number is ever written into the text, so that other numbers need no other code. */
export class Code {
  readonly statements: string[] = [];
  readonly declarations: string[] = [];
  readonly parameters: Parameter[] = [];
  private values = 0;
  private faultRecord: string | undefined;

  /** Declares a parameter of the kernel, whose fields are `fields`, and gives its name. */
  declare(type: string, ...fields: Parameter[]): string {
    const name = `p${this.declarations.length}`;
    this.declarations.push(`${type} ${name}`);
    this.parameters.push(...fields);
    return name;
  }

  define(expression: string): Value {
    const name = `v${this.values++}`;
    this.statements.push(`const auto ${name} = ${expression};`);
    return name;
  }

  number(value: number, exact = false): Value {
    const name = exact
      ? this.declare('int32_t', ['int32', value])
      : this.declare('float', ['float32', value]);
    return `spread(${name})`;
  }

  /** A function of native/common/scalar.h, computed in float or in int32. */
  apply(fn: string, operands: readonly Value[], exact = false): Value {
    if (exact && FALLIBLE_IN_INT32.has(fn)) {
      this.faultRecord ??= this.declare('Fault*', ['faultRecord']);
      this.statements.push(
        `walk.template check<ScalarFunction::${fn}>(${[this.faultRecord, ...operands].join(', ')});`,
      );
    }
    return this.define(
      `apply<ScalarFunction::${fn}, ${exact ? 'int32_t' : 'float'}>(${operands.join(', ')})`,
    );
  }

  multiplyAdd(a: Value, b: Value, c: Value): Value {
    return this.define(`multiply_add(${a}, ${b}, ${c})`);
  }

  alongRow(combine: Combine, value: Value): Value {
    return this.define(`walk.template along_row<${combine}>(${value})`);
  }

  inverseRootMeanSquare(value: Value, epsilon: number): Value {
    const name = this.declare('float', ['float32', epsilon]);
    return this.define(`walk.inverse_root_mean_square(${value}, ${name})`);
  }

  drop(value: Value, state: View, p: number): Value {
    const operands = [
      this.declare('const RandomState*', ['pointer', state]),
      this.declare('uint32_t', ['int32', Math.floor(p * 2 ** 32)]),
      this.declare('float', ['float32', 1 / (1 - p)]),
    ];
    return this.define(`walk.drop(${value}, ${operands.join(', ')})`);
  }
}
