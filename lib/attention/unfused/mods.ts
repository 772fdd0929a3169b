// A traced mod, run in ordinary ops over a whole block of scores.
import { FlashtraceError } from '../../backend/errors';
import { ops } from '../../core/dispatch/registry';
import type { Tensor } from '../../core/tensor';
import { where } from '../../ops/pointwise/binary';
import { cast } from '../../ops/layout/casts';
import { full } from '../../ops/creation';
import type { Operand } from '../../ops/shared/elementwise';
import { INPUTS, type Expression, type InputName, type Step } from '../mods/expression';

/** Where a scalar function's op has another name. */
const OP_NAMES: Partial<Record<string, string>> = { logicalAnd: 'and', logicalOr: 'or' };

function applied(fn: string, first: Tensor, rest: readonly Operand[]): Tensor {
  if (fn === 'copy') return first.detach();
  if (fn === 'where') return where(first.ne(0), rest[0], rest[1]);
  const name = OP_NAMES[fn] ?? fn;
  if (name in ops) return ops[name](first, ...rest) as Tensor;
  throw new FlashtraceError(
    'NOT_SUPPORTED',
    `attention: a mod with ${fn} runs only in the fused kernels, which have no second derivative and no head dim above 256`,
  );
}

/** The `inputs` broadcast against each other. What a mod does outside `visible` has no effect. */
export function evaluate(
  { steps, numbers, results }: Expression,
  tables: readonly Tensor[],
  inputs: Partial<Record<InputName, Tensor>>,
  visible: Tensor,
): Tensor {
  const values: Operand[] = [];
  const dtypeOf = ({ isFloat }: Step): 'float32' | 'int32' => (isFloat ? 'float32' : 'int32');
  const tensorAt = (place: number): Tensor => {
    const value = values[place];
    if (typeof value !== 'number') return value;
    return full([], value, { dtype: dtypeOf(steps[place]), device: visible.device });
  };
  // A slope there may be NaN, which a zero gradient would not cancel.
  const gradientMasked = (x: Tensor): Tensor =>
    x.requiresGrad ? where(visible, x, x.detach()) : x;
  const load = (table: Tensor, indices: readonly number[]): Tensor => {
    const inside = indices.map((place, dim) =>
      tensorAt(place).clamp(-table.shape[dim], table.shape[dim] - 1),
    );
    const elements = table.reshape(table.shape.slice(0, indices.length));
    return inside.length > 0 ? elements.at(...inside) : elements;
  };
  const valueOf = (step: Step): Operand => {
    const { kind, slot, operands } = step;
    if (kind === 'number') return numbers[slot as number];
    if (kind === 'literal') return slot as number;
    if (kind === 'input') return gradientMasked(inputs[INPUTS[slot as number]] as Tensor);
    if (kind === 'load') return gradientMasked(load(tables[slot as number], operands));
    // Unchecked, as in the kernels.
    if (kind === 'convert') return cast({ x: tensorAt(operands[0]), dtype: dtypeOf(step) });
    const rest = operands.slice(1).map((place) => values[place]);
    return applied(slot as string, tensorAt(operands[0]), rest);
  };
  for (const step of steps) {
    const value = valueOf(step);
    values.push(typeof value === 'number' ? value : value.to(dtypeOf(step)));
  }
  return tensorAt(results.value);
}
