// Lays examples end to end in one row. Segment ids keep each from attending to another.
import * as ft from '../..';
import type { ForwardOptions } from '../model';
import { tokensIn, type Item } from './dataset';
import { IGNORED } from './examples';

export interface Packed {
  readonly ids: ft.Tensor;
  readonly options: ForwardOptions;
  /** `[count]`: the tokens that are learned, which alone get logits. Padding is IGNORED. */
  readonly targets: ft.Tensor;
  /** `[count]`: the sequence that each target is from. */
  readonly owners: ft.Tensor;
}

/**
 * Each new shape costs a trace, which takes as long as many steps. So a length is rounded up to an
 * eighth of a micro-batch's `capacity`, or where it is short or far longer, to a share of itself.
 */
function paddedLength(length: number, capacity: number): number {
  const power = 2 ** Math.floor(Math.log2(length));
  const unit = Math.ceil(Math.max(Math.min(capacity / 8, power / 2), power / 8, 16));
  return Math.ceil(length / unit) * unit;
}

/** Fills groups of up to `tokens`, longest first. A longer example is a group by itself. */
export function groupsOf(items: readonly Item[], tokens: number): Item[][] {
  const groups: { items: Item[]; room: number }[] = [];
  for (const item of items.toSorted((a, b) => tokensIn(b.example) - tokensIn(a.example))) {
    const size = tokensIn(item.example);
    const group =
      groups.find(({ room }) => room >= size) ??
      groups[groups.push({ items: [], room: tokens }) - 1];
    group.items.push(item);
    group.room -= size;
  }
  return groups.map((group) => group.items);
}

/** The padding is a segment of its own. */
function joined(
  rows: readonly Int32Array[],
  device: ft.Device,
  capacity: number,
): Record<'ids' | 'segmentIds' | 'positions' | 'lengths', ft.Tensor> {
  const length = paddedLength(
    rows.reduce((sum, row) => sum + row.length, 0),
    capacity,
  );
  const [ids, segmentIds, positions, lengths] = [0, rows.length, 0, 1].map((padding) =>
    new Int32Array(length).fill(padding),
  );
  let at = 0;
  rows.forEach((row, segment) => {
    ids.set(row, at);
    segmentIds.fill(segment, at, at + row.length);
    lengths.fill(row.length + 1, at, at + row.length);
    for (let i = 0; i < row.length; i++) positions[at++] = i;
  });
  const upload = (values: Int32Array): ft.Tensor =>
    ft.tensor(values, { shape: [1, length], device });
  return {
    ids: upload(ids),
    segmentIds: upload(segmentIds),
    positions: upload(positions),
    lengths: upload(lengths),
  };
}

export function pack(items: readonly Item[], device: ft.Device, capacity: number): Packed {
  const sequences = items.flatMap(({ example }) => example);
  const { ids, ...layout } = joined(
    sequences.map((sequence) => sequence.ids),
    device,
    capacity,
  );
  const learned = sequences
    .flatMap(({ targets }, owner) => Array.from(targets, (target) => ({ target, owner })))
    .flatMap(({ target, owner }, at) => (target === IGNORED ? [] : [{ target, owner, at }]));
  // In quarters of the row, so that each length goes with few counts of logits.
  const quarter = Math.ceil(ids.shape[1] / 4);
  const column = (name: 'target' | 'owner' | 'at', padding: number): ft.Tensor =>
    ft.tensor(
      Int32Array.from(
        { length: Math.max(Math.ceil(learned.length / quarter), 1) * quarter },
        (_, i) => learned.at(i)?.[name] ?? padding,
      ),
      { device },
    );
  const [logitsAt, targets, owners] = [
    column('at', 0),
    column('target', IGNORED),
    column('owner', -1),
  ];

  const sources = sequences.flatMap(({ source }) => (source ? [source] : []));
  if (sources.length === 0) return { ids, options: { ...layout, logitsAt }, targets, owners };
  const source = joined(sources, device, capacity);
  const options = {
    segmentIds: source.segmentIds,
    decoderIds: ids,
    decoderSegmentIds: layout.segmentIds,
    logitsAt,
  };
  return { ids: source.ids, options, targets, owners };
}
