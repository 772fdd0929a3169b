import { FlashtraceError } from '../backend/errors';
import { KINDS, readOptions } from '../core/checks';
import { callSync, expectSyncFunction, mode } from '../core/mode';
import type { Tensor } from '../core/tensor';
import { Workshop } from './executable';
import { Inputs } from './inputs';
import { identityOf, Skeleton } from './tree';
import { Variant } from './variant';

export interface CompileOptions {
  /** Makes a graph break an error. Until breaks are built, each is one. */
  fullgraph?: boolean;
  /** False lets generated code specialise on sizes. No code is generated yet, so both run alike. */
  dynamic?: boolean;
}

export interface CompileStats {
  calls: number;
  /** Runs of the function's body. */
  traces: number;
  /** Distinct graph structures, sizes apart. */
  compiles: number;
}

type AnyFunction = (...args: never[]) => unknown;
export type Compiled<T> = T & { readonly stats: Readonly<CompileStats> };

/** The least recently used trace makes way for the next. */
const MAX_VARIANTS = 128;

class Compiler {
  readonly stats: CompileStats = { calls: 0, traces: 0, compiles: 0 };
  /** The most recently used comes last. */
  private readonly variants: { key: string; variant: Variant }[] = [];
  private readonly structures = new Set<string>();
  private readonly workshop = new Workshop(true);

  constructor(private readonly fn: AnyFunction) {}

  call(self: unknown, args: unknown[]): unknown {
    if (mode.tracer) return Reflect.apply(this.fn, self, args);
    this.stats.calls += 1;
    const tensors: Tensor[] = [];
    const skeleton = new Skeleton(args, tensors);
    for (const tensor of tensors)
      tensor.expectUsable(`compiled ${this.fn.name || 'function'}`, 'an argument');
    const inputs = new Inputs(tensors);
    const key = `${identityOf(self)} ${skeleton.key()} ${inputs.signature()} ${mode.grad} ${mode.autocast} ${mode.deterministic}`;

    const found = this.variants.findLastIndex(
      (entry) => entry.key === key && entry.variant.holds(inputs),
    );
    const entry =
      found >= 0
        ? this.variants.splice(found, 1)[0]
        : { key, variant: this.trace(self, skeleton, inputs) };
    if (this.variants.push(entry) > MAX_VARIANTS)
      this.variants.shift()?.variant.executable.dispose();
    return entry.variant.run(inputs);
  }

  private trace(self: unknown, skeleton: Skeleton, inputs: Inputs): Variant {
    this.stats.traces += 1;
    const body = (standIns: readonly Tensor[]): unknown =>
      callSync('compile', (): unknown =>
        Reflect.apply(this.fn, self, skeleton.filled(standIns) as unknown[]),
      );
    const variant = new Variant(body, inputs, this.workshop);
    this.stats.compiles = this.structures.add(variant.executable.structure).size;
    return variant;
  }
}

function compileFunction(fn: AnyFunction): Compiled<AnyFunction> {
  expectSyncFunction('compile', fn);
  const compiler = new Compiler(fn);
  function compiled(this: unknown, ...args: unknown[]): unknown {
    return compiler.call(this, args);
  }
  return Object.defineProperties(compiled, {
    name: { value: fn.name },
    stats: { get: () => ({ ...compiler.stats }), enumerable: true },
  }) as unknown as Compiled<AnyFunction>;
}

/** The same module, but for `forward` and `stats`. */
function compileModule(module: { forward: AnyFunction }): object {
  const forward = compileFunction(module.forward.bind(module));
  const proxy: object = new Proxy(module, {
    get(target, name) {
      if (name === 'forward') return forward;
      if (name === 'stats') return forward.stats;
      const member: unknown = Reflect.get(target, name);
      if (typeof member !== 'function' || name === 'constructor' || Object.hasOwn(target, name))
        return member;
      // Private fields belong to the module itself.
      return (...args: unknown[]): unknown => {
        const result: unknown = Reflect.apply(member, target, args);
        return result === target ? proxy : result;
      };
    },
    set: (target, name, value) => Reflect.set(target, name, value),
  });
  return proxy;
}

/**
 * Traces a function, or a module's `forward`, into one graph that later calls replay. The body runs
 * only when it is traced, so plain JavaScript state in it is read then and not again.
 */
export function compile<T extends AnyFunction | { forward: AnyFunction }>(
  target: T,
  options?: CompileOptions,
): Compiled<T> {
  const { verify } = readOptions('compile', options, {
    fullgraph: KINDS.boolean,
    dynamic: KINDS.boolean,
    verify: KINDS.boolean,
  });
  if (verify)
    throw new FlashtraceError('NOT_SUPPORTED', 'compile: the option verify is not built yet');
  const isModule = typeof target === 'object' && typeof target?.forward === 'function';
  return (isModule ? compileModule(target) : compileFunction(target as AnyFunction)) as Compiled<T>;
}
