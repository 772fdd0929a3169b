// An expression over [rows, columns] as CUDA or HIP source, in the primitives of native/gpu/fused.cuh.
// No number is ever written into the text, so that other numbers need no other code.
import type { SourceFile } from '../backend/addon-types';
import type { Parameter } from '../backend/generated-launch';
import type { Shape, View } from '../backend/view';
import { countOf } from '../core/shape';
import { int64s, STORED } from './emit';
import { hasEffect, isFallible, neededSteps, noForm, perRowSteps, reducesRow } from './expr';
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
function inPasses(expression: Expression, texts: readonly (string[] | Reduction)[]): string[] {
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
    const body = [...needed.flatMap((number) => texts[number] as string[]), ...last];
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
      ...own.flatMap((number) => {
        const text = texts[number];
        return 'finish' in text ? text.finish : text;
      }),
    ];
  });
  const effects = numbers.filter((number) => hasEffect(steps[number]));
  return [...statements.flat(), ...pass('walk.each_part(', effects, [])];
}

export class RowKernel {
  readonly source: SourceFile;
  /** For each `accumulate` step, a pointer to its partial sums or a `ColumnSums` must follow these. */
  readonly parameters: Parameter[] = [];
  /** Whether a block passes over each row several times, since it cannot hold one. */
  readonly hasPasses: boolean;
  /** How many of a row's elements each thread holds. */
  readonly lanes: number;
  /** Whether its strides allow the dense entry. */
  isDense: boolean;
  private readonly declarations: string[] = [];
  private readonly isPerRow: readonly boolean[];
  private accumulated = 0;
  private faultRecord: string | undefined;

  /** With `specialised`, the sizes are part of the source. */
  constructor(
    readonly expression: Expression,
    readonly sums: readonly Sum[],
    specialised: boolean,
  ) {
    const { shape, steps } = expression;
    const columns = shape[shape.length - 1];
    this.isDense = columns % WIDE === 0;
    this.isPerRow = perRowSteps(expression);
    this.hasPasses = columns > MAX_COLUMNS && steps.some(reducesRow);
    // Smaller teams repeat less of a row's own work, which pays unless the registers run short.
    const loads = steps.filter(({ kind }, i) => kind === 'read' && !this.isPerRow[i]).length;
    const isLight = steps.some(reducesRow) && !this.hasPasses && loads + sums.length <= LIGHT;
    this.lanes = isLight ? 2 * WIDE : WIDE;
    const sizes = padded(shape, 1).with(0, countOf(shape.slice(0, -1)));
    const space = specialised ? `{${sizes.join(', ')}}` : this.declare('Space', ...int64s(sizes));
    const texts = steps.map((step, number) => this.textOf(step, `v${number}`));
    const statements = this.hasPasses
      ? inPasses(expression, texts)
      : texts.flatMap((text) => ('start' in text ? [text.start, text.absorb, text.finish] : text));

    const targets = sums.map(({ of, out }) =>
      of === 'all' ? 'float*' : `ColumnSums<${STORED[out.dtype]}>`,
    );
    const declarations = [...this.declarations, ...targets.map((type, i) => `${type} target${i}`)];
    const names = declarations.map((declaration) => declaration.split(' ').at(-1));
    const lines = [
      `#define FT_LANES ${this.lanes}`,
      '#include "gpu/fused.cuh"',
      'namespace ft::gpu::fused {',
      'template <bool kDense>',
      `FT_DEVICE void run(${declarations.join(', ')}) {`,
      `  Walk<kDense, ${batchesOf(sums) > 1}, ${shape.length - 1}> walk(${space});`,
      ...sums.map((_, i) => `  Lanes<float> sum${i}{};`),
      '  while (walk.next_row()) {',
      ...statements.map((statement) => `    ${statement}`),
      '  }',
      ...sums.map(
        ({ of }, i) =>
          `  walk.${of === 'all' ? 'finish_total' : 'finish_columns'}(target${i}, sum${i});`,
      ),
      '}',
      ...ENTRIES.map(
        (entry) =>
          `extern "C" __global__ void __launch_bounds__(kMaxThreads) ${entry}(${declarations.join(', ')}) { run<${entry === 'dense'}>(${names.join(', ')}); }`,
      ),
      '}',
    ];
    this.source = { name: 'fused.cu', text: lines.join('\n') };
  }

