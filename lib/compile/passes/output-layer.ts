// Runs an output layer, its cross-entropy and their gradients a block of rows at a time, so that the
// whole logits never exist. It computes nothing twice. With or without blocks, the losses and their
// gradient become one kernel.
import type { Launch } from '../../backend/kernels/launch';
import type { Storage } from '../../backend/storage';
import { BYTES, viewOf, type DType, type Shape, type View } from '../../backend/view';
import { countOf, newView, sameShape } from '../../core/shape';
import { usesByStorage } from '../../memory/uses';
import {
  Footprint,
  isWhole,
  pointwiseViews,
  soleLaunch,
  taskOf,
  type StorageTest,
  type Task,
} from './task';
import type { Temporaries } from './temporaries';

export interface BlockLimits {
  /** A block's rows are a multiple of this, and at least `rows`. */
  readonly unit: number;
  readonly rows: number;
  /** Of a block's input. Its gradient is a product of this size, which must fill a GPU. */
  readonly elements: number;
  readonly savedBytes: number;
}

const LIMITS: BlockLimits = { unit: 256, rows: 2048, elements: 2 ** 22, savedBytes: 2 ** 28 };

type Product = Launch<'Matmul'>;

interface OutputLayer {
  readonly logits: Product;
  readonly loss: Launch<'CrossEntropy'>;
  readonly gradient: Launch<'CrossEntropyBackward'>;
  /** The products that give the input's gradient, and the weight's, which is a sum over the rows. */
  readonly ofInput?: Product;
  readonly ofWeight?: Product;
  readonly ofBias?: Launch<'Reduce'>;
  /** The float32 tensor that the weight's gradient is cast to, if that is all that it is for. */
  readonly widened?: View;
  /** Of the tasks above. The first three are in order. */
  readonly places: readonly number[];
}

function layerAt(
  tasks: readonly Task[],
  place: number,
  uses: ReadonlyMap<Storage, readonly number[]>,
  isLocal: StorageTest,
): OutputLayer | undefined {
  const gradient = soleLaunch(tasks[place], 'CrossEntropyBackward');
  if (!gradient) return undefined;
  const wholes = [gradient.logits, gradient.dLogits];
  if (!wholes.every((view) => isWhole(view) && isLocal(view.storage))) return undefined;
  const [before = [], [, ...after] = []] = wholes.map(({ storage }) => uses.get(storage));
  const logits = before.length === 3 ? soleLaunch(tasks[before[0]], 'Matmul') : undefined;
  const loss = logits && soleLaunch(tasks[before[1]], 'CrossEntropy');
  if (!logits || !loss || !isWhole(loss.logits) || loss.lse.storage !== gradient.lse.storage)
    return;
  const [batch, rows, classes] = logits.out.shape;
  if (batch !== 1 || classes !== loss.logits.shape.at(-1) || rows === classes) return undefined;

  const products = after.flatMap((later) => soleLaunch(tasks[later], 'Matmul') ?? []);
  const hasRowsIn = ({ storage, shape, strides }: View, dim: 1 | 2): boolean =>
    storage === gradient.dLogits.storage &&
    countOf(shape) === rows * classes &&
    [shape[dim], strides[dim], strides[3 - dim]].join() === [rows, classes, 1].join();
  const isPlain = ({ a, b, bias, out }: Product): boolean =>
    a.storage !== b.storage && !bias && isWhole(out);
  const ofInput = products.find((each) => isPlain(each) && hasRowsIn(each.a, 1));
  const ofWeight = products.find(
    (each) => isPlain(each) && (hasRowsIn(each.a, 2) || hasRowsIn(each.b, 1)),
  );
  const ofBias = after
    .flatMap((later) => soleLaunch(tasks[later], 'Reduce') ?? [])
    .find(({ kind, x }) => kind === 'sum' && isWhole(x) && sameShape(x.shape, [1, rows, classes]));
  if (after.length === 0 || [ofInput, ofWeight, ofBias].filter(Boolean).length < after.length)
    return;
  const [, cast, other] =
    (ofWeight && isLocal(ofWeight.out.storage) && uses.get(ofWeight.out.storage)) || [];
  const [out, input] = (tasks[cast]?.name === 'cast' && pointwiseViews(tasks[cast])) || [];
  const isWidened = out?.dtype === 'float32' && isWhole(out) && input && isWhole(input) && !other;
  const places = [...before, ...after, ...(isWidened ? [cast] : [])];
  return {
    logits,
    loss,
    gradient,
    ofInput,
    ofWeight,
    ofBias,
    widened: isWidened ? out : undefined,
    places,
  };
}

/** Undefined where blocks would save too little. */
function blockRowsOf({ logits, ofWeight }: OutputLayer, limits: BlockLimits): number | undefined {
  const [, rows, width] = logits.a.shape;
  const blocks = Math.round(rows / Math.max(limits.rows, limits.elements / width));
  const size = Math.ceil(rows / blocks / limits.unit) * limits.unit;
  // The weight's gradient is summed in float32.
  const added = ofWeight ? countOf(ofWeight.out.shape) * BYTES.float32 : 0;
  const saved = logits.out.storage.bytes * (1 - size / rows) - added;
  return saved >= limits.savedBytes ? size : undefined;
}

