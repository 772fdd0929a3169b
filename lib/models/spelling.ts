// How a vocabulary writes its tokens' bytes.
import { KINDS, listOf } from './checks';

export type Spelling = (token: string) => Uint8Array;

/** A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on. */
function byteLevel(): Spelling {
  const isPrintable = (byte: number): boolean =>
    (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
  const others = Array.from({ length: 256 }, (_, byte) => byte).filter(
    (byte) => !isPrintable(byte),
  );
  return (token) =>
    Uint8Array.from(token, (letter) => others[letter.charCodeAt(0) - 256] ?? letter.charCodeAt(0));
}

/** SentencePiece writes a space as U+2581, and a lone byte as `<0x0A>`. */
const sentencePiece: Spelling = (token) =>
  /^<0x[0-9A-F]{2}>$/.test(token)
    ? Buffer.from(token.slice(3, 5), 'hex')
    : Buffer.from(token.replaceAll('\u2581', ' '));

/** From the `decoder` of a tokenizer.json. */
export function spellingOf(decoder: unknown): Spelling {
  if (!KINDS.object.test(decoder)) return sentencePiece;
  const steps = listOf(KINDS.object).test(decoder.decoders) ? decoder.decoders : [decoder];
  return steps.some(({ type }) => type === 'ByteLevel') ? byteLevel() : sentencePiece;
}
