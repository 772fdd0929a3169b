// An expression over [rows, columns] as a kernel in which a team of threads shares each row, with the
// loads, stores and reductions of native/gpu/fused.cuh.
import type { SourceFile } from '../backend/addon-types';
import type { Parameter } from '../backend/generated-launch';
import type { Shape, View } from '../backend/view';
import { countOf } from '../core/shape';
import { divisorOf, divisorParameters, Emitter, int64s, nameOf, namesOf } from './emitter';
import { Parameters, STORED, type Applied } from './emitter';
import { hasEffect, neededSteps, noForm, perRowSteps, reducesRow } from './expr';
import type { Expression, Step } from './expr';
import { batchesOf, type Sum } from './rows';

/** As kWide in native/gpu: the elements that a thread moves at once. */
const WIDE = 8;
/** How many whole rows a thread may load or sum, and still take twice as many elements. */
const LIGHT = 4;
/** The longest row that one block holds in registers. */
export const MAX_COLUMNS = 4096;
/** Rows are up to three dims of `Space` in native/gpu/fused.cuh, and the columns are one. */
export const RANK = 4;

/** The first moves each thread's elements as a vector, and the second takes any strides and alignment. */
export const ENTRIES = ['dense', 'strided'];

/** Sizes or strides of any rank as the kernel's four: the rows' first dim stays first. */
function padded(values: Shape, filler: number): number[] {
  const [first = filler, ...inner] = values.slice(0, -1);
  const missing = new Array<number>(RANK - 2 - inner.length).fill(filler);
  return [first, ...missing, ...inner, values[values.length - 1]];
}

/** A reduction's text: its state, what each part of the row does to that, and its result. */
interface Reduction {
  readonly start: string;
  readonly absorb: string;
  readonly finish: string;
}

/**
 * Each pass over a long row computes again what its reductions need, and the last has the effects.
 * Values that are the same all along the row are computed once, between the passes.
 */
function inPasses(expression: Expression, texts: readonly (string | Reduction)[]): string[] {
  const { steps } = expression;
  const isPerRow = perRowSteps(expression);
  /** How many passes come before each step can run. */
  const levels: number[] = [];
  for (const step of steps) {
    const operands = step.kind === 'sumOfExponentials' ? step.operands.slice(0, 1) : step.operands;
    levels.push(Math.max(0, ...operands.map((i) => levels[i])) + Number(reducesRow(step)));
  }
  const pass = (opening: string, roots: readonly number[], last: readonly string[]): string[] => {
    const needed = neededSteps(expression, roots, (number) => isPerRow[number]);
    const body = [...needed.map((number) => texts[number] as string), ...last];
    return body.length > 0 ? [`${opening}[&] {`, ...body.map((line) => `  ${line}`), '});'] : [];
  };
  const reduce = (opening: string, numbers: readonly number[]): string[] => {
    const own = numbers.map((number) => texts[number] as Reduction);
    const values = numbers.map((number) => steps[number].operands[0]);
    const absorbs = own.map(({ absorb }) => absorb);
    return [...own.map(({ start }) => start), ...pass(opening, values, absorbs)];
  };

  const numbers = [...steps.keys()];
  const statements = Array.from({ length: Math.max(...levels) + 1 }, (_, level) => {
    const own = numbers.filter((number) => levels[number] === level && isPerRow[number]);
    const picks = own.filter((number) => steps[number].kind === 'atColumn');
    const whole = own.filter((number) => reducesRow(steps[number]) && !picks.includes(number));
    return [
      ...reduce('walk.each_part(', whole),
      ...picks.flatMap((pick) => reduce(`walk.part_with(v${steps[pick].operands[1]}, `, [pick])),
      ...own.map((number) => {
        const text = texts[number];
        return typeof text === 'string' ? text : text.finish;
      }),
    ];
  });
  const effects = numbers.filter((number) => hasEffect(steps[number]));
  return [...statements.flat(), ...pass('walk.each_part(', effects, [])];
}

export class RowKernel extends Emitter {
  readonly source: SourceFile;
  /** For each `accumulate` step, a pointer to its partial sums or a `ColumnSums` must follow these. */
  readonly parameters = new Parameters();
  /** Whether a block passes over each row several times, since it cannot hold one. */
  readonly hasPasses: boolean;
  /** How many of a row's elements each thread holds. */
  readonly lanes: number;
  /** Whether its strides allow the dense entry. */
  isDense: boolean;
  private accumulated = 0;

