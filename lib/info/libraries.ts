// The vendors' libraries. The addons search for them, so each is put to use and then looked up
// among the files that this process has mapped.
import { existsSync, readFileSync } from 'node:fs';
import { basename } from 'node:path';
import { addonFor, type BackendName } from '../backend/addon';
import type { Device } from '../backend/device';
import { whyAbsent } from '../backend/omitted';
import { hasShim, SHIM_REMEDY } from '../backend/world/mpi';
import { obstacleTo } from '../ops/best-device';
import { ones } from '../ops/creation';
import { failureOf, finding, type Finding } from './finding';

export interface LibraryReport extends Finding {
  readonly path?: string;
  readonly version?: string;
}

type Role = 'driver' | 'products' | 'compiler' | 'collectives';
type GpuBackend = Exclude<BackendName, 'cpu'>;

const LIBRARIES: Record<GpuBackend, Record<Role, readonly [name: string, file: string]>> = {
  cuda: {
    driver: ['NVIDIA driver', 'libcuda.so'],
    products: ['cuBLASLt', 'libcublasLt.so'],
    compiler: ['NVRTC', 'libnvrtc.so'],
    collectives: ['NCCL', 'libnccl.so'],
  },
  hip: {
    driver: ['HIP runtime', 'libamdhip64.so'],
    products: ['rocBLAS', 'librocblas.so'],
    compiler: ['hipRTC', 'libhiprtc.so'],
    collectives: ['RCCL', 'librccl.so'],
  },
};

const MAPS = '/proc/self/maps';

/** Links are resolved there, so a file's name has its full version. */
function mapped(file: string): { path?: string; version?: string } {
  const paths = existsSync(MAPS) ? readFileSync(MAPS, 'utf8').match(/\/.*/g) : null;
  const path = paths?.find((path) => basename(path).startsWith(file));
  if (path === undefined) return {};
  // One or two numbers are only the interface's version.
  const version = /\.so\.(\d+\.\d+\.[\d.]+|\d{3}\.\d+)$/.exec(path)?.[1];
  return version ? { path, version } : { path };
}

function multiply(device: Device): void {
  const square = ones([8, 8], { device });
  square.matmul(square);
}

/** The backend's addon must load. `device` is one that works, if any does. */
export function librariesOf(backend: GpuBackend, device: Device | undefined): LibraryReport[] {
  const addon = addonFor(backend);
  const reasons: Record<Role, string | undefined> = {
    driver: failureOf(() => addon.deviceCount()),
    products: device
      ? obstacleTo(device, () => multiply(device))?.message
      : failureOf(() => addon.openProducts()),
    compiler: failureOf(() => addon.compilerVersion()),
    collectives: failureOf(() => addon.openCollectives()),
  };
  return Object.entries(LIBRARIES[backend]).map(([role, [name, file]]) => ({
    ...finding(name, reasons[role as Role]),
    ...mapped(file),
  }));
}

/** It is not loaded, since that would bring MPI's own library into a process that is no rank. */
export function mpiShim(): LibraryReport {
  return finding('MPI shim', hasShim() ? undefined : `${whyAbsent('mpi')}. ${SHIM_REMEDY}`);
}
