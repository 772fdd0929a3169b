// Expressions in XGrammar's EBNF, written around two faults of its version 0.1.27:
// - It may mix up alternatives that start alike, so that `"acb" | "bbb" | "bbc"` allows `acc`.
// - It matches a class against bytes, unless the class lists just one character.

/** The empty rules that tell alternatives apart. */
export const CHOICE_RULES = 'left ::= ""\nright ::= ""';

export const literal = (text: string): string => JSON.stringify(text);

/** One of some alternatives, which may start alike. There must be at least one. */
export function choice(alternatives: readonly string[]): string {
  if (alternatives.length === 1) return `(${alternatives[0]})`;
  const half = alternatives.length >> 1;
  return `(left ${choice(alternatives.slice(0, half))} | right ${choice(alternatives.slice(half))})`;
}

/** A range for each byte of a text. */
export type Spelling = readonly string[];

function byteRange(low: number, high: number): string {
  const [from, to] = [low, high].map((byte) => `\\u${byte.toString(16).padStart(4, '0')}`);
  return `${from}-${to}${to}`;
}

export const spell = (first: string, last = first): Spelling =>
  Array.from(Buffer.from(first), (byte, i) => byteRange(byte, Buffer.from(last)[i]));

/** The code points from `low` to `high` in UTF-8. They are split until each byte has one range. */
export function spellRange(low: number, high: number): Spelling[] {
  const splitAfter = (last: number): Spelling[] => [
    ...spellRange(low, last),
    ...spellRange(last + 1, high),
  ];
  for (const longest of [0x7f, 0x7ff])
    if (low <= longest && longest < high) return splitAfter(longest);
  const [first, last] = [low, high].map((point) => String.fromCodePoint(point));
  for (let following = 1; following < Buffer.byteLength(first); following++) {
    const bits = 64 ** following - 1;
    if ((low | bits) >= high) break;
    if ((low & bits) !== 0) return splitAfter(low | bits);
    if ((high & bits) !== bits) return splitAfter((high & ~bits) - 1);
  }
  return [spell(first, last)];
}

/** One of some spellings, none of which is the start of another. It is quicker to match than a `choice`. */
export function trie(spellings: readonly Spelling[]): string {
  if (spellings[0].length === 0) return '';
  if (spellings.every(({ length }) => length === 1)) return `[${spellings.join('')}]`;
  const branches = new Map<string, Spelling[]>();
  for (const [first, ...rest] of spellings)
    branches.set(first, [...(branches.get(first) ?? []), rest]);
  const alternatives = Array.from(branches, ([first, rests]) => `[${first}] ${trie(rests)}`);
  return alternatives.length === 1 ? alternatives[0] : `(${alternatives.join(' | ')})`;
}
