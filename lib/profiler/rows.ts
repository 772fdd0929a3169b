// A timeline's sums, by op and by range.
import type { Device } from '../backend/device';
import { KINDS, oneOf, readOptions } from '../core/checks';
import type { OpEvent, Span, Timeline } from './session';

export interface ProfileOptions {
  /** `'deviceMs'` by default. Numbers sort from the largest. */
  sortBy?: 'deviceMs' | 'hostMs' | 'calls' | 'name';
  /** Gives an op a row for each set of input shapes and dtypes. */
  groupByShape?: boolean;
  /** The most ops to list. Ranges are always listed. */
  limit?: number;
}

export interface ProfileRow {
  /** A range is a `recordFunction`, and counts the ops inside it again. */
  kind: 'op' | 'range';
  name: string;
  /** An op's. */
  device?: Device;
  /** An op's, with `groupByShape`: such as `float32[2, 3]`. */
  inputs?: readonly string[];
  calls: number;
  /**
   * For an op, the time taken to queue its kernels, which on the CPU includes running them. For a
   * range, all the time inside it, including argument checks, allocation and autograd.
   */
  hostMs: number;
  /** The time between two events on the device's stream, one on each side of the op. */
  deviceMs: number;
  /**
   * The part of `deviceMs` during which the host was still queueing the op. If it is most of
   * `deviceMs`, the GPU is waiting for the host, and the kernel is faster than it looks.
   */
  waitMs: number;
  /** `deviceMs` over that of all ops, from 0 to 1. */
  share: number;
}

const OPTIONS = {
  sortBy: oneOf('deviceMs', 'hostMs', 'calls', 'name'),
  groupByShape: KINDS.boolean,
  limit: KINDS.size,
};

const lengthOf = ({ start, end }: Span): number => end - start;

function waitOf({ device, onHost, onDevice }: OpEvent): number {
  if (device === 'cpu') return 0;
  return Math.max(Math.min(onHost.end, onDevice.end) - onDevice.start, 0);
}

export function deviceTimeOf(ops: readonly OpEvent[]): number {
  return ops.reduce((sum, { onDevice }) => sum + lengthOf(onDevice), 0);
}

/** The ops, and then the ranges. */
export function rowsOf(where: string, timeline: Timeline, options: unknown): ProfileRow[] {
  const { sortBy = 'deviceMs', groupByShape, limit } = readOptions(where, options, OPTIONS);
  const rows = new Map<string, ProfileRow>();
  const count = (
    heading: Pick<ProfileRow, 'kind' | 'name' | 'device' | 'inputs'>,
    onHost: Span,
    ops: readonly OpEvent[],
  ): void => {
    const key = JSON.stringify(heading);
    const row = rows.get(key) ?? {
      ...heading,
      calls: 0,
      hostMs: 0,
      deviceMs: 0,
      waitMs: 0,
      share: 0,
    };
    rows.set(key, row);
    row.calls += 1;
    row.hostMs += lengthOf(onHost);
    row.deviceMs += deviceTimeOf(ops);
    for (const op of ops) row.waitMs += waitOf(op);
  };
  for (const op of timeline.ops) {
    const { name, device, inputs } = op;
    count({ kind: 'op', name, device, ...(groupByShape && { inputs: [...inputs] }) }, op.onHost, [
      op,
    ]);
  }
  for (const { name, onHost, ops } of timeline.ranges) count({ kind: 'range', name }, onHost, ops);

  const total = deviceTimeOf(timeline.ops);
  for (const row of rows.values()) row.share = total && row.deviceMs / total;
  const sorted = [...rows.values()].sort((a, b) =>
    sortBy === 'name' ? a.name.localeCompare(b.name, 'en') : b[sortBy] - a[sortBy],
  );
  return [
    ...sorted.filter(({ kind }) => kind === 'op').slice(0, limit),
    ...sorted.filter(({ kind }) => kind === 'range'),
  ];
}
