import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { attentionForward } from '../attention/op';
import { attentionPaths, PATHS, type AttentionPath } from '../attention/paths';
import { addonFor, ROOT, type BackendName } from '../backend/addon';
import type { DeviceInfo } from '../backend/addon-types';
import { runtimeOf, type Device } from '../backend/device';
import { breakGraph } from '../core/mode';
import { obstacleTo } from '../ops/best-device';
import { zeros } from '../ops/creation';
import { failureOf, finding, type Finding } from './finding';
import { librariesOf, mpiShim, type LibraryReport } from './libraries';

export interface DeviceReport extends DeviceInfo {
  readonly device: Device;
}

export interface PathReport extends Finding {
  /** Where it ran. */
  readonly devices: readonly Device[];
}

/** It is available if one of its devices starts. */
export interface BackendReport extends Finding {
  readonly devices: readonly DeviceReport[];
  /** A GPU's driver is the first. There are none if the addon does not load. */
  readonly libraries: readonly LibraryReport[];
  readonly attentionPaths: readonly PathReport[];
  readonly notes: readonly string[];
}

export interface Info {
  readonly versions: { readonly flashtrace: string; readonly node: string };
  /** Such as `linux-x64`. */
  readonly platform: string;
  readonly backends: readonly BackendReport[];
}

const NOTES: Record<BackendName, readonly string[]> = {
  cpu: [],
  cuda: [],
  hip: ['The HIP backend has not run on AMD hardware.'],
};

function backendFor(path: AttentionPath): BackendName {
  if (path === 'cpu') return 'cpu';
  return /sm\d+$/.test(path) ? 'cuda' : 'hip';
}

/** It is run, since a build may have left out the code for a chip. */
function obstacleToPath(
  path: AttentionPath,
  { device, architecture }: DeviceReport,
): string | undefined {
  if (!attentionPaths(device).includes(path)) return `it is not for ${architecture} chips`;
  return obstacleTo(device, () => {
    const x = zeros([1, 128, 1, 64], { dtype: 'float16', device });
    attentionForward({ q: x, k: x, v: x, path });
  })?.message;
}

function reportPath(path: AttentionPath, devices: readonly DeviceReport[]): PathReport {
  const reasons = devices.map((device) => obstacleToPath(path, device));
  const working = devices.filter((_, i) => reasons[i] === undefined).map(({ device }) => device);
  const reason = reasons[0] ?? `no ${backendFor(path)} device works`;
  return { ...finding(path, working.length > 0 ? undefined : reason), devices: working };
}

/** The devices that start, and why the others do not. */
function survey(backend: BackendName): { devices: DeviceReport[]; failures: string[] } {
  const devices: DeviceReport[] = [];
  let count = 0;
  const failures = [failureOf(() => (count = addonFor(backend).deviceCount()))];
  for (let ordinal = 0; ordinal < count; ordinal++) {
    const device: Device = backend === 'cpu' ? backend : `${backend}:${ordinal}`;
    const failure = failureOf(() => devices.push({ device, ...runtimeOf(device).info }));
    failures.push(failure && `${device}: ${failure}`);
  }
  return { devices, failures: failures.filter((failure) => failure !== undefined) };
}

function reportLibraries(backend: BackendName, device: Device | undefined): LibraryReport[] {
  if (failureOf(() => addonFor(backend))) return [];
  return backend === 'cpu' ? [mpiShim()] : librariesOf(backend, device);
}

function reportBackend(backend: BackendName): BackendReport {
  const { devices, failures } = survey(backend);
  const reason = devices.length > 0 ? undefined : (failures.shift() ?? 'there is no device');
  return {
    ...finding(backend, reason),
    devices,
    libraries: reportLibraries(backend, devices.at(0)?.device),
    attentionPaths: PATHS.filter((path) => backendFor(path) === backend).map((path) =>
      reportPath(path, devices),
    ),
    notes: [...NOTES[backend], ...failures],
  };
}

/**
 * Reports what works on this machine, as plain data. It starts every device, and tries each library
 * and attention path. Whatever is not `available` has a `reason`. `flashtrace info --json` prints
 * the same, and exits with 1 only if attention does not run on the CPU.
 */
export function info(): Info {
  breakGraph('info');
  const { version } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8')) as {
    version: string;
  };
  return {
    versions: { flashtrace: version, node: process.versions.node },
    platform: `${process.platform}-${process.arch}`,
    backends: (['cpu', 'cuda', 'hip'] as const).map(reportBackend),
  };
}
