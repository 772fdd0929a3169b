// How a fused kernel's threads cover its [rows, columns].
import type { Group } from './group';

/** As in native/gpu: kWide, kWarpSize and kMaxThreads. */
export const LANES = 8;
const WARP = 32;
export const MAX_THREADS = 512;
/** The longest row that can be reduced along, since it must fit one block's registers. */
export const MAX_COLUMNS = LANES * MAX_THREADS;

const USUAL_THREADS = 256;
const MAX_GRID_Y = 65535;
/** Of one multiprocessor, on every chip since Turing. */
const REGISTERS = 65536;
const RESIDENT_THREADS = 1024;

export interface Geometry {
  readonly grid: readonly [x: number, y: number];
  readonly block: readonly [x: number, y: number];
}

export function geometryOf(group: Group, processors: number, registers: number): Geometry {
  const { rows, columns } = group;
  const needed = Math.ceil(columns / LANES);
  const team = needed < WARP ? 2 ** Math.ceil(Math.log2(needed)) : Math.ceil(needed / WARP) * WARP;
  const x = team <= MAX_THREADS ? team : USUAL_THREADS;
  const y = Math.max(Math.floor(USUAL_THREADS / x), 1);
  const across = Math.ceil(needed / x);
  let down = Math.min(Math.ceil(rows / y), MAX_GRID_Y);
  if (group.sums.length > 0) {
    // Each block leaves a row of partial sums, so there are only as many as run at once.
    const threads = Math.min(REGISTERS / (Math.ceil(registers / 8) * 8), RESIDENT_THREADS);
    const resident = processors * Math.max(Math.floor(threads / (x * y)), 1);
    down = Math.min(down, Math.max(Math.floor(resident / across), 1));
  }
  return { grid: [across, down], block: [x, y] };
}
