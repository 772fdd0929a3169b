// Which family of kernels runs attention on a device.
import { backendOf, canonical, runtimeOf, type Device } from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { ENUMS } from '../backend/kernels/enums';
import { expect, KINDS, oneOf } from '../core/checks';
import { mode, setInEveryMode } from '../core/mode';

export const PATHS = ENUMS.AttentionPath;
/**
 * A family of attention kernels.
 *
 * | path | for |
 * | --- | --- |
 * | `sm90` | H100 and H200; its float32 runs on the portable kernels |
 * | `portable-sm80` | A100, and other chips with 163 KB of shared memory |
 * | `portable-sm86` | sm_86, sm_89 and later chips with 99 KB |
 * | `portable-sm75` | T4 and other Turing chips |
 * | `portable-mfma` | AMD's MI200, MI300 and MI350 |
 * | `cpu` | x86-64 and arm64 |
 */
export type AttentionPath = (typeof PATHS)[number];

const SETTING = oneOf(
  'auto',
  'sm90',
  'portable',
  'portable-sm80',
  'portable-sm86',
  'portable-sm75',
  'portable-mfma',
);
export type PathSetting = 'auto' | 'portable' | Exclude<AttentionPath, 'cpu'>;

let setting: PathSetting = 'auto';

/** The paths that a device can run, fastest first. */
export function attentionPaths(device: Device = 'cpu'): AttentionPath[] {
  const backend = backendOf(expect('attentionPaths', 'device', device, KINDS.device));
  if (backend === 'cpu' || backend === 'meta') return ['cpu'];
  const { architecture } = runtimeOf(canonical(device)).info;
  if (backend === 'hip') return ['portable-mfma'];
  const capability = Number(architecture.slice('sm_'.length));
  const runs: Record<AttentionPath, boolean> = {
    cpu: false,
    sm90: capability === 90,
    // These chips give a block 163 KB of shared memory or more; the others since Ampere, 99.
    'portable-sm80': [80, 87, 90].includes(capability) || (capability >= 100 && capability < 120),
    'portable-sm86': capability >= 80,
    'portable-sm75': capability === 75 || capability === 90,
    'portable-mfma': false,
  };
  return PATHS.filter((path) => runs[path]);
}

/**
 * Forces the kernels that GPUs use, for testing and measuring. `'portable'` picks the fastest
 * portable path, and `'auto'` restores the default. A path that the GPU cannot run is an error.
 */
export function setAttentionPath(path: PathSetting): void {
  setting = expect('setAttentionPath', 'path', path, SETTING);
  chosen.clear();
  setInEveryMode({ revision: mode.revision + 1 });
}

const chosen = new Map<Device, AttentionPath>();

function choose(device: Device): AttentionPath {
  const available = attentionPaths(device);
  const path = available.find(
    (name) => name === 'cpu' || setting === 'auto' || name.startsWith(setting),
  );
  if (path) return path;
  const { name, architecture } = runtimeOf(device).info;
  const reason =
    available.length > 0
      ? `does not run the path '${setting}'. It runs ${available.join(', ')}`
      : 'is older than Turing (sm_75), which is the least';
  throw new FlashtraceError('NOT_SUPPORTED', `attention: the ${name} (${architecture}) ${reason}`);
}

export function pathFor(device: Device): AttentionPath {
  mode.tracer?.settings.set('the attention path', setting);
  const path = chosen.get(device) ?? choose(device);
  chosen.set(device, path);
  return path;
}
