// Follows a function's tensor arguments before it runs, since `q === k` calls nothing that a stack
// would show. Its helpers are found among the variables that it closes over.
import type { AnyNode } from 'acorn';
import { sep } from 'node:path';
import { isProxy } from 'node:util/types';
import { mode } from '../core/mode';
import { isOwn, pathOf } from '../core/site';
import { Tensor } from '../core/tensor';
import { Flow, Uncertainty, type Code, type Rules, type Value } from './flow';
import { internalsOf, type Callable, type Internals } from './inspector';
import { isTensorFunction, isTensorMethod } from './library';
import { ConditionError, type Misuse } from './misuse';
import { offsetIn, positionIn, scriptById } from './scripts';
import { lastNameOf, Syntax, type FunctionNode } from './syntax';

interface Text {
  readonly syntax: Syntax;
  readonly fn: FunctionNode;
  /** The length of what was put before it, to parse it. */
  readonly prefix: number;
}

const texts = new Map<string, Text | undefined>();

export function sourceOf(fn: Callable): string {
  return Function.prototype.toString.call(fn);
}

/** A bound function, a proxy or a built-in. */
function isOpaque(fn: Callable): boolean {
  return sourceOf(fn) === 'function () { [native code] }';
}

function parse(source: string): Text | undefined {
  // An expression, or else a method.
  for (const [before, after] of [
    ['(', ')'],
    ['(class {', '})'],
  ]) {
    const syntax = Syntax.of(before + source + after);
    const fn = syntax?.outermostFunction();
    if (syntax && fn) return { syntax, fn, prefix: before.length };
  }
  return undefined;
}

/** Runs none of the user's getters, but for those that stand for a module's exports. */
function propertyOf(owner: unknown, name: string): unknown {
  for (let at = owner; Object(at) === at && !isProxy(at); at = Object.getPrototypeOf(at)) {
    const found = Object.getOwnPropertyDescriptor(at, name);
    if (found)
      return Object.hasOwn(at as object, '__esModule')
        ? Reflect.get(at as object, name)
        : found.value;
  }
  return undefined;
}

class Closure implements Code {
  readonly syntax: Syntax;
  private known: Internals | undefined;

  private constructor(
    private readonly fn: Callable,
    private readonly self: unknown,
    private readonly text: Text,
    private readonly opened: Map<Callable, Closure>,
  ) {
    this.syntax = text.syntax;
  }

  static of(
    fn: Callable,
    self: unknown,
    opened = new Map<Callable, Closure>(),
  ): ReturnType<Closure['resolve']> {
    if (isOpaque(fn)) {
      const { target, boundThis = self, boundArgs = [] } = internalsOf(fn);
      const inner = target && Closure.of(target, boundThis, opened);
      return inner && { ...inner, bound: inner.bound + boundArgs.length };
    }
    const source = sourceOf(fn);
    if (!texts.has(source))
      texts.set(source, source.startsWith('class ') ? undefined : parse(source));
    const text = texts.get(source);
    if (!text) return undefined;
    const earlier = opened.get(fn);
    const code = earlier && earlier.self === self ? earlier : new Closure(fn, self, text, opened);
    opened.set(fn, code);
    return { code, fn: text.fn, bound: 0 };
  }

  resolve(callee: AnyNode): { code: Closure; fn: FunctionNode; bound: number } | undefined {
    const isMember = callee.type === 'MemberExpression';
    const name = lastNameOf(callee);
    if (isMember && (isTensorMethod(name) || isTensorFunction(name))) return undefined;
    const fn = this.valueAt(callee);
    if (typeof fn !== 'function') return undefined;
    return Closure.of(
      fn as Callable,
      isMember ? this.valueAt(callee.object) : undefined,
      this.opened,
    );
  }

  /** Throws, unless the code is a package's, whose helpers compare values of any kind. */
  refuse(misuse: Misuse, isHelper: boolean): void {
    const { location } = this.internals();
    const script = location && scriptById(location.scriptId);
    if (!script) throw new ConditionError(misuse, undefined, !!mode.mod);
    const file = pathOf(script.name);
    if (isOwn(file) || file.startsWith('node:')) return;
    if (isHelper && file.includes(`${sep}node_modules${sep}`)) return;
    const within = offsetIn(script, location.lineNumber, location.columnNumber);
    const start = script.text.lastIndexOf(sourceOf(this.fn), within) - this.text.prefix;
    throw new ConditionError(misuse, positionIn(script, start + misuse.node.start), !!mode.mod);
  }

  private internals(): Internals {
    return (this.known ??= internalsOf(this.fn));
  }

  valueAt(node: AnyNode): unknown {
    const name = lastNameOf(node);
    if (node.type === 'ThisExpression')
      return this.syntax.around(node, ({ type }) => /^Function/.test(type)) === this.text.fn
        ? this.self
        : undefined;
    if (!name || this.syntax.variableOf(node)) return undefined;
    if (node.type === 'MemberExpression') return propertyOf(this.valueAt(node.object), name);
    return propertyOf(
      this.internals().scopes.find((scope) => name in scope),
      name,
    );
  }
}

/** For each function, the kinds of arguments that it has passed with. */
const passed = new WeakMap<Callable, Set<string>>();

/** Throws if `fn`, which is about to be called with `args`, uses one of them as a condition. */
export function checkParameters(fn: Callable, args: readonly unknown[]): void {
  const inMod = !!mode.mod;
  const values = args.map((arg): Value | undefined => {
    if (!(arg instanceof Tensor)) return undefined;
    if (inMod) return { uncertainty: Uncertainty.None, isTruthValue: true };
    // A compiled body's argument may be optional, so only a single bool can be a misuse.
    return {
      uncertainty: Uncertainty.Parameter,
      isTruthValue: arg.dtype === 'bool' && arg.numel() === 1,
    };
  });
  const [kinds, kind] = [passed.get(fn) ?? new Set<string>(), JSON.stringify(values)];
  const root = values.some(Boolean) && !kinds.has(kind) ? Closure.of(fn, undefined) : undefined;
  if (!root) return;
  const rules: Rules = {
    inMod,
    infers: true,
    report: (misuse, code) => (code as Closure).refuse(misuse, code !== root.code),
  };
  values.forEach((value, i) => {
    if (value) new Flow(root.code, root.fn, rules).fromParameter(root.bound + i, value);
  });
  passed.set(fn, kinds.add(kind));
}
