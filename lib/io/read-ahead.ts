// Reads ranges of a file in order, with the next few already under way on other threads.
import { CHUNK_BYTES, type Input } from './files';

/** As many as Node's pool has threads, by default. */
const AHEAD = 4;

export interface Range {
  readonly begin: number;
  readonly end: number;
}

/** The ranges, cut into pieces of `CHUNK_BYTES`. A piece's bytes last until the next is asked for. */
export async function* piecesOf(
  file: Input,
  ranges: readonly Range[],
): AsyncGenerator<Uint8Array, void> {
  const buffers: Uint8Array[] = [];
  const reads: Promise<Uint8Array>[] = [];
  let count = 0;
  for (const { begin, end } of ranges) {
    for (let at = begin; at < end; at += CHUNK_BYTES) {
      if (reads.length > AHEAD) yield await (reads.shift() as Promise<Uint8Array>);
      const buffer = (buffers[count++ % (AHEAD + 1)] ??= new Uint8Array(
        Math.min(file.size, CHUNK_BYTES),
      ));
      const read = file.read(at, buffer.subarray(0, end - at));
      // Its failure is thrown in its turn, if that comes.
      read.catch(() => undefined);
      reads.push(read);
    }
  }
  while (reads.length > 0) yield await (reads.shift() as Promise<Uint8Array>);
}
