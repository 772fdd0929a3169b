// A device's properties and memory statistics, and waiting for it.
import type { DeviceInfo, MemoryStats } from '../backend/addon-types';
import {
  canonical,
  runtimeOf,
  startedRuntimes,
  type Device,
  type Runtime,
} from '../backend/device';
import { expect, KINDS } from '../core/checks';
import { mode } from '../core/mode';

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
