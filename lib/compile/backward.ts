// Makes a compiled function's results differentiable. The trace's own history is kept, and is traced
// backwards when gradients first arrive: once for each pattern of them, so none is stood in for by zeros.
import type { Place } from '../backend/launch';
import type { Storage } from '../backend/storage';
import { viewOf, type View } from '../backend/view';
import { propagate } from '../core/autograd';
import { Node, reachableFrom, sourcesBehind, type Saved, type Source } from '../core/history';
import { mode, untraced } from '../core/mode';
import { expectCurrentHistory, inputOf } from '../core/record';
import { keep } from '../core/scope';
import { Tensor } from '../core/tensor';
import { refuseBreakInBackward } from './breaks';
import { Executable, type Workshop } from './executable';
import { Inputs, Places, resolve, type Outsider } from './inputs';
import { Trace } from './trace';

interface Pass {
  readonly standIns: readonly Tensor[];
  readonly executable: Executable;
  readonly results: readonly (View | undefined)[];
}

export class CompiledBackward {
  /** The storages that the backward pass reads. */
  readonly saved: readonly Storage[];
  private readonly targets: readonly Tensor[];
  private readonly outsiders: readonly Outsider[];
  private readonly token: object;
  private readonly passes = new Map<string, Pass>();

  /**
   * Call this within the trace. A result whose history a backward pass has already spent, as a
   * training step's loss, is left out; if none is left, so is the whole.
   */
  static of(
    trace: Trace,
    results: readonly Tensor[],
    workshop: Workshop,
  ): CompiledBackward | undefined {
    const roots = results.map((result) => {
      expectCurrentHistory('compile', 'a result', result);
      return result.requiresGrad && !reachableFrom([result.source()]).some(({ spent }) => spent)
        ? result.source()
        : undefined;
    });
    const backward = new CompiledBackward(trace, roots, workshop);
    return mode.grad && backward.targets.length > 0 ? backward : undefined;
  }

  private constructor(
    trace: Trace,
    private readonly roots: readonly (Source | undefined)[],
    private readonly workshop: Workshop,
  ) {
    const present = roots.filter((root) => root !== undefined);
    this.targets = [...sourcesBehind(present)].filter(
      (source): source is Tensor => source instanceof Tensor && trace.observe(source),
    );
    this.outsiders = this.targets.map((target) => trace.outsider(target));
    this.token = trace.token;

    const saved = reachableFrom(present).flatMap((node) => (node.retain(), node.saved));
    this.saved = [...new Set(saved.map(({ tensor }) => tensor.storage))];
    // From here each call's own node checks the versions. What is already stale stays so.
    for (const entry of saved)
      entry.version = entry.version === entry.tensor.storage.version ? undefined : -1;
  }

  /** Gives one call's results their history. */
  attach(results: readonly Tensor[], args: Inputs, places: Places): void {
    const inputs = this.outsiders.map((outsider) => resolve(outsider, args));
    for (const input of inputs) expectCurrentHistory('compile', 'an input', input);
    const where = this.saved.map((storage) => places.of(storage));
    const saved = where.map(({ storage }): Saved => {
      const tensor = keep(
        new Tensor({ storage, offset: 0, shape: [0], strides: [1], dtype: 'bool' }),
      );
      return { name: 'a tensor that it read or returned', tensor, version: storage.version };
    });
    const node = new Node(
      'a compiled function',
      inputs.map(inputOf),
      results.length,
      saved,
      this.run.bind(this, where),
    );
    results.forEach((result, i) => this.roots[i] && result.setOrigin(node.outputs[i]));
  }

  private run(
    where: readonly Place[],
    grads: readonly (Tensor | null)[],
    needed: readonly boolean[],
  ): (Tensor | undefined)[] {
    mode.tracer?.hostRead('The backward pass of another compiled call');
    const inputs = new Inputs(grads.filter((grad) => grad !== null));
    const key = `${grads.map(Boolean).join()} ${needed.join()} ${mode.deterministic} ${inputs.signature()}`;
    const pass = this.passes.get(key) ?? this.trace(inputs, grads, needed);
    this.passes.set(key, pass);

    const places = new Places(this.saved.map((storage, i) => [storage, where[i]]));
    inputs.bind(pass.standIns, places);
    const collect = (): (Tensor | undefined)[] =>
      pass.results.map((view) => view && places.tensor(view));
    return untraced(() => pass.executable.run(places, collect));
  }

  private trace(
    inputs: Inputs,
    grads: readonly (Tensor | null)[],
    needed: readonly boolean[],
  ): Pass {
    const trace = new Trace(inputs, { parent: this.token, onBreak: refuseBreakInBackward });
    const wanted = new Set<Source>(this.targets.filter((_, i) => needed[i]));
    const roots = this.roots
      .filter((_, i) => grads[i])
      .map((source, i) => ({ source: source as Source, grad: trace.standIns[i] }));
    let results: Pass['results'] = [];
    trace.run(() => {
      const found = propagate(roots, (source) => wanted.has(source), true);
      results = this.targets.map((target) => found.get(target)).map((grad) => grad && viewOf(grad));
    });
    const executable = new Executable(
      trace,
      results.flatMap((view) => view?.storage ?? []),
      this.workshop,
    );
    return { standIns: trace.standIns, executable, results };
  }
}
