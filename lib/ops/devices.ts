import { existsSync } from 'node:fs';
import type { DeviceInfo, MemoryStats } from '../backend/addon';
import {
  canonical,
  runtimeOf,
  startedRuntimes,
  type Device,
  type Runtime,
} from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { expect, KINDS } from '../core/checks';
import { mode, untraced } from '../core/mode';
import { temporaries } from '../core/scope';
import { ones } from './creation';

function runtimeFor(where: string, device: Device): Runtime {
  return runtimeOf(canonical(expect(where, 'device', device, KINDS.device)));
}

export function deviceInfo(device: Device = 'cpu'): DeviceInfo {
  return { ...runtimeFor('deviceInfo', device).info };
}

export function memoryStats(device: Device = 'cpu'): MemoryStats {
  const { addon, ordinal } = runtimeFor('memoryStats', device);
  return addon.memoryStats(ordinal);
}

export function resetPeakMemoryStats(device: Device = 'cpu'): void {
  const { addon, ordinal } = runtimeFor('resetPeakMemoryStats', device);
  addon.resetPeak(ordinal);
}

/** Waits for one device, or for all in use, and throws what their kernels have reported. */
export function synchronize(device?: Device): void {
  (mode.mod ?? mode.tracer)?.hostRead('synchronize()');
  const runtimes = device === undefined ? startedRuntimes() : [runtimeFor('synchronize', device)];
  for (const { addon, ordinal } of runtimes) addon.synchronize(ordinal);
}

/** Why `work` does not run on `device`, or undefined if it does. */
export function obstacleTo(device: Device, work: () => void): FlashtraceError | undefined {
  try {
    untraced(() => temporaries(() => (work(), synchronize(device))));
    return undefined;
  } catch (error) {
    if (error instanceof FlashtraceError) return error;
    throw error;
  }
}

function probeMatmul(device: Device): void {
  const square = ones([8, 8], { device });
  square.matmul(square);
}

/** Each vendor's first GPU, the files that its driver makes, and the variable that hides it. */
const GPUS = [
  { device: 'cuda:0', files: ['/dev/nvidiactl', '/dev/dxg'], variable: 'CUDA_VISIBLE_DEVICES' },
  { device: 'hip:0', files: ['/dev/kfd'], variable: 'HIP_VISIBLE_DEVICES' },
] as const;

/** The first GPU that runs `work`. Else the CPU, and what stopped a GPU that is there and not hidden. */
export function deviceThatRuns(work: (gpu: Device) => void): {
  device: Device;
  obstacle?: FlashtraceError;
} {
  let obstacle: FlashtraceError | undefined;
  for (const { device, files, variable } of GPUS) {
    const error = obstacleTo(device, () => work(device));
    if (!error) return { device };
    if (files.some(existsSync) && process.env[variable] !== '') obstacle ??= error;
  }
  return { device: 'cpu', obstacle };
}

let best: Device | undefined;

/** A GPU where a matrix product runs on one, else `'cpu'`. It warns once of a GPU that does not work. */
export function bestDevice(): Device {
  if (best) return best;
  const { device, obstacle } = deviceThatRuns(probeMatmul);
  if (obstacle) {
    process.emitWarning(
      `Using the CPU, since the GPU does not work: ${obstacle.message}`,
      'FlashtraceWarning',
    );
  }
  return (best = device);
}
