// Launches a compiled call's graph again without its body, for loops whose steps are so short that
// the GPU would wait for JavaScript.
import { badArgument, FlashtraceError } from '../backend/errors';
import { nextSerial, type Storage } from '../backend/storage';
import { compilerOf } from '../compile/compile';
import type { Run } from '../compile/trace/tracer';
import { autocastName, exactness, mode, noGrad, untraced } from '../core/mode';
import { moves } from '../core/tensor';

/** What `capture` gives. */
export interface Capture<Result> extends Disposable {
  /** What the call returned. Each replay writes these same tensors. */
  readonly result: Result;
  /**
   * Launches the call's kernels again, and gives true. It launches nothing and gives false if the call
   * had a graph break or a custom op in TypeScript, if a tensor that it used has been freed, if a module
   * has been moved or a setting such as `setDeterministic` changed, or if the function has dropped that
   * trace. Capture it anew then.
   */
  replay(): boolean;
  /** Lets go of the memory that the call made. */
  dispose(): void;
}

/** While this is unchanged, the same ops on the same tensors take the same kernels and memory. */
const settingsNow = (): string =>
  `${exactness()} ${mode.revision} ${autocastName()} ${moves.count}`;

function expectOutside(where: string): void {
  if (!mode.tracer && !mode.tape) return;
  const message = `${where}: call it outside any compiled or checkpointed function`;
  throw new FlashtraceError('NOT_SUPPORTED', message);
}

class CapturedRun {
  private readonly settings = settingsNow();
  private readonly used: Storage[];
  private readonly written: Storage[];
  /** Those that the call made, such as its results and what it uploaded. */
  private readonly held: Storage[];

  constructor(
    private readonly run: Run,
    firstSerial: number,
  ) {
    const [graph, { storages }] = run;
    const slots = new Set(
      graph.executable.nodes.flatMap(({ writes }) => writes.map((s) => s.slot)),
    );
    this.used = storages.filter((storage): storage is Storage => !!storage?.id);
    this.written = this.used.filter(({ slot }) => slots.has(slot));
    this.held = this.used.filter(({ serial }) => serial >= firstSerial).map((s) => s.retain());
  }

  replay(): boolean {
    const [graph, bindings, numbers] = this.run;
    const isFreed = this.used.some(({ id }) => id === 0);
    if (isFreed || graph.isDisposed || this.settings !== settingsNow()) return false;
    untraced(() => graph.run(bindings, numbers, false));
    for (const storage of this.written) storage.version += 1;
    return true;
  }

  dispose(): void {
    for (const storage of this.held) storage.release();
  }
}

/**
 * Calls a compiled function under `noGrad`, and keeps that call's graph to be launched again, as a CUDA
 * graph is in PyTorch. A replay does not run the body, so unlike a call it sees no change to JavaScript
 * state. It reads and writes the memory of the same tensors: give it new inputs with `copy_`. Random
 * ops draw afresh.
 */
export function capture<Args extends unknown[], Result>(
  compiled: (...args: Args) => Result,
  ...args: Args
): Capture<Result> {
  const owner = compilerOf(compiled)?.forward;
  if (!owner) throw badArgument('capture', 'compiled', 'a function from ft.compile', compiled);
  expectOutside('capture');
  const firstSerial = nextSerial();
  let [captured, events]: [CapturedRun | undefined, number] = [undefined, 0];
  const dispose = (): void => {
    captured?.dispose();
    captured = undefined;
  };
  owner.isCaptured = true;
  owner.broke = () => {
    events += 1;
    dispose();
  };
  owner.ran = (_work, _milliseconds, run) => {
    dispose();
    if (++events === 1 && run) captured = new CapturedRun(run, firstSerial);
  };
  try {
    return {
      result: noGrad(() => compiled(...args)),
      replay: () => (expectOutside('replay'), captured?.replay() ?? false),
      dispose,
      [Symbol.dispose]: dispose,
    };
  } catch (error) {
    dispose();
    throw error;
  } finally {
    owner.ran = owner.broke = owner.isCaptured = undefined;
  }
}
