// Small messages among all the ranks, through the host.
import { job } from '../backend/world/world';
import { temporaries } from '../core/scope';
import { allGather } from '../ops/collectives';
import { tensor } from '../ops/host/data';

/** What each rank passed, one after another. It returns once all have called it. */
export function exchange(values: Int32Array): Int32Array {
  const { world } = job;
  if (!world || world.size === 1) return values;
  const ranks = [...Array(world.size).keys()];
  return temporaries(
    () =>
      allGather({ x: tensor(values, { device: world.device }), ranks }).dataSync() as Int32Array,
  );
}

const TEXT_BYTES = 512;

/** Each rank's text, cut to 512 bytes. */
export function exchangeText(text: string): string[] {
  const own = new Int32Array(TEXT_BYTES / Int32Array.BYTES_PER_ELEMENT);
  Buffer.from(own.buffer).write(text);
  const all = Buffer.from(exchange(own).buffer);
  return Array.from({ length: all.length / TEXT_BYTES }, (_, rank) =>
    all.toString('utf8', rank * TEXT_BYTES, (rank + 1) * TEXT_BYTES).replace(/\0+$/, ''),
  );
}
