// Which of a call's tensors autograd tracks and saves. It is worked out once for each signature.
import type { NamedTensor } from '../dispatch/arguments';
import type { Arguments, Op } from '../dispatch/registry';
import { holdsFloats } from '../dtype';
import type { TensorType } from '../tensor-type';

/** A place is an index into the call's inputs followed by its outputs. */
export interface HistoryPlan {
  /** The places of the inputs that have `requiresGrad`. */
  readonly tracked: readonly number[];
  readonly saves: readonly { readonly name: string; readonly place: number }[];
}

export function needsOf(inputs: readonly { name: string }[]): Record<string, boolean> {
  const needs: Record<string, boolean> = {};
  for (const { name } of inputs) needs[name] = true;
  return needs;
}

export function planHistory(
  { op, outputs, several }: { op: Op; outputs: readonly { type: TensorType }[]; several: boolean },
  args: Arguments,
  inputs: readonly NamedTensor[],
): HistoryPlan | undefined {
  const tracked = [...inputs.keys()].filter((place) => inputs[place].tensor.requiresGrad);
  if (tracked.length === 0 || !outputs.some(({ type }) => holdsFloats(type.dtype)))
    return undefined;
  const needs = needsOf(tracked.map((place) => inputs[place]));
  const wanted = typeof op.saves === 'function' ? op.saves(needs) : (op.saves ?? []);
  const results = outputs.map((_, index) => ({ name: 'out', index: several ? index : undefined }));
  const saves = [...inputs, ...(args.out ? [] : results)].flatMap(({ name, index }, place) => {
    const full = index === undefined ? name : `${name}[${index}]`;
    return wanted.includes(name) || wanted.includes(full) ? { name: full, place } : [];
  });
  return { tracked, saves };
}
