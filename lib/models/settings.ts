import { expect, KINDS, oneOf, wholeNumber, type Json, type Kind } from './checks';

/** A file of settings, read with checks. A key that is absent has its default, and null means none. */
export class Settings {
  constructor(
    readonly file: string,
    readonly values: Json,
  ) {}

  withDefaults(defaults: Json): Settings {
    return new Settings(this.file, { ...defaults, ...this.values });
  }

  with(changes: Json): Settings {
    return new Settings(this.file, { ...this.values, ...changes });
  }

  get<T>(name: string, kind: Kind<T>): T {
    return expect(this.file, name, this.values[name], kind, 'BAD_FILE');
  }

  optional<T>(name: string, kind: Kind<T>): T | undefined {
    return (this.values[name] ?? null) === null ? undefined : this.get(name, kind);
  }

  count(name: string): number {
    return this.get(name, KINDS.count);
  }

  /** A count of modules, bounded so that a wrong one is refused before they are built. */
  layers(name: string): number {
    return this.get(name, wholeNumber(1, 1024));
  }

  flag(name: string): boolean {
    return this.optional(name, KINDS.boolean) ?? false;
  }

  rate(name: string): number {
    return this.optional(name, KINDS.rate) ?? 0;
  }

  /** Looks a setting up among those that are implemented, and refuses any other. */
  choose<T>(name: string, choices: Readonly<Record<string, T>>): T {
    const key = this.values[name];
    return choices[expect(this.file, name, key, oneOf(...Object.keys(choices)), 'NOT_SUPPORTED')];
  }

  /** Refuses settings that are not implemented, unless they are absent, empty or as given here. */
  refuse(harmless: Json): void {
    for (const [name, allowed] of Object.entries(harmless)) {
      const value = this.values[name] ?? null;
      if (value === null || (typeof value === 'object' && Object.keys(value).length === 0))
        continue;
      const expected = `${JSON.stringify(allowed)}, since nothing else is implemented`;
      expect(this.file, name, value, { expected, test: oneOf(allowed).test }, 'NOT_SUPPORTED');
    }
  }

  /** The count `part`, which must divide the count `whole`. */
  divisor(part: string, whole: string): number {
    const total = this.count(whole);
    return this.get(part, {
      expected: `a divisor of ${whole}, ${total}`,
      test: (value): value is number => KINDS.count.test(value) && total % value === 0,
    });
  }
}
