// Common subexpression elimination: merges ops that compute what an earlier one did, such as the casts of
// one input to three Linears.
import type { Storage } from '../../backend/storage';
import type { View } from '../../backend/view';
import { listOf } from '../../core/dispatch/arguments';
import { renamed, type GraphNode } from '../graph/node';
import { textOf } from '../graph/text';

/** `isTemporary` says which storages nobody looks at after the run. Results stay distinct. */
export function withoutRepeats(
  nodes: readonly GraphNode[],
  isTemporary: (storage: Storage) => boolean,
): GraphNode[] {
  const writers = new Map<Storage, number>();
  for (const storage of nodes.flatMap(({ writes }) => writes))
    writers.set(storage, (writers.get(storage) ?? 0) + 1);

  const numbers = new Map<Storage, number>();
  /** The time of the last write to each storage, by its serial. */
  const versions = new Map<number, number>();
  const describe = ({ storage, dtype, offset, shape, strides }: View): string => {
    if (!numbers.has(storage)) numbers.set(storage, numbers.size);
    return `${numbers.get(storage)}@${versions.get(storage.serial)} ${dtype} ${offset} ${shape.join()} ${strides.join()}`;
  };

  const replacements = new Map<Storage, Storage>();
  const replacementOf = (storage: Storage): Storage => replacements.get(storage) ?? storage;
  const first = new Map<string, readonly View[]>();
  return nodes.flatMap((given, time) => {
    const node = given.uses.some((storage) => replacements.has(storage))
      ? renamed(given, replacementOf)
      : given;
    const { op, args, device, writes } = node;
    const outputs = listOf(node.out);
    const isPure = op.launches && !op.custom && writes.length === outputs.length;
    if (isPure && writes.length > 0 && writes.every((storage) => writers.get(storage) === 1)) {
      // Autocast is no argument, and shows only in the results' dtypes.
      const results = outputs.map(({ storage, dtype }) => `${dtype} ${storage.recomputation}`);
      const key = `${op.name} ${device} ${results.join()} ${textOf(args, describe)}`;
      const earlier = first.get(key);
      if (earlier && writes.every(isTemporary)) {
        outputs.forEach(({ storage }, i) => replacements.set(storage, earlier[i].storage));
        return [];
      }
      first.set(key, outputs);
    }
    for (const { serial } of writes) versions.set(serial, time);
    return [node];
  });
}
