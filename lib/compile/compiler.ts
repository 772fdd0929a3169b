// Serves the calls of one compiled function, and the backward passes through them.
import { checkParameters } from '../conditions';
import type { BackwardPass } from '../core/autograd/backward';
import { currentScope, runInScope, Scope } from '../core/lifetime';
import { expectSyncResult, mode, withMode } from '../core/mode';
import { Tensor } from '../core/tensor';
import { Arenas } from './run/arena';
import type { BuildSettings } from './run/executable';
import { Graph } from './graph/graph';
import { factsOf, Reasons } from './trace/retrace-reasons';
import { Recordings } from './trace/recordings';
import { Survivors, type Ending } from './trace/liveness';
import { Tracer, type Owner } from './trace/tracer';
import type { AnyFunction, CompileOptions, CompileStats } from './types';

/** What `explain` is told. */
export interface Observer extends Required<Pick<Owner, 'ran' | 'broke'>> {
  built(graph: Graph, milliseconds: number): void;
}

export class Compiler {
  readonly stats: CompileStats = { calls: 0, traces: 0, compiles: 0 };
  readonly reasons: Reasons;
  readonly forward: Owner;
  /** For backward passes that start outside the function. */
  private readonly backward: Owner;
  private readonly survivors: Survivors;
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
    const { dynamic = true, verify = false } = options;
    const settings: BuildSettings = { dynamic, arenas: new Arenas() };
    this.reasons = new Reasons(`compiled ${fn.name.replace(/^bound /, '') || 'function'}`, dynamic);
    this.survivors = new Survivors(!verify);
    this.backward = {
      recordings: new Recordings(),
      takesShortcuts: !verify,
      build: ({ path }, outputs, numbers) => new Graph(path, outputs, numbers, settings),
    };
    this.forward = {
      recordings: new Recordings(({ digest }) => this.reasons.noteDropped(digest)),
      takesShortcuts: !verify,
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
    const { survivors, isUnchecked } = this;
    const tracer = new Tracer(this.forward, { scope, survivors, call, isUnchecked });
    let ending: Ending | undefined;
    try {
      const result = withMode({ tracer }, () =>
        runInScope(scope, false, () => this.runBody(tracer, self, args)),
      );
      ending = { result, given: tracer.hasBroken ? undefined : [self, ...args] };
      // What follows an `await` would run eagerly. After a break it is the promise of `data()`.
      return tracer.hasBroken ? result : expectSyncResult('compile', result);
    } finally {
      this.isUnchecked = !ending;
      tracer.finish(ending);
      this.account(tracer, args);
    }
  }

  private checkArguments(args: readonly unknown[]): void {
    const kinds = args.map((arg) => (arg instanceof Tensor ? arg.dtype : '')).join();
    if (this.checkedArguments.has(kinds)) return;
    checkParameters(this.fn, args);
    this.checkedArguments.add(kinds);
  }

  private runBody(tracer: Tracer, self: unknown, args: unknown[]): unknown {
    const strictness = Number(this.options.fullgraph ?? false);
    tracer.strictness += strictness;
    try {
      return Reflect.apply(this.fn, self, args);
    } finally {
      tracer.strictness -= strictness;
    }
  }

  private account({ settings, departure }: Tracer, args: unknown[]): void {
    const built = this.built.splice(0);
    if (!departure && this.stats.traces > 0) return;
    this.stats.traces += 1;
    this.reasons.account(factsOf(args, settings), departure, built);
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
