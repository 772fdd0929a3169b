// The public types of `compile`, apart, so that the package's declarations need none of its insides.

export interface CompileOptions {
  /** Makes a graph break an error. */
  fullgraph?: boolean;
  /** False lets generated code specialise on sizes. */
  dynamic?: boolean;
  /** Assumes nothing from earlier calls: each one checks which tensors it kept, and records its backward pass. */
  verify?: boolean;
}

export interface CompileStats {
  calls: number;
  /** Calls whose ops matched no earlier recording. */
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
