// The public types of `compile`, apart, so that the package's declarations need none of its insides.

export interface CompileOptions {
  /** Makes a graph break a `GRAPH_BREAK` error that names its line. False by default. */
  fullgraph?: boolean;
  /**
   * True by default, so that new sizes reuse the generated kernels. False specialises the kernels
   * to the sizes.
   */
  dynamic?: boolean;
  /**
   * Turns off two shortcuts, at some cost in time: every call checks which of its tensors the
   * program kept, and runs every derivative. Set it if an error says that a tensor from this
   * function has no data.
   */
  verify?: boolean;
  /**
   * The most bytes that a graph's temporaries may take on a device. To stay within it, the compiler
   * computes the cheapest of them twice, which changes no result. Activations are temporaries if the
   * body calls `backward` with no graph break before it.
   * Tensors that outlive the graph and kernels' scratch memory do not count.
   */
  memoryBudget?: number;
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
