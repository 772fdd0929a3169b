// A compiled function's traces, and why each new one was needed.
import { createHash } from 'node:crypto';
import type { Call, Facts } from './call';
import { changed } from './guards';
import type { Variant } from './variant';
import type { Transcript } from './verify';

/** The least recently used trace makes way for the next. */
const MAX_VARIANTS = 128;
const MAX_REASONS = 32;
const MAX_FORGOTTEN = 4096;
/** So many traces of one kind, or of what had been traced and dropped, are worth a warning. */
export const MANY = 8;

export interface Entry {
  readonly key: string;
  readonly shapes: string;
  readonly facts: Facts;
  readonly variant: Variant;
  /** Under `verify`. */
  readonly transcript: Transcript | undefined;
}

function digestOf(key: string): string {
  return createHash('sha256').update(key).digest('base64');
}

function differences(before: Facts, now: Facts): string[] {
  const names = [...new Set([...before.keys(), ...now.keys()])];
  const differs = (name: string): boolean => before.get(name) !== now.get(name);
  return names
    .filter(differs)
    .filter((name) => !(name.endsWith('.strides') && differs(name.replace(/strides$/, 'shape'))))
    .map((name) => changed(name, before.get(name) ?? 'absent', now.get(name) ?? 'absent'));
}

export class Variants {
  /** The latest. */
  readonly reasons: string[] = [];
  /** The most recently used comes last. */
  private readonly entries: Entry[] = [];
  /** Digests of the keys that were dropped. */
  private readonly forgotten = new Set<string>();
  private repeats = 0;

  constructor(
    private readonly dynamic: boolean,
    private readonly warn: (message: string) => void,
  ) {}

  get latest(): Entry | undefined {
    return this.entries.at(-1);
  }

  find({ key, inputs }: Call): Entry | undefined {
    const found = this.entries.findLastIndex(
      (entry) => entry.key === key && !entry.variant.failure(inputs),
    );
    if (found < 0) return undefined;
    this.entries.push(...this.entries.splice(found, 1));
    return this.latest;
  }

  /** Takes the trace for a call that `find` had none for. */
  add(call: Call, variant: Variant, transcript: Transcript | undefined): void {
    const entry = {
      key: call.key,
      shapes: call.shapes(),
      facts: call.facts(),
      variant,
      transcript,
    };
    if (this.entries.length > 0) this.account(call, entry);
    if (this.entries.push(entry) <= MAX_VARIANTS) return;
    const oldest = this.entries.shift() as Entry;
    oldest.variant.executable.dispose();
    this.forgotten.add(digestOf(oldest.key));
    if (this.forgotten.size > MAX_FORGOTTEN) {
      const [first] = this.forgotten;
      this.forgotten.delete(first);
    }
  }

  clear(): void {
    for (const { variant } of this.entries.splice(0)) variant.executable.dispose();
  }

  private account({ key, inputs }: Call, { shapes, facts }: Entry): void {
    const rival = this.entries.findLast((entry) => entry.key === key);
    const dropped = !rival && this.forgotten.delete(digestOf(key));
    const alike = this.entries.filter((entry) => entry.shapes === shapes);
    const nearest = alike.at(-1) ?? this.entries[this.entries.length - 1];
    const reason = dropped
      ? `its trace had been dropped, since only the last ${MAX_VARIANTS} are kept`
      : (rival?.variant.failure(inputs) ??
        (differences(nearest.facts, facts).slice(0, 3).join('; ') ||
          "the order of an argument's keys has changed"));
    if (this.reasons.push(reason) > MAX_REASONS) this.reasons.shift();

    const warn = (remedy: string): void =>
      this.warn(
        `keeps being traced again, this time because ${reason}. ${remedy}. Its retraceReasons has the other reasons`,
      );
    if (dropped && ++this.repeats >= MANY)
      warn('Pad the inputs to fewer shapes, and pass changing numbers as tensors');
    else if (alike.length + 1 >= MANY) warn('Pass what changes as a tensor, or keep it the same');
    else if (!this.dynamic && this.entries.length + 1 >= MANY)
      warn('Without dynamic: false, new sizes share their code');
  }
}
