// On Hopper, makes a pointwise expression the epilogue of the products that it reads. Two that share an
// input, as a SwiGLU's do, become one.
import type { Launch } from '../../backend/kernels/launch';
import type { Storage } from '../../backend/storage';
import type { Shape, View } from '../../backend/view';
import { canFollowProducts, type Epilogue } from '../../ir/emit-epilogue';
import { ProductEmitter } from '../../ir/emit-product';
import { viewsBy, type Expression, type Step } from '../../ir/expr';
import { overMatrix } from '../../ir/matrix';
import { areAlike, operandsOf, type Hopper } from '../../ir/product';
import { rotationOver } from '../../ir/rotation';
import { measuring, type Statistic } from '../../ir/statistic';
import { usesByStorage } from '../../memory/uses';
import { FURTHEST_MOVE, isSumTask, summingOf, type Summing } from '../passes/product-sums';
import { isWhole, soleLaunch, type StorageTest } from '../passes/task';
import { touchesOf, type Planned } from './expressions';
import { GeneratedKernel, type Kernels } from './kernel';
import { storing, workOf, writtenByPart, type NamedPart, type Products } from './product-parts';
import { setSideBySide } from './side-by-side';

/** A product, and the place of its unit. */
type Source = Summing & { readonly place: number };

/** The same expression, which also stores what it reads of `kept`. */
function keeping(expression: Expression, kept: readonly Storage[]): Expression {
  const { steps, tensors } = expression;
  const stores = kept.map((storage): Step => {
    const number = steps.findIndex(
      (step) => step.kind === 'read' && tensors[step.tensor].storage === storage,
    );
    return { ...(steps[number] as Step & { tensor: number }), kind: 'write', operands: [number] };
  });
  return { ...expression, steps: [...steps, ...stores] };
}

class Joiner {
  readonly products: Products = new Map();
  private readonly uses: Map<Storage, number[]>;
  /** By serial, the place of the last writer so far. */
  private readonly writers = new Map<number, number>();

  constructor(
    private readonly plan: readonly Planned[],
    private readonly isLocal: StorageTest,
    private readonly chip: Hopper,
  ) {
    const touches = plan.map(touchesOf);
    this.uses = usesByStorage(touches);
    plan.forEach(({ unit: { tasks }, expression }, place) => {
      for (const { serial } of touches[place].writes) this.writers.set(serial, place);
      const [task] = tasks;
      if (isSumTask(task)) this.products.set(place, [storing(task.name, task.summing)]);
      else if (expression) this.join(place, expression);
      else this.rotate(place, soleLaunch(task, 'Rotary'));
    });
  }

  /** The product that filled `storage`, if it could wait until `place`. */
  private sourceOf(storage: Storage, tensors: readonly View[], at: number): Source | undefined {
    const uses = this.uses.get(storage) ?? [];
    const place = uses[uses.indexOf(at) - 1] as number | undefined;
    if (place === undefined || at - place > FURTHEST_MOVE) return undefined;
    const summing = summingOf(this.plan[place].unit.tasks[0], this.chip);
    if (summing?.out.storage !== storage || this.writers.get(storage.serial) !== place) return;
    const isIntact = operandsOf(summing.sum).every(
      (view) => (this.writers.get(view.storage.serial) ?? -1) < place,
    );
    const isReadWhole = tensors.every(
      (view) => view.storage !== storage || (isWhole(view) && view.dtype === summing.out.dtype),
    );
    return isIntact && isReadWhole && this.products.get(place)?.length !== 0
      ? { ...summing, place }
      : undefined;
  }

  private isWantedAfter(storage: Storage, place: number): boolean {
    const next = this.uses.get(storage)?.find((later) => later > place);
    if (next === undefined) return !this.isLocal(storage);
    const refill = summingOf(this.plan[next].unit.tasks[0], this.chip);
    return (
      refill?.out.storage !== storage || operandsOf(refill.sum).some((x) => x.storage === storage)
    );
  }

  private epilogueOf(
    place: number,
    expression: Expression,
    sources: Source[],
    statistic?: Statistic,
  ): Epilogue | undefined {
    const results = sources.map(({ out }) => out.storage);
    const kept = results.filter((storage) => this.isWantedAfter(storage, place));
    const totals = this.plan[place].unit.group?.sums ?? [];
    const epilogue = { expression: keeping(expression, kept), results, totals, statistic };
    return canFollowProducts(epilogue) ? epilogue : undefined;
  }

  private join(place: number, expression: Expression): void {
    const storages = new Set(viewsBy(expression, 'read').map(({ storage }) => storage));
    const sources = [...storages].flatMap(
      (each) => this.sourceOf(each, expression.tensors, place) ?? [],
    );
    if (sources.length === 0) return;
    const choices = sources.flatMap((first, i) => [
      [first],
      ...sources
        .slice(i + 1)
        .flatMap((other) => (areAlike(first.sum, other.sum) ? [[first, other]] : [])),
    ]);
    const [measured, statistic] = measuring(expression);
    const over = (shape: Shape): Expression | undefined => overMatrix(measured, shape);
    this.choose(place, choices, over, this.chip.timeOf(expression), statistic);
  }

  private rotate(place: number, rotary: Launch<'Rotary'> | undefined): void {
    const source = rotary && this.sourceOf(rotary.x.storage, [rotary.x], place);
    if (!source) return;
    const time = this.chip.timeToMove(2 * rotary.x.storage.bytes);
    this.choose(place, [[source]], (shape) => rotationOver(rotary, shape), time);
  }

  /** Takes the products that gain most from the unit as their epilogue, if any gain. Alone it takes `time`. */
  private choose(
    place: number,
    choices: readonly Source[][],
    over: (shape: Shape) => Expression | undefined,
    time: number,
    statistic?: Statistic,
  ): void {
    const { chip, plan } = this;
    let best: { gain: number; chosen: Source[]; epilogue: Epilogue } | undefined;
    for (const chosen of choices) {
      const sums = chosen.map(({ sum }) => sum);
      const expression = over(sums[0].shape);
      const epilogue = expression && this.epilogueOf(place, expression, chosen, statistic);
      if (!epilogue) continue;
      const apart = sums.reduce((total, sum) => total + chip.timeAlone(sum), time);
      const gain = apart - chip.ownTimeOf(workOf({ sums, epilogue }));
      if (gain > (best?.gain ?? 0)) best = { gain, chosen, epilogue };
    }
    if (!best) return;
    const places = [...best.chosen.map((source) => source.place), place];
    const names = places.flatMap((each) => plan[each].unit.tasks.map(({ name }) => name));
    for (const each of places) this.products.set(each, []);
    const sums = best.chosen.map(({ sum }) => sum);
    this.products.set(place, [{ name: names.join('+'), sums, epilogue: best.epilogue }]);
  }
}

/** `isLocal` says which storages nothing but these units looks at. */
export function productKernels(
  plan: readonly Planned[],
  isLocal: StorageTest,
  chip: Hopper,
): Kernels {
  const { products } = new Joiner(plan, isLocal, chip);
  setSideBySide(products, plan, chip);
  const kernelOf = (parts: readonly NamedPart[]): GeneratedKernel =>
    new GeneratedKernel(
      parts.map(({ name }) => name).join('+'),
      new ProductEmitter(parts, isLocal),
      parts.flatMap(writtenByPart),
    );
  return new Map(
    [...products].map(([place, parts]) => [place, parts.length > 0 ? kernelOf(parts) : null]),
  );
}
