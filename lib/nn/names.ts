// A parameter does not know its model, but an optimizer's state is stored by its name there.
import type { Tensor } from '../core/tensor';
import type { Member } from './members';

interface Naming {
  /** Stands for the module, which the parameter may outlive. */
  readonly owner: object;
  /** The module's count of members. */
  readonly size: number;
  readonly names: readonly string[];
}

const namings = new WeakMap<Tensor, Naming>();

export function noteNames(
  owner: object,
  members: readonly Member[],
  parameters: readonly Tensor[],
): void {
  const size = members.length;
  const names = new Map<object, string[]>(parameters.map((parameter) => [parameter, []]));
  for (const { name, member } of members) names.get(member)?.push(name);
  for (const parameter of parameters) {
    const known = namings.get(parameter);
    if (known?.owner === owner || size >= (known?.size ?? 0))
      namings.set(parameter, { owner, size, names: names.get(parameter) ?? [] });
  }
}

/** Its dotted paths in the largest module that has listed it. */
export const namesOf = (parameter: Tensor): readonly string[] =>
  namings.get(parameter)?.names ?? [];
