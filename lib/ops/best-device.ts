// Choosing a device, by trying whether work runs on it.
import { existsSync } from 'node:fs';
import { addonFor } from '../backend/addon';
import { backendOf, type Device } from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { rankInfoOf } from '../backend/world/launcher';
import { job } from '../backend/world/world';
import { untraced } from '../core/mode';
import { temporaries } from '../core/scope';
import { ones } from './creation';
import { synchronize } from './devices';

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

/** Each vendor, the files that its driver makes, and the variable that hides it. */
const GPUS = [
  { backend: 'cuda', files: ['/dev/nvidiactl', '/dev/dxg'], variable: 'CUDA_VISIBLE_DEVICES' },
  { backend: 'hip', files: ['/dev/kfd'], variable: 'HIP_VISIBLE_DEVICES' },
] as const;

/** Each rank of a machine has its own, and starts no other, since that would take memory there. */
export function ownGpu(backend: 'cuda' | 'hip'): Device {
  if (job.world && backendOf(job.world.device) === backend) return job.world.device;
  const { localRank } = rankInfoOf(process.env);
  try {
    return `${backend}:${localRank && localRank % addonFor(backend).deviceCount()}`;
  } catch {
    return `${backend}:0`; // Its first use says what is wrong.
  }
}

/** This process's GPU, if it runs `work`. Else the CPU, and what stopped a GPU that is there and not hidden. */
export function deviceThatRuns(work: (gpu: Device) => void): {
  device: Device;
  obstacle?: FlashtraceError;
} {
  let obstacle: FlashtraceError | undefined;
  for (const { backend, files, variable } of GPUS) {
    const device = ownGpu(backend);
    const error = obstacleTo(device, () => work(device));
    if (!error) return { device };
    if (files.some(existsSync) && process.env[variable] !== '') obstacle ??= error;
  }
  return { device: 'cpu', obstacle };
}

let best: Device | undefined;

/**
 * A GPU where a matrix product runs on one, else `'cpu'`. Under a launcher it is this rank's own. It
 * warns once of a GPU that does not work.
 */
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
