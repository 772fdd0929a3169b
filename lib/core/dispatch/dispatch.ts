// The path of every op: check, prepare, meta, allocate, run or record the kernel, record for autograd.
// A call like an earlier one finds that one's signature, and starts at the allocation.
import type { Device } from '../../backend/device';
import { badArgument, FlashtraceError } from '../../backend/errors';
import { Storage } from '../../backend/storage';
import { recordHistory } from '../autograd/record';
import { isPlainObject, KINDS, type Check } from '../checks';
import { withoutSurplus } from '../guards/arity';
import { mode } from '../mode';
import { temporaries } from '../scope';
import { meshes } from '../shards';
import { sweepScope } from '../sweep';
import { Tensor } from '../tensor';
import { checked, tensorsOf, type NamedTensor } from './arguments';
import {
  definitions,
  ops,
  type Arguments,
  type ArgumentsOf,
  type Each,
  type Op,
  type OpDefinition,
  type OpFunction,
  type Schema,
  type Spec,
} from './registry';
import { Signature } from './signature';
import { SignatureCache } from './signature-cache';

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
  const cache = new SignatureCache(op);
  const call = (...all: unknown[]): unknown => {
    const isByName = isPlainObject(all[0]);
    const most = isByName ? 1 : parameters.length;
    const given = all.length > most ? withoutSurplus(name, most, all) : all;
    return dispatch(
      op,
      cache,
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

function dispatch(op: Op, cache: SignatureCache, given: Arguments): Tensor | Tensor[] {
  const inputs: Tensor[] = [];
  const known = mode.mod ? undefined : cache.find(given, false, inputs);
  if (known) return execute(known, inputs);

  const args = checked(op, given);
  if (mode.mod) return mode.mod.apply(op, args);
  const sharded = meshes.exist && tensorsOf(args).find(({ tensor }) => tensor.sharding);
  if (sharded) return dispatchSharded(op, args, sharded);
  const { prepare } = op;
  if (!prepare) return executeNew(op, cache, args, given);
  return temporaries(() => {
    const changes = prepare(args);
    const isSame = hasSameTensors(args, changes);
    const prepared = Object.assign(args, changes);
    if (isSame) return executeNew(op, cache, prepared, given);
    const ready: Tensor[] = [];
    const signature = cache.find(prepared, true, ready);
    return signature ? execute(signature, ready) : executeNew(op, cache, prepared);
  });
}

function hasSameTensors(args: Arguments, changes: Arguments): boolean {
  for (const name in changes) {
    const [before, after] = [args[name], changes[name]];
    if (before === after) continue;
    if (after instanceof Tensor) return false;
    const [old, now] = [before, after].map((value) => tensorsOf({ value }));
    if (old.length !== now.length || old.some(({ tensor }, i) => tensor !== now[i].tensor))
      return false;
  }
  return true;
}

function dispatchSharded(op: Op, args: Arguments, { name, tensor }: NamedTensor) {
  const { sharding } = op;
  if (sharding) return temporaries(() => sharding(args, op));
  throw new FlashtraceError(
    'NOT_SUPPORTED',
    `${op.name} has no sharding rule, and ${name} is a ${tensor.summary()}. Make it whole with markSharding, or pass distributed.shardOf() of it`,
  );
}

/** Makes and caches a signature. With `given`, the arguments before `prepare`, later calls skip that too. */
function executeNew(
  op: Op,
  cache: SignatureCache,
  args: Arguments,
  given?: Arguments,
): Tensor | Tensor[] {
  const inputs = tensorsOf(args);
  const signature = new Signature(op, args, inputs);
  cache.add(given ?? args, !given, signature);
  return execute(
    signature,
    inputs.map(({ tensor }) => tensor),
  );
}

/** In a compiled function it gets memory only if it outlives its graph. */
export function outputStorage(device: Device, bytes: number): Storage {
  const storage = new Storage(device, bytes);
  if (mode.tracer) return storage;
  sweepScope(bytes);
  return storage.allocate();
}

function execute(signature: Signature, inputs: readonly Tensor[]): Tensor | Tensor[] {
  const base = signature.base < 0 ? undefined : inputs[signature.base];
  const outputs: Tensor[] = [];
  try {
    for (const { type, offset, bytes } of signature.outputs) {
      const storage = base ? base.storage : outputStorage(type.device, bytes);
      const output = new Tensor({ storage, offset: base ? base.offset + offset : 0 }, type);
      if (base && base.historyVersion === undefined) output.historyVersion = undefined;
      outputs.push(output);
    }
    if (base) mode.tracer?.viewed();
    else perform(signature, inputs, outputs);
    if (mode.grad) recordHistory(signature, inputs, outputs);
    return signature.several ? outputs : outputs[0];
  } catch (error) {
    for (const output of outputs) output.dispose();
    throw error;
  }
}

/** Has the op's kernel fill `outputs`: now, or in a compiled function when its graph runs. */
export function perform(
  signature: Signature,
  inputs: readonly Tensor[],
  outputs: readonly Tensor[],
): void {
  if (signature.device !== 'meta') {
    mode.tape?.record(signature, inputs, outputs);
    if (mode.tracer) mode.tracer.record(signature, inputs, outputs);
    else {
      for (const { storage } of inputs) storage.pendingOps?.hostRead(signature.op.name);
      signature.run(inputs, outputs);
    }
  }
  for (const place of signature.mutated) inputs[place].storage.version += 1;
}