  /** With `specialised`, the sizes are part of the source. */
  constructor(
    readonly expression: Expression,
    readonly sums: readonly Sum[],
    specialised: boolean,
  ) {
    super(expression.steps, expression.tensors);
    const { shape, steps } = expression;
    const columns = shape[shape.length - 1];
    this.isDense = columns % WIDE === 0;
    this.hasPasses = columns > MAX_COLUMNS && steps.some(reducesRow);
    // Smaller teams repeat less of a row's own work, which pays unless the registers run short.
    const isPerRow = perRowSteps(expression);
    const loads = steps.filter(
      ({ kind }, i) => ['read', 'gatherRow'].includes(kind) && !isPerRow[i],
    ).length;
    const isLight = steps.some(reducesRow) && !this.hasPasses && loads + sums.length <= LIGHT;
    this.lanes = isLight ? 2 * WIDE : WIDE;
    const space = this.spaceOf(shape, specialised);
    const texts = steps.map((step, number) => this.textOf(step, number));
    const statements = this.hasPasses
      ? inPasses(expression, texts)
      : texts.flatMap((text) =>
          typeof text === 'string' ? text : [text.start, text.absorb, text.finish],
        );

    const targets = sums.map(({ of, out }) =>
      this.parameters.declare(of === 'all' ? 'TotalSums' : `ColumnSums<${STORED[out.dtype]}>`),
    );
    const [declarations, names] = [this.parameters.declarations, this.parameters.names].map(
      (list) => list.join(', '),
    );
    const lines = [
      `#define FT_LANES ${this.lanes}`,
      '#include "gpu/fused.cuh"',
      'namespace ft::gpu::fused {',
      'template <bool kDense>',
      `FT_DEVICE void run(${declarations}) {`,
      `  Walk<kDense, ${batchesOf(sums) > 1}, ${shape.length - 1}> walk(${space});`,
      ...sums.map((_, i) => `  Lanes<float> sum${i}{};`),
      '  while (walk.next_row()) {',
      ...statements.map((statement) => `    ${statement}`),
      '  }',
      ...targets.map((target, i) => `  walk.finish(${target}, sum${i});`),
      '}',
      ...ENTRIES.map(
        (entry) =>
          `extern "C" __global__ void __launch_bounds__(kMaxThreads) ${entry}(${declarations}) { run<${entry === 'dense'}>(${names}); }`,
      ),
      '}',
    ];
    this.source = { name: 'fused.cu', text: lines.join('\n') };
  }

  protected override checked(result: string, { fn, operands }: Applied): string {
    return `walk.template checked<ScalarFunction::${fn}>(${result}, ${this.parameters.faults()}, ${namesOf(operands)})`;
  }

  protected override fetched(step: Step): string {
    const { parameters, tensors } = this;
    const operands = namesOf(step.operands);
    switch (step.kind) {
      case 'constant':
        return parameters.number(step.value, step.exact);
      case 'read':
        return `${this.access('load', tensors[step.tensor])})`;
      case 'gatherRow': {
        const table = tensors[step.tensor];
        const type = `Operand<${STORED[table.dtype]}>`;
        const operand = parameters.declare(
          type,
          ['widePointer', table],
          ...int64s(padded(table.strides, 0)),
        );
        return `walk.gather(${operand}, ${operands})`;
      }
      case 'column':
        return 'walk.columns()';
      case 'check':
        return `walk.checked_index(${operands}, ${parameters.faults()})`;
      case 'dropout': {
        const settings = [
          parameters.declare('RandomState*', ['pointer', tensors[step.tensor]]),
          parameters.declare('uint32_t', ['int32', Math.floor(step.p * 2 ** 32)]),
          parameters.number(1 / (1 - step.p), false),
        ];
        return `walk.drop(${operands}, ${settings.join(', ')})`;
      }
      default:
        throw noForm(step);
    }
  }

  private spaceOf(shape: Shape, specialised: boolean): string {
    const [, middle, inner, columns] = padded(shape, 1);
    const [sizes, dims] = [
      [countOf(shape.slice(0, -1)), columns],
      [middle, inner],
    ];
    return specialised
      ? `{${[...sizes, ...dims.flatMap(divisorOf)].join(', ')}}`
      : this.parameters.declare('Space', ...int64s(sizes), ...dims.flatMap(divisorParameters));
  }

  private textOf(step: Step, number: number): string | Reduction {
    const operands = namesOf(step.operands);
    const [state, [first, second]] = [`${nameOf(number)}_state`, step.operands.map(nameOf)];
    const reduction = (start: string, absorb: string, result: string): Reduction => ({
      start: `auto ${state} = ${start};`,
      absorb: `walk.${absorb};`,
      finish: this.definitionOf(number, `walk.${result}`),
    });
    switch (step.kind) {
      case 'write':
        return `${this.access('store', this.tensors[step.tensor])}, ${first});`;
      case 'accumulate':
        return `walk.accumulate(sum${this.accumulated++}, ${operands});`;
      case 'alongRow':
        return reduction(
          `${step.combine}::kStart`,
          `template absorb<${step.combine}>(${state}, ${operands})`,
          `template along_row<${step.combine}>(${state})`,
        );
      case 'atColumn':
        return reduction(
          'Max::kStart',
          `absorb_column(${state}, ${operands})`,
          `template along_row<Max>(${state})`,
        );
      case 'sumOfExponentials':
        return reduction(
          'Exponentials{}',
          `absorb_exponentials(${state}, ${first})`,
          `template along_row<Sum>(${state}.sum_below(${second}))`,
        );
      case 'inverseRootMeanSquare':
        return reduction(
          'Squares::kStart',
          `absorb_squares(${state}, ${operands})`,
          `inverse_root_mean_square(${state}, ${this.parameters.number(step.eps, false)})`,
        );
      default:
        return this.definitionOf(number);
    }
  }

  /** The call of a load or a store, as far as its first argument. */
  private access(action: 'load' | 'store', view: View): string {
    const strides = padded(
      view.strides.map((stride, dim) => (view.shape[dim] > 1 ? stride : 0)),
      0,
    );
    const perRow = strides[RANK - 1] === 0;
    if (!perRow) {
      this.isDense &&=
        strides[RANK - 1] === 1 && strides.slice(0, -1).every((stride) => stride % WIDE === 0);
    }
    const pointer: Parameter = [perRow ? 'pointer' : 'widePointer', view];
    const type = `Operand<${STORED[view.dtype]}>`;
    const operand = this.parameters.declare(type, pointer, ...int64s(strides));
    return `walk.${action}${perRow ? '_row' : ''}(${operand}`;
  }
}
