// Serves the calls of one compiled function: from its traces, or lazily once its graph has broken.
import { checkParameters } from '../conditions';
import { mode, withMode } from '../core/mode';
import { CompiledBackward } from './backward';
import { expectBreakAllowed, withBreaks, withoutBreaks } from './breaks';
import { Call } from './call';
import { Workshop, type Executable } from './executable';
import { handOver } from './handover';
import { LazyTracer, type SegmentRunner } from './lazy';
import { Mirror } from './mirror';
import { Segments } from './segments';
import { Details, Trace } from './trace';
import type { AnyFunction, CompileOptions, CompileStats } from './types';
import { Outcome, Variant } from './variant';
import { MANY, Variants } from './variants';
import { expectSameTranscript, transcriptOf } from './verify';

/** What `explain` is told. */
export interface Observer {
  built(executable: Executable, milliseconds: number): void;
  /** `milliseconds` includes any building. */
  ran(executable: Executable, milliseconds: number): void;
  broke(what: string): void;
}

/** How a run of the body ended: as a whole trace, or with the call's own result after a break. */
type Attempt =
  | { trace: Trace; outcome: Outcome; backward: CompiledBackward | undefined }
  | { trace?: never; result: unknown };

export class Compiler {
  readonly stats: CompileStats = { calls: 0, traces: 0, compiles: 0 };
  readonly variants: Variants;
  private readonly name: string;
  private readonly structures = new Set<string>();
  private readonly workshop: Workshop;
  /** Set by the first break. */
  private runner: SegmentRunner | undefined;
  /** How many calls since then have met a new structure. */
  private compilingCalls = 0;
  private warned = false;

  constructor(
    private readonly fn: AnyFunction,
    readonly options: CompileOptions,
    private readonly observer?: Observer,
  ) {
    const { dynamic = true } = options;
    this.name = `compiled ${fn.name.replace(/^bound /, '') || 'function'}`;
    this.variants = new Variants(dynamic, (message) => this.warnOnce(message));
    this.workshop = new Workshop(dynamic);
  }

  call(self: unknown, args: unknown[]): unknown {
    if (mode.tracer) {
      const inline = (): unknown => Reflect.apply(this.fn, self, args);
      return this.options.fullgraph ? withoutBreaks(inline) : inline();
    }
    this.stats.calls += 1;
    if (this.runner) return this.runLazily(new LazyTracer(this.runner), self, args);

    const call = new Call(this.name, self, args);
    const known = this.variants.find(call);
    if (known && !this.options.verify) return known.variant.run(call.inputs);

    const details = this.options.verify ? new Details() : undefined;
    const attempt = this.trace(call, details, !known);
    if (!attempt.trace) return attempt.result;
    const { trace, outcome, backward } = attempt;
    const transcript = details && transcriptOf(trace, details, outcome);
    if (known?.transcript && transcript) {
      expectSameTranscript(this.name, known.transcript, transcript);
      return known.variant.run(call.inputs);
    }
    const start = performance.now();
    const variant = this.built(() => new Variant(trace, outcome, backward, this.workshop));
    this.variants.add(call, variant, transcript);
    const result = variant.run(call.inputs);
    this.observer?.ran(variant.executable, performance.now() - start);
    return result;
  }

  private runBody(self: unknown, args: unknown[]): unknown {
    this.stats.traces += 1;
    const policy = this.observer ? 'explained' : this.options.fullgraph ? 'forbidden' : 'allowed';
    return withBreaks(policy, (): unknown => Reflect.apply(this.fn, self, args));
  }

  private runLazily(lazy: LazyTracer, self: unknown, args: unknown[]): unknown {
    const { compiles } = this.stats;
    try {
      return withMode({ tracer: lazy }, () => this.runBody(self, args));
    } finally {
      // Also if the body throws, since in eager mode its ops so far would have run.
      lazy.settle();
      if (this.stats.compiles > compiles && ++this.compilingCalls >= MANY) {
        this.warnOnce(
          'keeps compiling new graphs, because the ops between its breaks differ from call to call. explain shows them',
        );
      }
    }
  }

  private trace(call: Call, details: Details | undefined, isNew: boolean): Attempt {
    let lazy: LazyTracer | undefined;
    const onBreak = (what: string): void => {
      expectBreakAllowed(what);
      if (!lazy) handOver(trace, (lazy = new LazyTracer(this.startBreaking())));
      lazy.hostRead(what);
    };
    const trace = new Trace(call.inputs, { onBreak, details });
    checkParameters(this.fn, call.args);
    const args = call.argsWith(trace.standIns);
    const mirror = new Mirror(call.args, args);
    let attempt!: Attempt;
    try {
      trace.run(() => {
        const result = this.runBody(call.self, args);
        if (lazy) return void (attempt = { result: mirror.originalOf(result) });
        const outcome = new Outcome(result);
        const backward = isNew
          ? CompiledBackward.of(trace, outcome.tensors, this.workshop)
          : undefined;
        attempt = { trace, outcome, backward };
      });
    } finally {
      try {
        lazy?.settle();
      } finally {
        if (lazy) mirror.writeBack();
      }
    }
    return attempt;
  }

  private startBreaking(): SegmentRunner {
    this.variants.clear();
    const segments = new Segments(this.workshop, (build) => this.built(build));
    return (this.runner = {
      run: (segment, wanted) => {
        const start = performance.now();
        const executable = segments.run(segment, wanted);
        this.observer?.ran(executable, performance.now() - start);
      },
      broke: (what) => this.observer?.broke(what),
    });
  }

  private built<T extends { executable: Executable }>(build: () => T): T {
    const start = performance.now();
    const built = build();
    this.observer?.built(built.executable, performance.now() - start);
    this.stats.compiles = this.structures.add(built.executable.structure).size;
    return built;
  }

  private warnOnce(message: string): void {
    if (!this.warned) process.emitWarning(`${this.name} ${message}`, 'FlashtraceWarning');
    this.warned = true;
  }
}
