import { FlashtraceError } from '../../backend/errors';
import { expectSyncFunction, mode } from '../../core/mode';
import { captureSite, userPosition } from '../../core/site';
import { compilerOf, isModule } from '../compile';
import { Compiler, type Observer } from '../compiler';
import type { Graph } from '../graph/graph';
import type { AnyFunction, Compilable } from '../types';
import { Explanation } from './explanation';
import { type BreakReason, type Stage } from './stage';

type ArgumentsOf<T> = T extends { forward: (...args: infer A) => unknown }
  ? A
  : T extends (...args: infer A) => unknown
    ? A
    : never;

class Log implements Observer {
  readonly stages: Stage[] = [];
  codeTime = 0;
  buildTime = 0;
  /** Time that did not go on running the body. */
  otherTime = 0;

  built({ executable }: Graph, milliseconds: number): void {
    this.codeTime += executable.codeTime;
    this.buildTime += milliseconds;
  }

  /** What runs with no break between is one graph, though a TypeScript kernel splits its launch. */
  ran({ nodes, kernels }: Exclude<Stage, BreakReason>, milliseconds: number): void {
    const last = this.stages.at(-1);
    if (last && 'nodes' in last)
      this.stages.splice(-1, 1, {
        nodes: last.nodes.concat(nodes),
        kernels: last.kernels.concat(kernels),
      });
    else this.stages.push({ nodes, kernels });
    this.otherTime += milliseconds;
  }

  broke(what: string): void {
    const { file = 'an unknown file', line = 0 } = userPosition(captureSite()) ?? {};
    this.stages.push({ reason: `${what} needs the ops before it to have run`, file, line });
  }
}

function explainCall(fn: AnyFunction, self: unknown, args: unknown[]): Explanation {
  if (mode.tracer) {
    throw new FlashtraceError(
      'TRACING',
      'explain cannot run inside a compiled function. Explain that function instead',
    );
  }
  const log = new Log();
  const { dynamic, memoryBudget } = compilerOf(fn)?.options ?? {};
  const compiler = new Compiler(fn, { dynamic, memoryBudget }, log);
  try {
    const start = performance.now();
    compiler.call(self, args);
    const trace = performance.now() - start - log.otherTime;
    const times = { trace, plan: log.buildTime - log.codeTime, code: log.codeTime };
    const [{ layouts, values }] = compiler.reasons.calls;
    const guards = [...layouts, ...values].map(([name, value]) => `${name} is ${value}`);
    return new Explanation(log.stages, guards, times);
  } finally {
    compiler.forward.recordings.dispose();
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
