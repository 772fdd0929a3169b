// A regular expression, as a grammar for the inside of a JSON string.
import { choice, spell, spellRange, trie } from './ebnf';

/** The characters that JSON writes as they are, in runs: those of the basic plane, and emoji. */
const PLAIN = [
  [0x20, 0x21],
  [0x23, 0x5b],
  [0x5d, 0xd7ff],
  [0xe000, 0xffff],
  [0x1f000, 0x1faff],
].map(([first, last]) =>
  Array.from({ length: last - first + 1 }, (_, i) => String.fromCodePoint(first + i)).join(''),
);

const ESCAPED = [...'"\\\n\t\r'];

const PARTS = new RegExp(
  [
    /(?<unsupported>\(\?<?[=!]|\\[bBk1-9]|(?<!^|\|)\^|\$(?!$|\|))/,
    /(?<anchor>[$^])/,
    /(?<group>\((?:\?:|\?<\w+>)?)/,
    /(?<operator>[)|*+?]|\{\d+,?\d*\})(?:(?<![)|])\?)?/,
    /(?<character>\[(?:\\[^]|[^\]])*\]|\\[pPu]\{.*?\}|\\u....|\\x..|\\c.|\\?[^])/,
  ]
    .map(({ source }) => source)
    .join('|'),
  'gu',
);

/** JavaScript's own engine says which characters a class, an escape or a dot stands for. */
export function characterOf(source: string): string {
  const runs = PLAIN.flatMap((plain) => plain.match(new RegExp(`${source}+`, 'gu')) ?? []);
  const plain = runs.flatMap((run) => {
    const [low, high] = [run, [...run.slice(-2)].at(-1)].map(
      (text) => text?.codePointAt(0) as number,
    );
    return spellRange(low, high);
  });
  const escapes = ESCAPED.filter((character) => new RegExp(source, 'u').test(character)).map(
    (character) => spell(JSON.stringify(character).slice(1, -1)),
  );
  if (plain.length + escapes.length === 0) throw new SyntaxError(`${source} is not supported`);
  return `(${trie([...plain, ...escapes])})`;
}

/** The whole string matches, even where the pattern has no anchors. It throws a `SyntaxError`. */
export function patternOf(pattern: string): string {
  /** For each group that is open, its alternatives so far, the latest first. */
  const open = [['""']];
  for (const match of new RegExp(pattern, 'u').source.matchAll(PARTS)) {
    const { unsupported, anchor, group, operator, character } = match.groups as Record<
      string,
      string
    >;
    if (unsupported || (anchor && open.length > 1))
      throw new SyntaxError(`${match[0]} is not supported there`);
    if (group) open.unshift(['""']);
    else if (operator === '|') open[0].unshift('""');
    else if (operator === ')') {
      const closed = choice(open.shift() as string[]);
      open[0][0] += ` ${closed}`;
    } else if (!anchor) open[0][0] += character ? ` ${characterOf(character)}` : operator;
  }
  return choice(open[0]);
}

const DATE =
  '[12]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)' +
  '|(1[6-9]|2\\d)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29';
const CLOCK = '([01]\\d|2[0-3]):[0-5]\\d';
const TIME = `${CLOCK}:[0-5]\\d(\\.\\d{1,9})?(Z|[+-]${CLOCK})`;
const HOST = '[a-zA-Z\\d]+([.-][a-zA-Z\\d]+)*';
const OCTET = '(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)';

export const FORMATS: ReadonlyMap<unknown, string> = new Map(
  Object.entries({
    date: DATE,
    time: TIME,
    'date-time': `(${DATE})T${TIME}`,
    email: `[\\w+-]+(\\.[\\w+-]+)*@${HOST}\\.[a-z]{2,}`,
    hostname: HOST,
    ipv4: `${OCTET}(\\.${OCTET}){3}`,
    uri: `[a-z]+://${HOST}(:\\d{1,4})?([/?][\\w./?=&~+-]*)?`,
    uuid: '[\\da-f]{8}-[\\da-f]{4}-[1-8][\\da-f]{3}-[89ab][\\da-f]{3}-[\\da-f]{12}',
  }),
);
