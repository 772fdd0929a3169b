// The path of every op: check, prepare, meta, allocate, run or trace, record for autograd.
import type { BackendName } from '../backend/addon';
import { backendOf, canonical, type Device } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import { launch, type Launch } from '../backend/launch';
import { Storage } from '../backend/storage';
import { BYTES, FLOAT8, type View } from '../backend/view';
import { withoutSurplus } from './arity';
import { expect, expectRepresentable, isPlainObject, KINDS, type Check } from './checks';
import { refuseFloat8 } from './float8';
import { mode, withMode } from './mode';
import { recordHistory, type NamedTensor } from './record';
import { recording } from './recorder';
import {
  definitions,
  ops,
  type Arguments,
  type ArgumentsOf,
  type Each,
  type Launcher,
  type Op,
  type OpDefinition,
  type OpFunction,
  type Schema,
  type Spec,
} from './registry';
import { temporaries } from './scope';
import { denseStrides, spanOf } from './shape';
import { meshes } from './shards';
import { Tensor } from './tensor';

export function register<const S extends Schema, M extends Spec | readonly Spec[]>(
  definition: OpDefinition<S, M>,
): OpFunction<ArgumentsOf<S>, Each<M, Tensor>> {
  const { name, schema } = definition;
  if (name in ops) throw badArgument('defineOp', 'name', 'one that no op has yet', name);
  const parameters = Object.entries(schema).map(([parameter, kind]) => {
    if (typeof kind !== 'string') return { name: parameter, kind, optional: false };
    const known: Record<string, Check<unknown>> = KINDS;
    return { name: parameter, kind: known[kind.replace(/\?$/, '')], optional: kind.endsWith('?') };
  });
  const op = { ...definition, parameters } as unknown as Op;
  const call = (...all: unknown[]): unknown => {
    const isByName = isPlainObject(all[0]);
    const most = isByName ? 1 : parameters.length;
    const given = all.length > most ? withoutSurplus(name, most, all) : all;
    return dispatch(
      op,
      isByName
        ? (given[0] as Arguments)
        : Object.fromEntries(parameters.map((p, i) => [p.name, given[i]])),
    );
  };
  Object.defineProperties(call, { name: { value: name }, schema: { value: schema } });
  Object.defineProperty(ops, name, { value: call, enumerable: true });
  definitions.set(call, op);
  return call as OpFunction<ArgumentsOf<S>, Each<M, Tensor>>;
}

function dispatch(op: Op, given: Arguments): Tensor | Tensor[] {
  const args = checked(op, given);
  if (mode.mod) return mode.mod.apply(op, args);
  const sharded = meshes.exist && tensorsOf(args).find(({ tensor }) => tensor.sharding);
  if (sharded) return dispatchSharded(op, args, sharded);
  const { prepare } = op;
  return prepare
    ? temporaries(() => execute(op, { ...args, ...prepare(args) }))
    : execute(op, args);
}

function dispatchSharded(op: Op, args: Arguments, { name, tensor }: NamedTensor) {
  const { sharding } = op;
  if (sharding) return temporaries(() => sharding(args, op));
  throw new FlashtraceError(
    'NOT_SUPPORTED',
    `${op.name} has no sharding rule, and ${name} is a ${tensor.summary()}. Make it whole with markSharding, or pass distributed.shardOf() of it`,
  );
}

function expectNoFloat8(where: string, name: string, value: unknown, kind: Check<unknown>): void {
  if (value instanceof Tensor || (kind === KINDS.dtype && value === FLOAT8))
    refuseFloat8(where, name, value);
  else if (kind === KINDS.tensors)
    (value as Tensor[]).forEach((item, index) => refuseFloat8(where, `${name}[${index}]`, item));
}

