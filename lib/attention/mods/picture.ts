// What a table of blocks looks like.
import type { Shape } from '../../backend/view';
import { BLOCK_KINDS } from './blocks';

const [EMPTY, FULL] = [BLOCK_KINDS.indexOf('empty'), BLOCK_KINDS.indexOf('full')];
/** Past this many on a side, a cell stands for several blocks. */
const MOST_CELLS = 32;

export function sparsityOf(kinds: ArrayLike<number>): number {
  const empty = Array.from(kinds).filter((kind) => kind === EMPTY).length;
  return (100 * empty) / Math.max(kinds.length, 1);
}

/** Of the first sequence and head. */
export function pictureOf(kinds: ArrayLike<number>, [, , rows, columns]: Shape): string {
  const step = Math.ceil(Math.max(rows, columns, 1) / MOST_CELLS);
  const cell = (top: number, left: number): string => {
    const found = new Set<number>();
    for (let row = top; row < Math.min(top + step, rows); row++) {
      for (let column = left; column < Math.min(left + step, columns); column++)
        found.add(kinds[row * columns + column]);
    }
    return found.size > 1 ? '░░' : found.has(FULL) ? '██' : found.has(EMPTY) ? '··' : '░░';
  };
  const starts = (count: number): number[] =>
    Array.from({ length: Math.ceil(count / step) }, (_, i) => i * step);
  const lines = starts(rows).map((top) => starts(columns).map((left) => cell(top, left)));
  return lines.map((line) => line.join('')).join('\n');
}
