// A trace works on copies of the arguments' arrays and objects. If its graph breaks, the call is to do
// all that an eager one would, and that includes what the body did to those.
import { entriesOf } from './tree';

type Container = Record<string, unknown>;

export class Mirror {
  /** The original of each container and each stand-in. */
  private readonly originals = new Map<unknown, unknown>();
  private readonly snapshots = new Map<Container, Container>();

  constructor(original: unknown, copy: unknown) {
    this.pair(original, copy);
  }

  private pair(original: unknown, copy: unknown): void {
    if (!Object.is(original, copy)) this.originals.set(copy, original);
    const entries = entriesOf(copy);
    if (!entries) return;
    this.snapshots.set(copy as Container, Object.fromEntries(entries));
    for (const [key, item] of entries) this.pair((original as Container)[key], item);
  }

  originalOf(value: unknown): unknown {
    return this.originals.get(value) ?? value;
  }

  /** Makes in the originals each change that has been made in the copies. */
  writeBack(): void {
    for (const [copy, before] of this.snapshots) {
      const original = this.originalOf(copy) as Container;
      for (const [key, item] of Object.entries(copy)) {
        if (!Object.hasOwn(before, key) || !Object.is(item, before[key]))
          original[key] = this.originalOf(item);
      }
      for (const key of Object.keys(before)) {
        if (Object.hasOwn(copy, key)) continue;
        delete original[key];
        if (Array.isArray(copy)) original.length = copy.length;
      }
    }
  }
}
