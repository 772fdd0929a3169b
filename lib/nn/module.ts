import { canonical, type Device } from '../backend/device';
import { badArgument } from '../backend/errors';
import type { DType } from '../backend/view';
import { expect, isPlainObject, KINDS, readOptions } from '../core/checks';
import { holdsFloats, isFloating } from '../core/dtype';
import { refuseFloat8 } from '../core/float8';
import { mode, refuseInTrace, untraced } from '../core/mode';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { readPlacement, type Placement } from '../ops/copies';
import { splitAs } from '../ops/sharding/marks';
import { Buffer, ModuleTensor, Parameter } from './parameter';
import { compareState, type LoadResult, type StateDict } from './state';

type Member = [name: string, member: Module | ModuleTensor];

/** Every module and module tensor under `value`, by dotted path. A tied one comes once for each path. */
function* walk(value: unknown, path: string, ancestors: readonly unknown[]): Generator<Member> {
  if (value instanceof ModuleTensor || value instanceof Module) yield [path, value];
  const walkable =
    value instanceof Module || value instanceof Map || Array.isArray(value) || isPlainObject(value);
  if (!walkable) return;
  const lineage = [...ancestors, value];
  const children: Iterable<[unknown, unknown]> =
    value instanceof Map ? value : Object.entries(value);
  for (const [name, child] of children) {
    if (typeof child === 'object' && !lineage.includes(child))
      yield* walk(child, path ? `${path}.${String(name)}` : String(name), lineage);
  }
}

/** Its parameters are found in its enumerable fields, through modules, arrays, maps and plain objects. */
export abstract class Module {
  #training = true;

  abstract forward(...inputs: never[]): unknown;

  get training(): boolean {
    mode.tracer?.guard(() => this.#training, `${this.constructor.name}.training`);
    return this.#training;
  }

  set training(training: boolean) {
    expect('train', 'training', training, KINDS.boolean);
    if (training !== this.training) refuseInTrace('Switching between train() and eval()');
    this.#training = training;
  }

  #named<T extends Member[1]>(kind: abstract new (...args: never[]) => T): [string, T][] {
    const found = new Map<T, string>();
    for (const [name, member] of walk(this, '', []))
      if (member instanceof kind && !found.has(member)) found.set(member, name);
    return [...found].map(([member, name]) => [name, member]);
  }

  /** A tied parameter comes once, under its first name. */
  namedParameters(): [string, Parameter][] {
    return this.#named(Parameter);
  }

  parameters(): Parameter[] {
    return this.namedParameters().map(([, parameter]) => parameter);
  }

  namedBuffers(): [string, Buffer][] {
    return this.#named(Buffer);
  }

  /** This module and all those under it. */
  modules(): Module[] {
    return this.#named(Module).map(([, module]) => module);
  }

  train(training = true): this {
    for (const module of this.modules()) module.training = training;
    return this;
  }

  eval(): this {
    return this.train(false);
  }

  zeroGrad(): void {
    for (const parameter of this.parameters()) parameter.grad = null;
  }

  /** Moves it in place. Each parameter keeps its identity, so an optimizer made earlier follows. */
  to(target: Device | DType | Placement): this {
    const { device, dtype } = readPlacement(target);
    if (dtype) refuseFloat8('to', 'a module', dtype);
    if (dtype && !isFloating(dtype))
      throw badArgument('to', "a module's dtype", 'floating', dtype, 'DTYPE_MISMATCH');
    refuseInTrace('Moving a module');
    const members = [...this.namedParameters(), ...this.namedBuffers()].map(([, member]) => member);
    replaceAll(
      members.flatMap((member) => [member, member.peekGrad() ?? []].flat()),
      (tensor) => {
        const placement = {
          device: canonical(device ?? tensor.device),
          dtype: isFloating(tensor.dtype) ? dtype : undefined,
        };
        return tensor.to(placement);
      },
    );
    return this;
  }

  #state(): Map<string, ModuleTensor> {
    const state = new Map<string, ModuleTensor>();
    for (const [name, member] of walk(this, '', [])) {
      if (member instanceof Parameter || (member instanceof Buffer && member.persistent))
        state.set(name, member);
    }
    return state;
  }

  /** Parameters and buffers by name. They share the module's memory: clone them to keep a snapshot. */
  stateDict(): StateDict {
    return Object.fromEntries([...this.#state()].map(([name, member]) => [name, member.detach()]));
  }

  /** Copies in place, or with `assign` takes over the given tensors' memory, dtype and device. */
  loadStateDict(state: StateDict, options?: { strict?: boolean; assign?: boolean }): LoadResult {
    const { strict = true, assign = false } = readOptions('loadStateDict', options, {
      strict: KINDS.boolean,
      assign: KINDS.boolean,
    });
    refuseInTrace('loadStateDict');
    const targets = this.#state();
    const result = compareState(state, targets, strict);
    const sources = new Map<Tensor, Tensor>();
    for (const [name, target] of targets) {
      if (!Object.hasOwn(state, name)) continue;
      if (holdsFloats(target.dtype) !== holdsFloats(state[name].dtype)) {
        throw badArgument(
          'loadStateDict',
          name,
          `of the same kind as ${target.dtype}`,
          state[name],
          'DTYPE_MISMATCH',
        );
      }
      if (assign && target.requiresGrad) refuseFloat8('loadStateDict', name, state[name]);
      if (target.device === 'meta' && !assign)
        throw badArgument('loadStateDict', 'assign', "true for a module on 'meta'", assign);
      sources.set(target, state[name]);
    }
    if (assign) {
      replaceAll([...sources.keys()], (target) =>
        splitAs(sources.get(target) as Tensor, target.sharding).contiguous(),
      );
      for (const target of sources.keys()) target.grad = null;
    } else {
      untraced(() => sources.forEach((source, target) => target.copy_(source)));
    }
    return result;
  }
}

/** Makes every replacement before it uses any, so that running out of memory changes nothing. */
function replaceAll(tensors: readonly Tensor[], replace: (tensor: Tensor) => Tensor): void {
  untraced(() =>
    temporaries(() =>
      tensors.map(replace).forEach((replacement, i) => tensors[i].point(replacement)),
    ),
  );
}
