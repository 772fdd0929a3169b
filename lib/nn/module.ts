import { canonical, type Device } from '../backend/device';
import { badArgument, describe, FlashtraceError } from '../backend/errors';
import type { DType } from '../backend/view';
import { expect, KINDS, readOptions } from '../core/checks';
import { holdsFloats, isFloating } from '../core/dtype';
import { refuseFloat8 } from '../core/float8';
import { breakGraph, mode, untraced } from '../core/mode';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { readPlacement, type Placement } from '../ops/layout/copies';
import { splitAs } from '../ops/sharding/marks';
import { watchMethods } from './calls';
import { expectAllSaved, expectModeReaches, noteListing, noteRead } from './hidden';
import { membersOf, registerKind, type Member } from './members';
import { Buffer, ModuleTensor, Parameter } from './parameter';
import { compareState, type LoadResult, type StateDict } from './state';

/**
 * The base class of layers and models. It finds its parameters by walking its enumerable fields,
 * through modules, arrays, maps, sets and other objects, and names them by dotted path.
 *
 * - A module may refer to an optimizer, a data set or its owner, and takes no parameters from them.
 *   An owner is an object that refers back to the module, and has an optimizer or a second model
 *   that refers to it.
 * - A layer in a `#private` field or a closure cannot be found. Once it has had a gradient, `step`
 *   throws if no optimizer has it, and `stateDict` and `saveCheckpoint` throw if the state would
 *   lack it. A forward pass throws if `eval()` has missed a `Dropout` there.
 * - A layer that is not part of the model, such as a teacher, may be kept that way if it is frozen,
 *   in eval mode or called under `noGrad`. It is then not trained, moved or saved.
 */
export abstract class Module {
  #training = true;
  #isModeSet = false;

  constructor() {
    registerKind(this, 'module');
    watchMethods(new.target.prototype, Module.prototype);
  }

  /** A subclass declares its own inputs and result. For a module of unknown class, the result is taken to be a tensor. */
  abstract forward<Result = Tensor>(...inputs: unknown[]): Result;
  // With a second overload, TypeScript lets a subclass's method stand for the generic one.
  abstract forward(...inputs: never[]): unknown;

  get training(): boolean {
    mode.tracer?.settings.set(`${this.constructor.name}.training`, this.#training);
    if (!this.#isModeSet) expectModeReaches(this);
    return this.#training;
  }

  set training(training: boolean) {
    expect('train', 'training', training, KINDS.boolean);
    this.#isModeSet = true;
    this.#training = training;
  }

  /** @internal `training`, for bookkeeping that no result depends on. */
  peekTraining(): boolean {
    return this.#training;
  }

  /** A tied parameter comes once, under its first name. */
  namedParameters(): [string, Parameter][] {
    const members = membersOf(this);
    const named = firstNames(members, Parameter);
    noteListing(
      this,
      members,
      named.map(([, parameter]) => parameter),
    );
    return named;
  }

  parameters(): Parameter[] {
    return this.namedParameters().map(([, parameter]) => parameter);
  }

  namedBuffers(): [string, Buffer][] {
    return firstNames(membersOf(this), Buffer);
  }

  /** This module and all those under it. */
  modules(): Module[] {
    return firstNames(membersOf(this), Module).map(([, module]) => module);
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
  to(target: Device | DType | Placement): this;
  to(device: Device, dtype?: DType): this;
  to(target: Device | DType | Placement, newDtype?: DType): this {
    const { device, dtype } = readPlacement(target, newDtype);
    if (dtype) refuseFloat8('to', 'a module', dtype);
    if (dtype && !isFloating(dtype))
      throw badArgument('to', "a module's dtype", 'floating', dtype, 'DTYPE_MISMATCH');
    breakGraph('Moving a module');
    const members = new Set(membersOf(this).map(({ member }) => member));
    replaceAll(
      [...members]
        .filter((member) => member instanceof ModuleTensor)
        .flatMap((member) => [member, member.peekGrad() ?? []].flat()),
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
    for (const { name, member } of membersOf(this)) {
      if (!(member instanceof Parameter || (member instanceof Buffer && member.persistent)))
        continue;
      if ((state.get(name) ?? member) !== member) {
        throw new FlashtraceError(
          'INVALID_ARGUMENT',
          `two tensors of ${this.constructor.name} have the name ${describe(name)}, so its state would hold only one. Rename a field or a key`,
        );
      }
      state.set(name, member);
    }
    return state;
  }

  /** Parameters and buffers by name. They share the module's memory: clone them to keep a snapshot. */
  stateDict(): StateDict {
    const state = this.#state();
    // A subclass's own `stateDict` may add what this one cannot find.
    if (this.stateDict === Module.prototype.stateDict) expectAllSaved('stateDict', this);
    noteRead(this, state.values());
    return Object.fromEntries([...state].map(([name, member]) => [name, member.detach()]));
  }

  /** Copies in place, or with `assign` takes over the given tensors' memory, dtype and device. */
  loadStateDict(state: StateDict, options?: { strict?: boolean; assign?: boolean }): LoadResult {
    const { strict = true, assign = false } = readOptions('loadStateDict', options, {
      strict: KINDS.boolean,
      assign: KINDS.boolean,
    });
    breakGraph('loadStateDict');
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

function firstNames<T extends Member['member']>(
  members: readonly Member[],
  kind: abstract new (...args: never[]) => T,
): [string, T][] {
  const found = new Map<T, string>();
  for (const { name, member } of members)
    if (member instanceof kind && !found.has(member)) found.set(member, name);
  return [...found].map(([member, name]) => [name, member]);
}

/** Makes every replacement before it uses any, so that running out of memory changes nothing. */
function replaceAll(tensors: readonly Tensor[], replace: (tensor: Tensor) => Tensor): void {
  untraced(() =>
    temporaries(() =>
      tensors.map(replace).forEach((replacement, i) => tensors[i].point(replacement)),
    ),
  );
}
