// Reads ranges of a file in order, with the next few already under way on other threads.
import { backendOf, canonical, runtimeOf, type Device } from '../backend/device';
import { CHUNK_BYTES, type Input } from './files';

/** As many as Node's pool has threads, by default. */
const AHEAD = 4;

/** For less than this, pinning the buffers takes longer than it saves. */
const LEAST_PINNED_BYTES = 1 << 27;

export interface Range {
  readonly begin: number;
  readonly end: number;
}

/**
 * The ranges, cut into pieces of `CHUNK_BYTES`. A piece's bytes last until the next is asked for.
 * Those that are bound for a GPU are read into memory that it can fetch them from by itself.
 */
export async function* piecesOf(
  file: Input,
  ranges: readonly Range[],
  device: Device = 'cpu',
): AsyncGenerator<Uint8Array, void> {
  const total = ranges.reduce((sum, { begin, end }) => sum + end - begin, 0);
  const isGpu = device !== 'meta' && backendOf(device) !== 'cpu';
  const gpu = isGpu && total >= LEAST_PINNED_BYTES ? runtimeOf(canonical(device)) : undefined;
  const newBuffer = (): Uint8Array =>
    new Uint8Array(
      gpu?.addon.allocatePinned(gpu.ordinal, CHUNK_BYTES) ??
        new ArrayBuffer(Math.min(file.size, CHUNK_BYTES)),
    );
  const buffers: Uint8Array[] = [];
  const reads: Promise<Uint8Array>[] = [];
  let count = 0;
  for (const { begin, end } of ranges) {
    for (let at = begin; at < end; at += CHUNK_BYTES) {
      if (reads.length > AHEAD) yield await (reads.shift() as Promise<Uint8Array>);
      gpu?.addon.synchronize(gpu.ordinal);
      const buffer = (buffers[count++ % (AHEAD + 1)] ??= newBuffer());
      const read = file.read(at, buffer.subarray(0, end - at));
      // Its failure is thrown in its turn, if that comes.
      read.catch(() => undefined);
      reads.push(read);
    }
  }
  while (reads.length > 0) yield await (reads.shift() as Promise<Uint8Array>);
}
