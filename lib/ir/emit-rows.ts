// An expression over [rows, columns] as CUDA or HIP source, in the primitives of native/gpu/fused.cuh.
// No number is ever written into the text, so that other numbers need no other code.
import type { SourceFile } from '../backend/addon-types';
import type { Parameter } from '../backend/generated-launch';
import type { Shape, View } from '../backend/view';
import { countOf } from '../core/shape';
import { int64s, STORED } from './emit';
import { isFallible, noForm, type Expression, type Step } from './expr';

/** As in native/gpu: kWide and kMaxThreads. */
export const LANES = 8;
export const MAX_THREADS = 512;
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

export class RowKernel {
  readonly source: SourceFile;
  /** A pointer to the partial sums of each `accumulate` step must follow these. */
  readonly parameters: Parameter[] = [];
  /** Whether its strides allow the dense entry. */
  isDense: boolean;
  private readonly declarations: string[] = [];
  private readonly sums: ('columns' | 'all')[] = [];
  private faultRecord: string | undefined;

  /** With `specialised`, the sizes are part of the source. */
  constructor(
    private readonly expression: Expression,
    specialised: boolean,
  ) {
    const { shape, steps } = expression;
    this.isDense = shape[shape.length - 1] % LANES === 0;
    const sizes = padded(shape, 1).with(0, countOf(shape.slice(0, -1)));
    const space = specialised ? `{${sizes.join(', ')}}` : this.declare('Space', ...int64s(sizes));
    const statements = steps.flatMap((step, number) => this.statementsOf(step, `v${number}`));

    const { sums } = this;
    const declarations = [...this.declarations, ...sums.map((_, i) => `float* partial${i}`)];
    const names = declarations.map((declaration) => declaration.split(' ').at(-1));
    const lines = [
      '#include "gpu/fused.cuh"',
      'namespace ft::gpu::fused {',
      'template <bool kDense>',
      `FT_DEVICE void run(${declarations.join(', ')}) {`,
      `  Walk<kDense> walk(${space});`,
      ...sums.map((_, i) => `  Lanes<float> sum${i}{};`),
      '  while (walk.next_row()) {',
      ...statements.map((statement) => `    ${statement}`),
      '  }',
      ...sums.map(
        (of, i) =>
          `  walk.${of === 'all' ? 'finish_total' : 'finish_columns'}(partial${i}, sum${i});`,
      ),
      '}',
      ...ENTRIES.map(
        (entry) =>
          `extern "C" __global__ void __launch_bounds__(${MAX_THREADS}) ${entry}(${declarations.join(', ')}) { run<${entry === 'dense'}>(${names.join(', ')}); }`,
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

  private statementsOf(step: Step, name: string): string[] {
    const type = step.exact ? 'int32_t' : 'float';
    const operands = step.operands.map((operand) => `v${operand}`).join(', ');
    const define = (value: string): string[] => [`const auto ${name} = ${value};`];
    const { tensors } = this.expression;
    switch (step.kind) {
      case 'constant':
        return define(
          `spread(${this.declare(type, [step.exact ? 'int32' : 'float32', step.value])})`,
        );
      case 'apply': {
        const value = define(`apply<ScalarFunction::${step.fn}, ${type}>(${operands})`);
        if (!isFallible(step)) return value;
        const record = (this.faultRecord ??= this.declare('Fault*', ['faultRecord']));
        return [
          `walk.template check<ScalarFunction::${step.fn}>(${record}, ${operands});`,
          ...value,
        ];
      }
      case 'convert':
        return define(`apply<ScalarFunction::copy, ${type}>(${operands})`);
      case 'round':
        return define(`rounded<${STORED[step.dtype]}>(${operands})`);
      case 'read':
        return define(`${this.access('load', tensors[step.tensor])})`);
      case 'write':
        return [`${this.access('store', tensors[step.tensor])}, ${operands});`];
      case 'multiplyAdd':
        return define(`multiply_add(${operands})`);
      case 'alongRow':
        return define(`walk.template along_row<${step.combine}>(${operands})`);
      case 'inverseRootMeanSquare':
        return define(
          `walk.inverse_root_mean_square(${operands}, ${this.declare('float', ['float32', step.eps])})`,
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
        return [`walk.accumulate(sum${this.sums.push(step.of) - 1}, ${operands});`];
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
        strides[RANK - 1] === 1 && strides.slice(0, -1).every((stride) => stride % LANES === 0);
    }
    const pointer: Parameter = [perRow ? 'pointer' : 'widePointer', view];
    const operand = this.declare(`Operand<${STORED[view.dtype]}>`, pointer, ...int64s(strides));
    return `walk.${action}${perRow ? '_row' : ''}(${operand}`;
  }
}
