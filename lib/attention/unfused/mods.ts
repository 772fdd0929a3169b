// A traced mod, run in ordinary ops over a whole block of scores.
import { FlashtraceError } from '../../backend/errors';
import { ops } from '../../core/dispatch/registry';
import type { Tensor } from '../../core/tensor';
import { noForm, type Step } from '../../ir/expr';
import { where } from '../../ops/pointwise/binary';
import { cast } from '../../ops/layout/casts';
import { full } from '../../ops/creation';
import type { Operand } from '../../ops/shared/elementwise';
import type { Expression, InputName } from '../mods/expression';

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
  { steps, results }: Expression,
  tables: readonly Tensor[],
  inputs: Partial<Record<InputName, Tensor>>,
  visible: Tensor,
): Tensor {
  const values: Operand[] = [];
  const dtypeOf = ({ exact }: Step): 'float32' | 'int32' => (exact ? 'int32' : 'float32');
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
    const { operands } = step;
    if (step.kind === 'constant' || step.kind === 'literal') return step.value;
    if (step.kind === 'input') return gradientMasked(inputs[step.input] as Tensor);
    if (step.kind === 'lookup') return gradientMasked(load(tables[step.tensor], operands));
    // Unchecked, as in the kernels.
    if (step.kind === 'convert') return cast({ x: tensorAt(operands[0]), dtype: dtypeOf(step) });
    if (step.kind !== 'apply') throw noForm(step);
    const rest = operands.slice(1).map((place) => values[place]);
    return applied(step.fn, tensorAt(operands[0]), rest);
  };
  for (const step of steps) {
    const value = valueOf(step);
    values.push(typeof value === 'number' ? value : value.to(dtypeOf(step)));
  }
  return tensorAt(results.value);
}
