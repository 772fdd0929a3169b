// What one fused kernel stores for a later one, the later can often compute again from less. A norm's
// gradient then reads the norm's input and a number for each row, and none of its intermediate results.
import type { Storage } from '../backend/storage';
import { BYTES, sameView, viewOf, type DType, type View } from '../backend/view';
import { countOf, denseStrides, repeatsElements } from '../core/shape';
import { hasEffect, neededSteps, perRowSteps, viewsBy, type Expression } from './expr';
import { coarsest, commonRefinement, fitsKernel, MAX_LOADS, seenAs } from './shapes';
import { note, read, slotOf, traceElements, write, type Scalar } from './trace';

/** What lies around the two kernels. */
export interface Surroundings {
  /** Whether a tensor that the earlier reads or writes is still so when the later has ended. */
  readonly isKept: (view: View, access: 'read' | 'write') => boolean;
  /** Whether the earlier must store it even if the later does not read it. */
  readonly isWanted: (storage: Storage) => boolean;
  readonly temporary: (bytes: number) => Storage;
}

/** Notes these steps of `from` again. `values` has their other operands, and gets theirs. */
function retrace(from: Expression, numbers: readonly number[], values: Map<number, Scalar>): void {
  for (const number of numbers) {
    const step = from.steps[number];
    const own = 'tensor' in step ? { ...step, tensor: slotOf(from.tensors[step.tensor]) } : step;
    const operands = step.operands.map((operand) => values.get(operand) as Scalar);
    values.set(number, note(own, step.exact, operands));
  }
}

const numbersOf = ({ steps }: Expression, kind: string): number[] =>
  [...steps.keys()].filter((number) => steps[number].kind === kind);

const tensorOf = ({ steps, tensors }: Expression, number: number): View =>
  tensors[(steps[number] as { tensor: number }).tensor];

/** Without the stores that are not wanted, and what only those need. */
export function pruned(from: Expression, isWanted: Surroundings['isWanted']): Expression {
  const effects = [...from.steps.keys()].filter((number) =>
    from.steps[number].kind === 'write'
      ? isWanted(tensorOf(from, number).storage)
      : hasEffect(from.steps[number]),
  );
  return traceElements(from.shape, () => retrace(from, neededSteps(from, effects), new Map()));
}

function reshaped(from: Expression, shape: Expression['shape']): Expression {
  const own = new Set([...viewsBy(from, 'read'), ...viewsBy(from, 'write')]);
  const tensors = from.tensors.map((view) => (own.has(view) ? seenAs(view, shape) : view));
  return { ...from, shape, tensors };
}

/** Set where it matters which elements form a row. */
function columnsOf(expression: Expression): number | undefined {
  const isPointwise = expression.steps.every((step) =>
    step.kind === 'accumulate'
      ? step.of === 'all'
      : ['read', 'write', 'constant', 'apply', 'convert', 'round'].includes(step.kind),
  );
  return isPointwise ? undefined : expression.shape.at(-1);
}

/** How a value of the earlier kernel would reach the later through memory. Costs are bytes for each point. */
interface Transfer {
  /** Undefined where it needs a new temporary, in `dtype`. */
  readonly view: View | undefined;
  readonly dtype: DType;
  readonly loads: number;
  readonly stores: number;
}

class Producer {
  readonly isPerRow: readonly boolean[];
  /** For each of the later kernel's whole reads of what this one stores, the step that is stored. */
  readonly supplied = new Map<number, number>();
  /** The stores that the later kernel can read, and the steps that they store. */
  private readonly stores: readonly { view: View; value: number }[];
  /** What else the later kernel reads. */
  private readonly loaded: View[] = [];

  /** The two expressions have one shape. */
  constructor(
    readonly expression: Expression,
    later: Expression,
    private readonly around: Surroundings,
  ) {
    this.isPerRow = perRowSteps(expression);
    this.stores = numbersOf(expression, 'write')
      .map((number) => ({
        view: tensorOf(expression, number),
        value: expression.steps[number].operands[0],
      }))
      .filter(({ view }) => around.isKept(view, 'write'));
    for (const number of numbersOf(later, 'read')) {
      const view = tensorOf(later, number);
      const store = this.stores.find((each) => sameView(each.view, view));
      if (store && !repeatsElements(view)) this.supplied.set(number, store.value);
      else this.loaded.push(view);
    }
  }

