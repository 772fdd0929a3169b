// How a fused kernel's threads cover its [rows, columns].
import { backendOf, runtimeOf, type Device } from '../backend/device';
import { LANES, MAX_THREADS } from './emit-rows';

/** The longest row that can be reduced along, since it must fit one block's registers. */
export const MAX_COLUMNS = LANES * MAX_THREADS;

const USUAL_THREADS = 256;
const MAX_GRID_Y = 65535;
const RESIDENT_THREADS = 1024;

/** kWarpSize, and a multiprocessor's registers: on every chip since Turing, and on CDNA 2 and 3. */
const CHIPS = {
  cuda: { warp: 32, registerFile: 65536 },
  hip: { warp: 64, registerFile: 131072 },
};

export interface Geometry {
  readonly grid: readonly [x: number, y: number];
  readonly block: readonly [x: number, y: number];
}

/** What a fused kernel computes over. */
interface Extent {
  readonly rows: number;
  readonly columns: number;
  readonly sums: readonly unknown[];
}

export function geometryOf(group: Extent, device: Device, registers: number): Geometry {
  const { rows, columns } = group;
  const { warp, registerFile } = CHIPS[backendOf(device) as keyof typeof CHIPS];
  const needed = Math.ceil(columns / LANES);
  const team = needed < warp ? 2 ** Math.ceil(Math.log2(needed)) : Math.ceil(needed / warp) * warp;
  const x = team <= MAX_THREADS ? team : USUAL_THREADS;
  const y = Math.max(Math.floor(USUAL_THREADS / x), 1);
  const across = Math.ceil(needed / x);
  let down = Math.min(Math.ceil(rows / y), MAX_GRID_Y);
  if (group.sums.length > 0) {
    // Each block leaves a row of partial sums, so there are only as many as run at once.
    const threads = Math.min(registerFile / (Math.ceil(registers / 8) * 8), RESIDENT_THREADS);
    const resident = runtimeOf(device).info.processors * Math.max(Math.floor(threads / (x * y)), 1);
    down = Math.min(down, Math.max(Math.floor(resident / across), 1));
  }
  return { grid: [across, down], block: [x, y] };
}
