// The public types of `compile`, apart, so that the package's declarations need none of its insides.

export interface CompileOptions {
  /** Makes a graph break an error. */
  fullgraph?: boolean;
  /** False lets generated code specialise on sizes. */
  dynamic?: boolean;
  /** Traces on each call, and throws if JavaScript state has made the graph stale. */
  verify?: boolean;
}

export interface CompileStats {
  calls: number;
  /** Runs of the function's body. */
  traces: number;
  /** Distinct graph structures, sizes apart. */
  compiles: number;
}

export type AnyFunction = (...args: never[]) => unknown;

export type Compilable = AnyFunction | { forward: AnyFunction };

export type Compiled<T> = T & {
  readonly stats: Readonly<CompileStats>;
  /** Why each of the latest traces after the first was needed, oldest first. */
  readonly retraceReasons: readonly string[];
};