  transferOf(number: number): Transfer {
    const step = this.expression.steps[number];
    const source = step.kind === 'read' ? tensorOf(this.expression, number) : undefined;
    const isInput = source !== undefined && this.around.isKept(source, 'read');
    const view = isInput ? source : this.stores.find(({ value }) => value === number)?.view;
    const own = step.kind === 'round' ? step.dtype : step.exact ? 'int32' : 'float32';
    const dtype = (view ?? source)?.dtype ?? own;
    const bytes = this.isPerRow[number] || (view && repeatsElements(view)) ? 0 : BYTES[dtype];
    const isLoaded = view && this.loaded.some((other) => sameView(other, view));
    const isThere = isInput || (view && this.around.isWanted(view.storage));
    return { view, dtype, loads: isLoaded ? 0 : bytes, stores: isThere ? 0 : bytes };
  }

  /** Values for each row are cheap to store, and some took a pass over the row. */
  private canRepeat(number: number): boolean {
    const { kind } = this.expression.steps[number];
    if (kind === 'constant') return true;
    return !this.isPerRow[number] && ['apply', 'convert', 'round', 'multiplyAdd'].includes(kind);
  }

  /**
   * The values to transfer in place of those supplied, if any move fewer bytes and load no more. It goes back
   * through the steps, and tries each time what the later ones need of the earlier.
   */
  cheapestCut(): number[] | undefined {
    const [cut, most] = [new Set(this.supplied.values()), MAX_LOADS - this.loaded.length];
    const costsOf = (): [loads: number, all: number] => {
      const transfers = [...cut].map((number) => this.transferOf(number));
      const loads = transfers.reduce((sum, each) => sum + each.loads, 0);
      return [loads, transfers.reduce((sum, each) => sum + each.stores, loads)];
    };
    const [firstLoads, firstCost] = costsOf();
    let [best, least]: [number[] | undefined, number] = [undefined, firstCost];
    for (let number = Math.max(...cut); number >= 0; number--) {
      if (!cut.has(number) || !this.canRepeat(number)) continue;
      cut.delete(number);
      for (const operand of this.expression.steps[number].operands)
        if (this.expression.steps[operand].kind !== 'constant') cut.add(operand);
      const [loads, cost] = costsOf();
      if (cost < least && loads <= firstLoads && cut.size <= most) [best, least] = [[...cut], cost];
    }
    return best;
  }
}

/** Over the fewest dims, with the rows of `original`. */
function merged(from: Expression, original: Expression): Expression {
  const views = [...viewsBy(from, 'read'), ...viewsBy(from, 'write')];
  return reshaped(from, coarsest(from.shape, views, columnsOf(original)));
}

/** The two kernels, if the later does better to compute again what it reads. `pruned` then drops the stores. */
export function withRecomputed(
  earlier: Expression,
  later: Expression,
  around: Surroundings,
): [earlier: Expression, later: Expression] | undefined {
  if (countOf(earlier.shape) !== countOf(later.shape)) return undefined;
  const shape = commonRefinement([earlier.shape, later.shape]) ?? [];
  const keepsRows = [earlier, later].every((each) =>
    [undefined, shape.at(-1)].includes(columnsOf(each)),
  );
  if (shape.length === 0 || !keepsRows || !fitsKernel(shape)) return undefined;
  const [from, to] = [reshaped(earlier, shape), reshaped(later, shape)];

  const producer = new Producer(from, to, around);
  const [{ supplied }, cut] = [producer, producer.cheapestCut()];
  if (!cut) return undefined;

  const added = new Map<number, View>();
  const views = cut.map((number): View => {
    const { view, dtype } = producer.transferOf(number);
    if (view) return view;
    const own = producer.isPerRow[number] ? shape.with(-1, 1) : shape;
    const storage = around.temporary(countOf(own) * BYTES[dtype]);
    const strides = denseStrides(own).with(-1, producer.isPerRow[number] ? 0 : 1);
    added.set(number, viewOf({ storage, dtype, offset: 0, shape, strides }));
    return added.get(number) as View;
  });

  const storing = traceElements(shape, () => {
    const values = new Map<number, Scalar>();
    retrace(from, [...from.steps.keys()], values);
    for (const [number, view] of added) write(view, values.get(number) as Scalar);
  });
  const repeating = traceElements(shape, () => {
    const [values, repeated] = [new Map<number, Scalar>(), new Map<number, Scalar>()];
    const kept = numbersOf(to, 'read').filter((number) => !supplied.has(number));
    retrace(to, kept, values);
    cut.forEach((number, i) => {
      const same = kept.find((other) => sameView(tensorOf(to, other), views[i]));
      repeated.set(number, values.get(same ?? -1) ?? read(views[i]));
    });
    const needed = neededSteps(from, supplied.values(), (number) => repeated.has(number));
    retrace(from, needed, repeated);
    for (const [number, value] of supplied) values.set(number, repeated.get(value) as Scalar);
    const rest = [...to.steps.keys()].filter((number) => !values.has(number));
    retrace(to, rest, values);
  });
  return [merged(storing, earlier), merged(repeating, later)];
}
