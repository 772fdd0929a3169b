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

/** Whether the machine has one that the user has not hidden, working or not. WSL shows it as /dev/dxg. */
export function hasNvidiaGpu(): boolean {
  return ['/dev/nvidiactl', '/dev/dxg'].some(existsSync) && process.env.CUDA_VISIBLE_DEVICES !== '';
}

let best: Device | undefined;

/** A GPU where a matrix product runs on one, else `'cpu'`. It warns once of a GPU that does not work. */
export function bestDevice(): Device {
  if (best) return best;
  const gpu = 'cuda:0';
  const obstacle = obstacleTo(gpu, () => probeMatmul(gpu));
  if (obstacle && hasNvidiaGpu()) {
    process.emitWarning(
      `Using the CPU, since the GPU does not work: ${obstacle.message}`,
      'FlashtraceWarning',
    );
  }
  return (best = obstacle ? 'cpu' : gpu);
}
