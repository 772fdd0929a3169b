// Running an op's kernel on outputs that have been allocated.
import type { BackendName } from '../../backend/addon';
import { backendOf, type Device } from '../../backend/device';
import { FlashtraceError } from '../../backend/errors';
import type { Launch } from '../../backend/kernels/launch';
import { launch } from '../../backend/launch';
import type { View } from '../../backend/view';
import { mode, withMode } from '../mode';
import { temporaries } from '../scope';
import type { Tensor } from '../tensor';
import { listOf, tensorsOf } from './arguments';
import type { Arguments, Launcher, Op } from './registry';

export function runKernel(
  op: Op,
  args: Arguments,
  out: Tensor | readonly Tensor[],
  device: Device,
): void {
  // Built before the clock starts, since an idle GPU's time counts whatever it waits for.
  const launches = isNative(op, device) ? launchesOf(op, args, out, device) : undefined;
  const run = (): void =>
    launches ? launch(device, launches) : runTypeScriptKernel(op, args, out, device);
  if (!mode.timer) return run();
  mode.timer.time(
    { name: op.name, device, inputs: tensorsOf(args).map(({ tensor }) => tensor) },
    run,
  );
}

function launcherOf(op: Op, device: Device): Launcher | undefined {
  if (device === 'meta') return undefined;
  return op.launches ?? op.launchesOn?.[backendOf(device) as BackendName];
}

/** Whether the op is launches on this device, and not TypeScript. */
export function isNative(op: Op, device: Device): boolean {
  return launcherOf(op, device) !== undefined;
}

export function launchesOf(
  op: Op,
  args: Arguments,
  out: View | readonly View[],
  device: Device,
): readonly Launch[] {
  const launcher = launcherOf(op, device);
  if (!launcher) return [];
  // An empty tensor can have more empty rows than a kernel could walk through.
  if (!op.mutates && listOf(out).every(({ shape }) => shape.includes(0))) return [];
  return listOf(launcher(args, out, device));
}

export function runTypeScriptKernel(
  op: Op,
  args: Arguments,
  out: Tensor | readonly Tensor[],
  device: Device,
): void {
  const backend = backendOf(device);
  const kernel = backend === 'meta' ? undefined : op.kernels?.[backend];
  if (!kernel) throw new FlashtraceError('NOT_SUPPORTED', `${op.name} has no kernel for ${device}`);
  withMode({ grad: false, autocast: undefined, tape: undefined }, () =>
    temporaries(() => void kernel(args, out)),
  );
}
