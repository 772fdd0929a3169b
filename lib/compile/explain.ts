import { FlashtraceError } from '../backend/errors';
import { expectSyncFunction, mode } from '../core/mode';
import { captureSite, userPosition } from '../core/site';
import { compilerOf, isModule } from './compile';
import { Compiler, type Observer } from './compiler';
import type { Executable } from './executable';
import { Explanation, type Stage } from './explanation';
import type { AnyFunction, Compilable } from './types';
import type { Entry } from './variants';

type ArgumentsOf<T> = T extends { forward: (...args: infer A) => unknown }
  ? A
  : T extends (...args: infer A) => unknown
    ? A
    : never;

class Log implements Observer {
  readonly stages: Stage[] = [];
  readonly executables: Executable[] = [];
  buildTime = 0;
  /** Time that did not go on running the body. */
  otherTime = 0;

  built(executable: Executable, milliseconds: number): void {
    this.executables.push(executable);
    this.buildTime += milliseconds;
  }

  ran({ nodes, kernels }: Executable, milliseconds: number): void {
    this.stages.push({ nodes, kernels });
    this.otherTime += milliseconds;
  }

  broke(what: string): void {
    const { file = 'an unknown file', line = 0 } = userPosition(captureSite()) ?? {};
    this.stages.push({ reason: `${what} needs the ops before it to have run`, file, line });
  }
}

function guardsOf({ facts, variant }: Entry): string[] {
  return [
    ...[...facts].map(([name, value]) => `${name} is ${value}`),
    ...variant.guards.map((guard) => guard.condition()),
  ];
}

function explainCall(fn: AnyFunction, self: unknown, args: unknown[]): Explanation {
  if (mode.tracer) {
    throw new FlashtraceError(
      'TRACING',
      'explain cannot run inside a compiled function. Explain that function instead',
    );
  }
  const log = new Log();
  const compiler = new Compiler(fn, { dynamic: compilerOf(fn)?.options.dynamic }, log);
  try {
    const start = performance.now();
    compiler.call(self, args);
    const trace = performance.now() - start - log.otherTime;
    const code = log.executables.reduce((sum, { codeTime }) => sum + codeTime, 0);
    const { latest } = compiler.variants;
    const times = { trace, plan: log.buildTime - code, code };
    return new Explanation(log.stages, latest ? guardsOf(latest) : [], times);
  } finally {
    for (const executable of log.executables) executable.dispose();
  }
}

/**
 * Gives a function that compiles `target` afresh, calls it once with all its effects, and says how
 * that went. It reports the breaks of a function with `fullgraph` too, and leaves its `stats` alone.
 */
export function explain<T extends Compilable>(target: T): (...args: ArgumentsOf<T>) => Explanation {
  const given: Compilable = target;
  const fn = isModule(given) ? given.forward : given;
  expectSyncFunction('explain', fn);
  return function explained(this: unknown, ...args) {
    return explainCall(fn, isModule(given) ? given : this, args);
  };
}
