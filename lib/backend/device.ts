import { addonFor, type BackendName } from './addon';
import type { Addon, DeviceInfo } from './addon-types';
import { FlashtraceError } from './errors';

/** `'cuda'` and `'hip'` mean device 0, and a tensor's `device` then reads `'cuda:0'` or `'hip:0'`. */
export type Device = 'cpu' | 'meta' | 'cuda' | 'hip' | `cuda:${number}` | `hip:${number}`;

export function isDevice(value: unknown): value is Device {
  return typeof value === 'string' && /^(cpu|meta|(cuda|hip)(:(0|[1-9]\d{0,3}))?)$/.test(value);
}

export function canonical(device: Device): Device {
  return device === 'cuda' || device === 'hip' ? `${device}:0` : device;
}

export function backendOf(device: Device): BackendName | 'meta' {
  return device.split(':')[0] as BackendName | 'meta';
}

/** A device that has been started. */
export interface Runtime {
  readonly addon: Addon;
  readonly ordinal: number;
  readonly info: DeviceInfo;
}

const runtimes = new Map<Device, Runtime>();
let isBatchInvariant = false;

/** Starts a canonical device at first use. */
export function runtimeOf(device: Device): Runtime {
  let runtime = runtimes.get(device);
  if (runtime) return runtime;
  const backend = backendOf(device);
  if (backend === 'meta') {
    throw new FlashtraceError(
      'DEVICE_MISMATCH',
      "the 'meta' device has shapes and no data: use 'cpu' or a GPU",
    );
  }
  const addon = addonFor(backend);
  const ordinal = Number(device.split(':')[1] ?? 0);
  const count = addon.deviceCount();
  if (ordinal >= count) {
    throw new FlashtraceError(
      'NO_DEVICE',
      `there is no '${device}': the last one here is '${backend}:${count - 1}'`,
    );
  }
  runtime = { addon, ordinal, info: addon.deviceInfo(ordinal) };
  addon.setBatchInvariant(ordinal, isBatchInvariant);
  runtimes.set(device, runtime);
  return runtime;
}

export function startedRuntimes(): Iterable<Runtime> {
  return runtimes.values();
}

/** For every device, started or not. */
export function chooseInvariantKernels(enabled: boolean): void {
  isBatchInvariant = enabled;
  for (const { addon, ordinal } of runtimes.values()) addon.setBatchInvariant(ordinal, enabled);
}
