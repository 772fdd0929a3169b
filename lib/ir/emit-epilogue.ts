// An expression on a product's tile, as a function of native/cuda/sm90/product_tile.cuh's `Tile`.
import type { Storage } from '../backend/storage';
import type { View } from '../backend/view';
import { int64s, nameOf, type Parameters } from './emitter';
import { viewsBy, type Expression, type Step } from './expr';
import { bytesAtPoint, MatrixEmitter } from './matrix';
import type { Sum } from './rows';
import type { Statistic } from './statistic';

/** Of each point, in a batch of rows. Two batches' loads then take 64 registers. */
const MOST_LOADED_BYTES = 16;
const MOST_BATCH = 4;

export interface Epilogue {
  /** Over the sums' shape. Where it reads one of `results`, it gets that sum. */
  readonly expression: Expression;
  readonly results: readonly Storage[];
  /** What its `accumulate` steps add to. */
  readonly totals: readonly Sum[];
  /** What its `measure` step leads to. */
  readonly statistic?: Statistic;
}

const loadsOf = ({ expression, results }: Epilogue): View[] =>
  viewsBy(expression, 'read').filter(({ storage }) => !results.includes(storage));

const differsByRow = ({ strides: [pitch] }: View): boolean => pitch !== 0;

const loadedBytes = (epilogue: Epilogue): number =>
  bytesAtPoint([
    ...loadsOf(epilogue).filter(differsByRow),
    ...viewsBy(epilogue.expression, 'readTiled'),
  ]);

/** What the kernel loads and stores after the products. */
export const movedBy = (epilogue: Epilogue): View[] => [
  ...loadsOf(epilogue),
  ...viewsBy(epilogue.expression, 'write'),
];

export const canFollowProducts = (epilogue: Epilogue): boolean =>
  epilogue.totals.every(({ of, batches }) => of === 'columns' && batches === 1) &&
  epilogue.expression.steps.every(({ kind }) => kind !== 'column') &&
  loadedBytes(epilogue) <= MOST_LOADED_BYTES;

/** How many of its rows a thread takes at a time. */
export const batchOf = (epilogue: Epilogue): number =>
  Math.min(2 ** Math.floor(Math.log2(MOST_LOADED_BYTES / loadedBytes(epilogue))), MOST_BATCH);

export class EpilogueEmitter extends MatrixEmitter {
  /** They use `tile` and `await_sums`. */
  readonly lines: readonly string[];
  private readonly cursors: { name: string; matrix: string; isRead: boolean }[] = [];
  private readonly constants: string[] = [];
  private accumulated = 0;

  /** `targets` names a `ColumnSums` for each of the totals, and then the statistic's `RowNorms`. */
  constructor(
    private readonly epilogue: Epilogue,
    private readonly targets: readonly string[],
    isAligned: (storage: Storage) => boolean,
    parameters: Parameters,
  ) {
    super(epilogue.expression, isAligned, parameters);
    const statements = this.steps.map((step, number) => this.statementOf(step, number));
    const { cursors } = this;
    const loads = (call: string): string =>
      cursors.map(({ name, isRead }) => (isRead ? `${name}.${call}; ` : '')).join('');
    this.lines = [
      ...this.constants.map((matrix, i) => `const auto constant${i} = tile.constant(${matrix});`),
      ...cursors.map(({ name, matrix }) => `auto ${name} = tile.cursor(${matrix});`),
      ...epilogue.totals.map((_, i) => `Pack<float, kWide> total${i}{};`),
      `${loads('start()')}await_sums();`,
      `tile.each_row([&] { ${loads('load_ahead(1)')}}, [&](int slot) {`,
      ...statements.map((statement) => `  ${statement}`),
      `}, [&] { ${cursors.map(({ name }) => `${name}.advance(); `).join('')}});`,
      ...epilogue.totals.map((_, i) => `tile.finish(${targets[i]}, total${i});`),
    ];
  }

  protected override fetched(step: Step): string {
    if (step.kind === 'rotateHalf')
      return `tile.rotate_half(${nameOf(step.operands[0])}, ${step.pairs})`;
    if (step.kind !== 'readTiled') return super.fetched(step);
    const table = this.tensors[step.tensor];
    const [matrix, sizes] = [
      this.declared(table),
      this.parameters.declare('Repeats', ...int64s(table.shape)),
    ];
    return `${this.cursorAt(`tile.repeated(${matrix}, ${sizes})`, true)}.value(slot)`;
  }

  protected override loaded(view: View): string {
    const sum = this.epilogue.results.indexOf(view.storage);
    if (sum >= 0) return `tile.sum(${sum}, slot)`;
    if (differsByRow(view)) return `${this.cursorAt(this.declared(view), true)}.value(slot)`;
    return `constant${this.constants.push(this.declared(view)) - 1}`;
  }

  private statementOf(step: Step, number: number): string {
    const value = nameOf(step.operands[0]);
    if (step.kind === 'write')
      return `${this.cursorAt(this.declared(this.tensors[step.tensor]), false)}.store(slot, ${value});`;
    if (step.kind === 'accumulate')
      return `tile.accumulate(total${this.accumulated++}, slot, ${value});`;
    if (step.kind === 'measure') return `tile.measure(${this.targets.at(-1)}, slot, ${value});`;
    return this.definitionOf(number);
  }

  private cursorAt(matrix: string, isRead: boolean): string {
    const name = `cursor${this.cursors.length}`;
    this.cursors.push({ name, matrix, isRead });
    return name;
  }
}
