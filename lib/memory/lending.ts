// A training step needs most memory between its passes, when its gradients hold nothing yet. So they lend
// their memory to the activations that are spent before they are written.
import { ALIGNMENT, peakOf, type LiveRange } from './packing';

/**
 * Chooses lenders for the ranges that are alive at the peak, and sets those ranges' offsets. The largest
 * go first, each to the lender with room that is needed soonest after it.
 */
export function lend<L extends LiveRange>(
  ranges: readonly L[],
  lenders: readonly L[],
  mayBorrow: (range: L, lender: L) => boolean,
): Map<L, L> {
  const peak = peakOf(ranges);
  const rooms = lenders
    .filter(({ first }) => first > peak)
    .sort((a, b) => a.first - b.first)
    .map((lender) => ({ lender, taken: 0 }));
  const loans = new Map<L, L>();
  const atPeak = ranges.filter(
    ({ first, last, bytes }) => first <= peak && peak <= last && bytes > 0,
  );
  for (const range of atPeak.sort((a, b) => b.bytes - a.bytes || b.last - a.last)) {
    const room = rooms.find(
      ({ lender, taken }) =>
        lender.first > range.last &&
        taken + range.bytes <= lender.bytes &&
        mayBorrow(range, lender),
    );
    if (!room) continue;
    range.offset = room.taken;
    room.taken += Math.ceil(range.bytes / ALIGNMENT) * ALIGNMENT;
    loans.set(range, room.lender);
  }
  return loans;
}