function lossAndGradient(
  loss: Launch<'CrossEntropy'>,
  { dLosses, dLogits }: Pick<Launch<'CrossEntropyBackward'>, 'dLosses' | 'dLogits'>,
): Task {
  const launch: Launch = { kernel: 'CrossEntropyAndGradient', loss, dLosses, dLogits };
  const writes = [loss.losses, loss.lse, loss.residuals, dLogits].map(({ storage }) => storage);
  return taskOf('crossEntropy+crossEntropyBackward', dLogits.storage.device, [launch], writes);
}

function inBlocks(layer: OutputLayer, size: number, temporaries: Temporaries): Task[] {
  const { logits, loss, gradient, ofInput, ofWeight, ofBias, widened } = layer;
  const [{ device }, [, rows, classes]] = [logits.out.storage, logits.out.shape];
  const fresh = (shape: Shape, dtype: DType): View => {
    const view = newView(device, shape, dtype);
    temporaries.add(view.storage);
    return view;
  };
  const tasks: Task[] = [];
  const add = (name: string, launch: Launch, ...written: View[]): void =>
    void tasks.push(
      taskOf(
        name,
        device,
        [launch],
        written.map(({ storage }) => storage),
      ),
    );
  const cast = (out: View, x: View): void =>
    add('cast', { kernel: 'Pointwise', fn: 'copy', exact: false, out, inputs: [x] }, out);

  const term = ofWeight && fresh(ofWeight.out.shape, ofWeight.out.dtype);
  const total =
    term &&
    (widened
      ? viewOf(widened, { shape: term.shape, strides: term.strides })
      : fresh(term.shape, 'float32'));
  const biasTerms = ofBias && fresh([1, Math.ceil(rows / size), classes], 'float32');
  for (let first = 0; first < rows; first += size) {
    const count = Math.min(size, rows - first);
    const [own, dOwn] = [0, 1].map(() => fresh([1, count, classes], logits.out.dtype));
    const part = (view: View, dim: number): View => {
      const isGradient = view.storage === gradient.dLogits.storage;
      const offset = isGradient ? 0 : view.offset + first * view.strides[dim];
      const storage = isGradient ? dOwn.storage : view.storage;
      return { ...viewOf(view, { offset, shape: view.shape.with(dim, count) }), storage };
    };
    const byRow = (view: View): View => part(viewOf(view, { shape: [rows], strides: [1] }), 0);
    const [losses, lse, residuals] = [loss.losses, loss.lse, loss.residuals].map(byRow);
    const [targets, dLosses] = [loss.targets, gradient.dLosses].map(byRow);
    add('linear', { ...logits, a: part(logits.a, 1), out: own }, own);
    const ofBlock = { ...loss, logits: own, targets, losses, lse, residuals };
    tasks.push(lossAndGradient(ofBlock, { dLosses, dLogits: dOwn }));
    if (ofInput)
      add('matmul', { ...ofInput, a: part(ofInput.a, 1), out: part(ofInput.out, 1) }, ofInput.out);
    if (ofBias && biasTerms) {
      const out = viewOf(biasTerms, {
        offset: (first / size) * classes,
        shape: [classes],
        strides: [1],
      });
      add('sum', { ...ofBias, x: dOwn, out, scale: 1 }, out);
    }
    if (!ofWeight || !term || !total) continue;
    const product = { ...ofWeight, a: part(ofWeight.a, 2), b: part(ofWeight.b, 1), out: total };
    if (first > 0) add('matmul+add', { kernel: 'AddMatmul', product }, total);
    else {
      add('matmul', { ...product, out: term }, term);
      cast(total, term);
    }
  }
  if (ofWeight && total && !widened) cast(ofWeight.out, total);
  if (ofBias && biasTerms) add('sum', { ...ofBias, x: biasTerms }, ofBias.out);
  return tasks;
}

/**
 * The tasks with `blocks` in the place of the layer's. Those between that need the losses follow them.
 * Undefined if the gradient depends on one of those, or an operand changes meanwhile.
 */
function replaced(
  tasks: readonly Task[],
  places: OutputLayer['places'],
  blocks: Task[],
): Task[] | undefined {
  const [first, turn, last] = [places[0], places[2], Math.max(...places)];
  const [upstream, later] = [new Footprint(), new Footprint()];
  const [before, after]: Task[][] = [[], []];
  for (const [i, task] of tasks.slice(first, last + 1).entries()) {
    if (places.includes(first + i)) {
      if (later.conflictsWith(task)) return undefined;
      upstream.add(task);
    } else if (first + i > turn || upstream.conflictsWith(task)) {
      after.push(task);
      for (const footprint of [upstream, later]) footprint.add(task);
    } else before.push(task);
  }
  return [...tasks.slice(0, first), ...before, ...blocks, ...after, ...tasks.slice(last + 1)];
}

/** `isLocal` says which storages nothing but these tasks looks at. */
export function withBlockedOutputLayers(
  given: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
  limits = LIMITS,
): readonly Task[] {
  let [tasks, uses] = [given, usesByStorage(given)];
  for (const task of given.filter((each) => soleLaunch(each, 'CrossEntropyBackward'))) {
    const layer = layerAt(tasks, uses.get(task.writes[0])?.[0] as number, uses, isLocal);
    if (!layer) continue;
    const size = blockRowsOf(layer, limits);
    const { loss, gradient, places } = layer;
    const changed =
      (size && replaced(tasks, places, inBlocks(layer, size, temporaries))) ||
      replaced(tasks, places.slice(0, 3), [tasks[places[0]], lossAndGradient(loss, gradient)]);
    if (changed) [tasks, uses] = [changed, usesByStorage(changed)];
  }
  return tasks;
}
