// A fused kernel's launch, in which its threads cover [rows, columns], and those that finish its sums.
import type { Module } from '../backend/code';
import { backendOf, runtimeOf, type Device } from '../backend/device';
import { generatedLaunch, type Parameter } from '../backend/generated-launch';
import type { Launch } from '../backend/kernels/launch';
import type { View } from '../backend/view';
import { countOf, newView } from '../core/shape';
import { ENTRIES, MAX_COLUMNS, type RowKernel } from './emit-rows';
import { batchesOf } from './rows';

/** In a block that has several teams. */
const USUAL_ELEMENTS = 2048;
const MAX_GRID_Y = 65535;
/** A kernel that starts early takes every free place, so a grid that would leave some is spread unevenly. */
const RESIDENT_THREADS = 2048;

/** kWarpSize, and a multiprocessor's registers: on every chip since Turing, and on CDNA 2 and 3. */
const CHIPS = {
  cuda: { warp: 32, registerFile: 65536 },
  hip: { warp: 64, registerFile: 131072 },
};

interface Geometry {
  /** As `Walk` in native/gpu/fused.cuh takes it. The second is how many blocks go down a batch. */
  readonly grid: readonly number[];
  readonly block: readonly [x: number, y: number];
}

function geometryOf(code: RowKernel, device: Device, registers: number): Geometry {
  const [{ shape }, { sums, hasPasses }] = [code.expression, code];
  const { warp, registerFile } = CHIPS[backendOf(device) as keyof typeof CHIPS];
  const batches = batchesOf(sums);
  const rows = countOf(shape.slice(0, -1)) / batches;
  const needed = Math.ceil(shape[shape.length - 1] / code.lanes);
  const [usual, largest] = [USUAL_ELEMENTS / code.lanes, MAX_COLUMNS / code.lanes];
  const team = needed < warp ? 2 ** Math.ceil(Math.log2(needed)) : Math.ceil(needed / warp) * warp;
  const x = team <= largest || hasPasses ? Math.min(team, largest) : usual;
  // A short batch is better summed by few teams.
  const most = batches > 1 ? 2 ** Math.floor(Math.log2(rows / 4)) : Infinity;
  const y = Math.max(Math.min(Math.floor(usual / x), most), warp / x, 1);
  const across = hasPasses ? 1 : Math.ceil(needed / x);
  let down = Math.min(Math.ceil(rows / y), MAX_GRID_Y);
  if (sums.length > 0) {
    // Each block leaves a row of partial sums, so there are only as many as run at once.
    const threads = Math.min(registerFile / (Math.ceil(registers / 8) * 8), RESIDENT_THREADS);
    const resident = runtimeOf(device).info.processors * Math.max(Math.floor(threads / (x * y)), 1);
    down = Math.min(down, Math.max(Math.floor(resident / across / batches), 1));
  }
  return { grid: batches > 1 ? [batches, down, across] : [across, down], block: [x, y] };
}

/** `module` is what the code's source compiled to. The `partials` are new, and have no memory yet. */
export function rowLaunches(
  code: RowKernel,
  module: Module,
  device: Device,
): { launches: Launch[]; partials: View[] } {
  const [dense, strided] = module.kernels(device, ENTRIES);
  const kernel = code.isDense ? dense : strided;
  const { grid, block } = geometryOf(code, device, kernel.registers);
  const [columns, bands] = [code.expression.shape.at(-1) as number, batchesOf(code.sums) * grid[1]];

  const [parameters, partials, finishes] = [
    [...code.parameters.values],
    [] as View[],
    [] as Launch[],
  ];
  for (const { of, out, batches, scale } of code.sums) {
    const shape = of === 'all' ? [1, countOf(grid), 1] : [batches, bands / batches, columns];
    const isWhole = of === 'columns' && shape[1] === 1;
    let x: View | undefined;
    if (!isWhole) {
      x = newView(device, shape, 'float32');
      partials.push(x);
      finishes.push({ kernel: 'Reduce', kind: 'sum', x, out, scale });
    }
    const rest: Parameter[] = [
      ['widePointer', isWhole ? out : undefined],
      ['int32', Number(isWhole)],
      ['float32', scale],
    ];
    parameters.push(['widePointer', x], ...(of === 'columns' ? rest : []));
  }
  const call = {
    kernel,
    unaligned: strided,
    grid,
    block,
    parameters,
    startsEarly: true,
  };
  return { launches: [generatedLaunch(call), ...finishes], partials };
}
