// A user's GPU source, as a native launch.
import { targetOf } from '../backend/code';
import { generatedLaunch, type KernelCall, type Parameter } from '../backend/generated-launch';
import type { Device } from '../backend/device';
import { badArgument } from '../backend/errors';
import { Storage } from '../backend/storage';
import type { View } from '../backend/view';
import { check, expect, KINDS, numberThat, type Check } from '../core/checks';
import { listOf } from '../core/dispatch/arguments';
import type { Arguments, Launcher } from '../core/dispatch/registry';
import { countOf } from '../core/shape';
import {
  expectFields,
  type AnySourceKernel,
  type KernelLaunch,
  type KernelTensor,
} from './definition';
import { compileKernel, type CompiledKernel, type ParameterType } from './signature';

function sizesUpTo(least: number, most: readonly number[]): Check<unknown> {
  return check(`x or [x, y, z]: whole numbers from ${least} to [${most.join(', ')}]`, (value) => {
    const sizes = listOf(value);
    return (
      KINDS.ints.test(sizes) &&
      sizes.length > 0 &&
      sizes.every((size, i) => size >= least && size <= most[i])
    );
  });
}

const LAUNCH = {
  grid: sizesUpTo(0, [2 ** 31 - 1, 65535, 65535]),
  block: sizesUpTo(1, [1024, 1024, 64]),
  args: check('an array', Array.isArray),
};

function parameterOf(
  where: string,
  place: number,
  type: ParameterType,
  value: unknown,
  views: ReadonlyMap<unknown, View>,
): Parameter {
  const name = `args[${place}], for the kernel's ${type.name},`;
  if (type.kind === 'pointer') {
    const view = views.get(value);
    if (!view && value !== null)
      throw badArgument(where, name, 'one of the tensors that launch was given, or null', value);
    if (view && type.dtype && view.dtype !== type.dtype)
      throw badArgument(where, name, `a ${type.dtype} tensor`, view.dtype, 'DTYPE_MISMATCH');
    return ['pointer', view];
  }
  if (type.kind === 'bool') return ['bool', Number(expect(where, name, value, KINDS.boolean))];
  const { range } = type;
  const kind = range
    ? numberThat(
        `a whole number from ${range[0]} to ${range[1]}`,
        (n) => Number.isInteger(n) && n >= range[0] && n <= range[1],
      )
    : KINDS.number;
  return [type.kind, expect(where, name, value, kind)];
}

/** Calls the user's `launch`, and checks what it returns against the kernel's real parameters. */
export function planLaunch(
  op: string,
  kernel: AnySourceKernel,
  types: readonly ParameterType[],
  args: Arguments,
  out: View | readonly View[],
): Omit<KernelCall, 'kernel'> {
  const views = new Map<KernelTensor, View>();
  // A graph has views and no tensors, so eager mode shows no more than a view either.
  const show = (value: unknown): unknown => {
    if (Array.isArray(value)) return value.map(show);
    if (!((value as Partial<View> | undefined)?.storage instanceof Storage)) return value;
    const { shape, strides, dtype } = value as View;
    const shown = { shape, strides, dtype, ndim: shape.length, numel: () => countOf(shape) };
    views.set(shown, value as View);
    return shown;
  };
  const shownArgs = Object.fromEntries(
    Object.entries(args).map(([name, value]) => [name, show(value)]),
  );
  const plan: KernelLaunch = kernel.launch(shownArgs, show(out));

  const where = `${op}'s launch`;
  expectFields(where, 'result', plan, LAUNCH, { sharedBytes: KINDS.size });
  if (plan.args.length !== types.length) {
    const signature = `${kernel.entry}(${types.map(({ name }) => name).join(', ')})`;
    throw badArgument(
      where,
      'the number of args',
      `${types.length}, for ${signature}`,
      plan.args.length,
    );
  }
  return {
    grid: listOf(plan.grid),
    block: listOf(plan.block),
    sharedBytes: plan.sharedBytes,
    parameters: types.map((type, i) => parameterOf(where, i, type, plan.args[i], views)),
  };
}

/** The source is compiled at its first use on a device. */
export function sourceLauncher(op: string, kernel: AnySourceKernel): Launcher {
  const compiled = new Map<Device, CompiledKernel>();
  return (args, out, device) => {
    const code = compiled.get(device) ?? compileKernel(op, kernel, targetOf(device));
    compiled.set(device, code);
    const plan = planLaunch(op, kernel, code.parameters, args, out);
    return generatedLaunch({ ...plan, kernel: code.module.kernels(device, [code.symbol])[0] });
  };
}
