// Text, and its characters as token ids.
import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { FlashtraceError } from '../..';
import { ROOT } from '../../backend/addon';

export const MAX_FILE_BYTES = 256 << 20;

/** The package's own docs and source. */
export function ownText(): string {
  const files = ['docs', 'lib', 'native'].flatMap((folder) =>
    readdirSync(join(ROOT, folder), { recursive: true, encoding: 'utf8' }).map((name) =>
      join(folder, name),
    ),
  );
  // Ordered by their names backwards, the folders mix, so the last tenth is like the rest.
  const mixed = (file: string): string => [...file.replace(/\.\w+$/, '')].reverse().join('');
  return ['README.md', ...files]
    .filter((file) => /\.(md|ts|h|cc|cu|cuh)$/.test(file))
    .sort((a, b) => (mixed(a) < mixed(b) ? -1 : 1))
    .map((file) => readText(join(ROOT, file)))
    .join('\n');
}

/** A UTF-8 file, without any byte-order mark, and with `\n` for every kind of line end. */
export function readText(path: string): string {
  const refuse = (reason: string, cause?: unknown): FlashtraceError =>
    new FlashtraceError('BAD_FILE', `${path} ${reason}`, { cause });
  const tooLarge = `is larger than the limit of ${MAX_FILE_BYTES >> 20} MiB. Train on a part of it`;
  let bytes: Buffer | undefined;
  try {
    if (statSync(path).size <= MAX_FILE_BYTES) bytes = readFileSync(path);
  } catch (cause) {
    throw refuse(
      `cannot be read (${(cause as Error).message.split(',')[0]}). Give the path of a text file`,
      cause,
    );
  }
  if (!bytes || bytes.length > MAX_FILE_BYTES) throw refuse(tooLarge);

  const notText =
    'is not UTF-8 text. If it is text in UTF-16 or a legacy encoding, save it as UTF-8, for instance with iconv';
  let text: string;
  try {
    text = new TextDecoder('utf-8', { fatal: true }).decode(bytes);
  } catch (cause) {
    throw refuse(notText, cause);
  }
  if (text.includes('\0')) throw refuse(`has a NUL byte, so it ${notText}`);
  if (text.trim() === '') throw refuse('is empty. Give a file with some text in it');
  return text.replace(/\r\n?/g, '\n').normalize();
}

export class Corpus {
  readonly ids: Int32Array;
  readonly sha256: string;
  /** The characters that were left out, since the alphabet that was given lacks them. */
  readonly unknownCharacters: readonly string[];

  constructor(
    text: string,
    /** The distinct characters, in order. A character's id is its place here. */
    readonly alphabet: readonly string[] = [...new Set(text)].sort(),
  ) {
    const idOf = new Map(alphabet.map((character, id) => [character, id]));
    const [ids, unknownCharacters] = [new Int32Array(text.length), new Set<string>()];
    let count = 0;
    for (const character of text) {
      const id = idOf.get(character);
      if (id === undefined) unknownCharacters.add(character);
      else ids[count++] = id;
    }
    this.ids = ids.subarray(0, count);
    this.sha256 = createHash('sha256').update(text).digest('hex');
    this.unknownCharacters = [...unknownCharacters];
  }

  /** Control characters, which a terminal would obey, are shown as U+FFFD. */
  decode(ids: readonly number[]): string {
    return ids
      .map((id) => this.alphabet[id])
      .join('')
      .replace(/[^\P{Cc}\n\t]/gu, '\uFFFD');
  }
}
