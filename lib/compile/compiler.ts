// Serves the calls of one compiled function, and the backward passes through them.
import { checkParameters } from '../conditions';
import type { BackwardPass } from '../core/autograd/backward';
import { currentScope, runInScope, Scope } from '../core/lifetime';
import { expectSyncResult, mode, withMode } from '../core/mode';
import { Tensor } from '../core/tensor';
import { Graph } from './graph/graph';
import { Arenas } from './run/arena';
import type { BuildSettings } from './run/executable';
import { CopyPool } from './run/weight-copies';
import { Liveness, type CallResult } from './trace/liveness';
import { EarlyLaunch } from './trace/early-launch';
import { Recordings } from './trace/recordings';
import { factsOf, RetraceReasons } from './trace/retrace-reasons';
import { Tracer, type TracerOwner } from './trace/tracer';
import type { AnyFunction, CompileOptions, CompileStats } from './types';

/** Lets `explain` watch graphs being built and run. */
export interface Observer extends Required<Pick<TracerOwner, 'ran' | 'broke'>> {
  built(graph: Graph, milliseconds: number): void;
}

export class Compiler {
  readonly stats: CompileStats = { calls: 0, traces: 0, compiles: 0 };
  readonly reasons: RetraceReasons;
  readonly forward: TracerOwner;
  /** For backward passes that start outside the function. */
  private readonly backward: TracerOwner;
  private readonly liveness: Liveness;
  private readonly structures = new Set<string>();
  /** The digests of the recordings that the current call has built graphs for. */
  private readonly built: string[] = [];
  /** True unless the latest call returned, and so passed the checks for conditions on tensors. */
  private isUnchecked = true;
  /** The dtypes of the arguments that the function's parameters have been checked with. */
  private readonly checkedArguments = new Set<string>();

  constructor(
    private readonly fn: AnyFunction,
    readonly options: CompileOptions,
    observer?: Observer,
  ) {
    const { dynamic = true, verify = false, memoryBudget } = options;
    const settings: BuildSettings = {
      dynamic,
      memoryBudget,
      arenas: new Arenas(),
      copies: new CopyPool(),
    };
    this.reasons = new RetraceReasons(
      `compiled ${fn.name.replace(/^bound /, '') || 'function'}`,
      dynamic,
    );
    this.liveness = new Liveness(!verify);
    this.backward = {
      recordings: new Recordings(),
      cachesBackward: !verify,
      build: ({ path }, outputs, numbers) => new Graph(path, outputs, numbers, settings),
    };
    this.forward = {
      recordings: new Recordings(({ digest }) => this.reasons.noteDropped(digest)),
      cachesBackward: !verify,
      early: new EarlyLaunch(),
      alwaysBreaks: observer !== undefined,
      ran: observer?.ran.bind(observer),
      broke: observer?.broke.bind(observer),
      build: (graphs, outputs, numbers) => {
        const start = performance.now();
        const graph = this.backward.build(graphs, outputs, numbers);
        observer?.built(graph, performance.now() - start);
        this.stats.compiles = this.structures.add(graph.structure).size;
        this.built.push(graphs.digest);
        return graph;
      },
    };
  }

  call(self: unknown, args: unknown[]): unknown {
    if (mode.tracer instanceof Tracer) return this.runBody(mode.tracer, self, args);
    this.checkArguments(args);
    this.stats.calls += 1;
    const scope = new Scope(currentScope());
    const call = { differentiate: this.differentiate };
    const { liveness, isUnchecked } = this;
    const tracer = new Tracer(this.forward, { scope, liveness, call, isUnchecked });
    let callResult: CallResult | undefined;
    try {
      const result = withMode({ tracer }, () =>
        runInScope(scope, false, () => this.runBody(tracer, self, args)),
      );
      callResult = { result, given: tracer.hasBroken ? undefined : [self, ...args] };
      // What follows an `await` would run eagerly. After a break it is the promise of `data()`.
      return tracer.hasBroken ? result : expectSyncResult('compile', result);
    } finally {
      this.isUnchecked = !callResult;
      tracer.finish(callResult);
      this.noteTrace(tracer, args);
    }
  }

  private checkArguments(args: readonly unknown[]): void {
    const kinds = args.map((arg) => (arg instanceof Tensor ? arg.dtype : '')).join();
    if (this.checkedArguments.has(kinds)) return;
    checkParameters(this.fn, args);
    this.checkedArguments.add(kinds);
  }

  private runBody(tracer: Tracer, self: unknown, args: unknown[]): unknown {
    const step = Number(this.options.fullgraph ?? false);
    tracer.fullgraphDepth += step;
    try {
      return Reflect.apply(this.fn, self, args);
    } finally {
      tracer.fullgraphDepth -= step;
    }
  }

  private noteTrace({ settings, divergence }: Tracer, args: unknown[]): void {
    const built = this.built.splice(0);
    if (!divergence && this.stats.traces > 0) return;
    this.stats.traces += 1;
    this.reasons.noteTrace(factsOf(args, settings), divergence, built);
  }

  private readonly differentiate = (pass: BackwardPass): void => {
    const tracer = new Tracer(this.backward);
    try {
      withMode({ tracer }, () => tracer.differentiate(pass));
    } finally {
      tracer.finish();
    }
  };
}