/** A copy, since graphs and histories keep it. */
export function checked(op: Op, given: Arguments): Arguments {
  const args: Record<string, unknown> = {};
  for (const { name, kind, optional } of op.parameters) {
    const value = given[name];
    if (optional && (value === undefined || value === null)) continue;
    expect(op.name, name, value, kind);
    args[name] = Array.isArray(value) ? [...(value as unknown[])] : value;
    if (kind === KINDS.tensors)
      (value as Tensor[]).forEach((item, index) => item.expectUsable(op.name, `${name}[${index}]`));
    // A mod's scalars are never float8, whatever the op could store.
    if (name !== op.aliases && (mode.mod || !op.takesFloat8?.includes(name)))
      expectNoFloat8(op.name, name, value, kind);
  }
  for (const name in given) {
    if (given[name] === undefined || name in op.schema) continue;
    throw badArgument(
      op.name,
      'each argument',
      `one of ${Object.keys(op.schema).join(', ')}`,
      name,
    );
  }
  return args;
}

export function tensorsOf(args: Arguments): NamedTensor[] {
  const found: NamedTensor[] = [];
  for (const name in args) {
    const value = args[name];
    if (value instanceof Tensor) found.push({ name, tensor: value });
    else if (Array.isArray(value) && value[0] instanceof Tensor) {
      (value as Tensor[]).forEach((tensor, index) => found.push({ name, index, tensor }));
    }
  }
  return found;
}

/** The arguments, with each of `tensorsOf` them replaced. */
export function mapTensors(
  args: Arguments,
  replace: (input: NamedTensor, place: number) => Tensor,
): Arguments {
  const replaced: Record<string, unknown> = { ...args };
  tensorsOf(args).forEach((input, place) => {
    const { name, index } = input;
    const tensor = replace(input, place);
    replaced[name] =
      index === undefined ? tensor : (replaced[name] as Tensor[]).with(index, tensor);
  });
  return replaced;
}

export function commonDevice(op: Op, args: Arguments, inputs: readonly NamedTensor[]): Device {
  if (inputs.length === 0) return canonical(KINDS.device.test(args.device) ? args.device : 'cpu');
  const [first] = inputs;
  const { device } = first.tensor;
  for (const { name, tensor } of inputs) {
    if (tensor.device === device) continue;
    throw badArgument(
      op.name,
      name,
      `on ${device}, like ${first.name} (use to('${device}'))`,
      tensor,
      'DEVICE_MISMATCH',
    );
  }
  return device;
}

function makeOutput(op: Op, args: Arguments, spec: Spec, device: Device): Tensor {
  const { shape, dtype, strides = denseStrides(shape), offset = 0 } = spec;
  expectRepresentable(op.name, shape);
  if (op.aliases) {
    const base = args[op.aliases] as Tensor;
    const view = new Tensor({ storage: base.storage, offset, shape, strides, dtype });
    if (base.epoch === undefined) view.epoch = undefined;
    return view;
  }
  const bytes = spanOf(shape, strides) * BYTES[dtype];
  const home = spec.device ?? device;
  const storage = mode.tracer?.allocate(home, bytes) ?? new Storage(home, bytes).allocate();
  return new Tensor({ storage, offset: 0, shape, strides, dtype });
}

export function listOf<T>(value: T | readonly T[]): readonly T[] {
  return Array.isArray(value) ? (value as readonly T[]) : [value as T];
}

function execute(op: Op, args: Arguments): Tensor | Tensor[] {
  const inputs = tensorsOf(args);
  const device = commonDevice(op, args, inputs);
  const specs = op.meta(args);
  const outputs: Tensor[] = [];
  try {
    for (const spec of listOf(specs)) outputs.push(makeOutput(op, args, spec, device));
    const result = Array.isArray(specs) ? outputs : outputs[0];
    if (!op.aliases && device !== 'meta') {
      if (mode.tracer) mode.tracer.record(op, args, result, device);
      else runKernel(op, args, result, device);
    }
    for (const { name, tensor } of inputs)
      if (op.mutates?.includes(name)) tensor.storage.version += 1;
    if (mode.grad) recordHistory(op, args, inputs, result);
    return result;
  } catch (error) {
    for (const output of outputs) output.dispose();
    throw error;
  }
}

/** Fills outputs that have been allocated. */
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
  const { recorder } = recording;
  if (!recorder) return run();
  recorder.time(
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
  withMode({ grad: false, autocast: undefined }, () => temporaries(() => void kernel(args, out)));
}