  /** Declares a parameter of the kernel, whose fields are `fields`, and gives its name. */
  private declare(type: string, ...fields: Parameter[]): string {
    const name = `p${this.declarations.length}`;
    this.declarations.push(`${type} ${name}`);
    this.parameters.push(...fields);
    return name;
  }

  private faults(): string {
    return (this.faultRecord ??= this.declare('Fault*', ['faultRecord']));
  }

  private textOf(step: Step, name: string): string[] | Reduction {
    const type = step.exact ? 'int32_t' : 'float';
    const operands = step.operands.map((operand) => `v${operand}`).join(', ');
    const define = (value: string): string[] => [`const auto ${name} = ${value};`];
    const [state, [first, second]] = [`${name}_state`, step.operands];
    const reduction = (start: string, absorb: string, result: string): Reduction => ({
      start: `auto ${state} = ${start};`,
      absorb: `walk.${absorb};`,
      finish: define(`walk.${result}`)[0],
    });
    const { tensors } = this.expression;
    switch (step.kind) {
      case 'constant':
        return define(
          `spread(${this.declare(type, [step.exact ? 'int32' : 'float32', step.value])})`,
        );
      case 'apply': {
        if (step.fn === 'div' && !step.exact && this.isPerRow[second] && !this.isPerRow[first])
          return define(`divide_by_one(${operands})`);
        const apply = step.operands.every((i) => this.isPerRow[i]) ? 'apply_once' : 'apply';
        const value = define(`${apply}<ScalarFunction::${step.fn}, ${type}>(${operands})`);
        if (!isFallible(step)) return value;
        return [
          `walk.template check<ScalarFunction::${step.fn}>(${this.faults()}, ${operands});`,
          ...value,
        ];
      }
      case 'convert':
        return define(`apply<ScalarFunction::copy, ${type}>(${operands})`);
      case 'round':
        return define(`rounded<${STORED[step.dtype]}>(${operands})`);
      case 'read':
        return define(`${this.access('load', tensors[step.tensor])})`);
      case 'write': {
        // A store rounds too, and once is enough.
        const [view, value] = [tensors[step.tensor], this.expression.steps[first]];
        const isRounded = value.kind === 'round' && value.dtype === view.dtype;
        return [`${this.access('store', view)}, v${isRounded ? value.operands[0] : first});`];
      }
      case 'multiplyAdd':
        return define(`multiply_add(${operands})`);
      case 'column':
        return define('walk.columns()');
      case 'check':
        return define(`walk.check_index(${this.faults()}, ${operands})`);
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
          `absorb_exponentials(${state}, v${first})`,
          `template along_row<Sum>(${state}.sum_below(v${second}[0]))`,
        );
      case 'inverseRootMeanSquare':
        return reduction(
          'Squares::kStart',
          `absorb_squares(${state}, ${operands})`,
          `inverse_root_mean_square(${state}, ${this.declare('float', ['float32', step.eps])})`,
        );
      case 'dropout': {
        const settings = [
          this.declare('const RandomState*', ['pointer', tensors[step.tensor]]),
          this.declare('uint32_t', ['int32', Math.floor(step.p * 2 ** 32)]),
          this.declare('float', ['float32', 1 / (1 - step.p)]),
        ];
        return define(`walk.drop(${operands}, ${settings.join(', ')})`);
      }
      case 'accumulate':
        return [`walk.accumulate(sum${this.accumulated++}, ${operands});`];
      default:
        throw noForm(step);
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
    const operand = this.declare(`Operand<${STORED[view.dtype]}>`, pointer, ...int64s(strides));
    return `walk.${action}${perRow ? '_row' : ''}(${operand}`;
  }
}
