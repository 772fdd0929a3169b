// An expression as CUDA or HIP source, in the primitives of native/gpu/expression.cuh. Sizes, strides and
// numbers are parameters, so that only ranks and dtypes need other code.
import type { SourceFile } from '../backend/addon-types';
import { modulesOf, targetOf } from '../backend/code';
import { generatedLaunch, type Parameter } from '../backend/generated-launch';
import type { Device } from '../backend/device';
import type { Launch } from '../backend/kernels/launch';
import type { DType } from '../backend/view';
import { countOf } from '../core/shape';
import { isFallible, noForm, type Expression, type Step } from './expr';

/** As in native/gpu/expression.cuh. */
const THREADS = 256;

/** No generated kernel has a float8 tensor. */
export const STORED: Readonly<Partial<Record<DType, string>>> = {
  float32: 'float',
  float16: 'Float16',
  bfloat16: 'BFloat16',
  int32: 'int32_t',
  bool: 'bool',
  uint8: 'uint8_t',
  int8: 'signed char',
};

export const int64s = (values: readonly number[]): Parameter[] =>
  values.map((value) => ['int64', value]);

/** With `reports`, int32 arithmetic reports its faults. */
function statementOf(step: Step, number: number, reports: boolean): string {
  const { exact, operands } = step;
  const type = exact ? 'int32_t' : 'float';
  const names = operands.map((operand) => `v${operand}`);
  const [first, ...rest] = names;
  const [name, all, index] = [`v${number}`, names.join(', '), `{${rest.join(', ')}}`];
  const define = (value: string): string => `const ${type} ${name} = ${value};`;
  switch (step.kind) {
    case 'coordinate':
      return define(`at[${step.dim}]`);
    case 'constant':
      return define(`c${number}`);
    case 'apply':
      return reports && isFallible(step)
        ? define(`apply_reporting<ScalarFunction::${step.fn}>(faults, ${all})`)
        : define(`apply_one<ScalarFunction::${step.fn}, ${type}>(${all})`);
    case 'convert':
      return define(`convert<${type}>(${first})`);
    case 'check':
      return define(`check(${all}, faults)`);
    case 'read':
      return define(`t${step.tensor}.load<${type}>(at)`);
    case 'write':
      return `t${step.tensor}.store(at, ${first});`;
    case 'load':
      return define(`t${step.tensor}.load<${type}>({${all}})`);
    case 'store':
      return `t${step.tensor}.store(${index}, ${first});`;
    case 'update':
      return `t${step.tensor}.update<ScalarFunction::${step.fn}>(${index}, ${first}, faults);`;
    case 'variable':
      return `${type} ${name} = ${first};`;
    case 'assign':
      return `${names.join(' = ')};`;
    case 'loop':
      return `for (int32_t ${name} = 0; ${name} < c${number}; ++${name}) {`;
    case 'end':
      return '}';
    default:
      throw noForm(step);
  }
}

/** An expression as a function of one thread. */
interface Part {
  readonly declarations: [type: string, name: string][];
  readonly parameters: Parameter[];
  readonly statements: string[];
}

function partOf({ shape, tensors, steps }: Expression): Part {
  const declarations: Part['declarations'] = [[`Space<${shape.length}>`, 'space']];
  const parameters = int64s([countOf(shape), ...shape]);
  tensors.forEach((view, slot) => {
    declarations.push([`Tensor<${STORED[view.dtype]}, ${view.shape.length}>`, `t${slot}`]);
    parameters.push(['pointer', view], ...int64s([...view.shape, ...view.strides]));
  });

  // Arithmetic on coordinates and sizes alone needs no checks.
  const isData: boolean[] = [];
  const statements = steps.map((step, number) => {
    const { exact, operands } = step;
    if (step.kind === 'constant' || step.kind === 'loop') {
      declarations.push([exact ? 'int32_t' : 'float', `c${number}`]);
      const value = step.kind === 'loop' ? step.count : step.value;
      parameters.push([exact ? 'int32' : 'float32', value]);
    }
    isData.push(
      ['read', 'load', 'variable'].includes(step.kind) || operands.some((i) => isData[i]),
    );
    return statementOf(step, number, isData[number]);
  });
  const start = [`int32_t at[${shape.length}];`, 'if (!space.find(at)) return;'];
  return { declarations, parameters, statements: [...start, ...statements] };
}

/** Each row of a kernel's blocks has a chain of expressions, which its threads run in turn. */
export type Chains = readonly (readonly Expression[])[];

export function emit(chains: Chains): { source: SourceFile; parameters: Parameter[] } {
  const [functions, calls, declared]: string[][] = [[], [], ['Fault* faults']];
  const all: Parameter[] = [['faultRecord']];
  const parts = chains.flatMap((chain, row) => chain.map((each) => ({ ...partOf(each), row })));
  parts.forEach(({ declarations, parameters, statements, row }, place) => {
    const own = declarations.map(([type, name]) => `const ${type}& ${name}`).join(', ');
    const names = declarations.map(([, name]) => `${name}_${place}`);
    const test = chains.length > 1 ? `if (blockIdx.y == ${row}) ` : '';
    functions.push(`FT_DEVICE void part${place}(Fault* faults, ${own}) {`);
    functions.push(...statements.map((statement) => `  ${statement}`), '}');
    calls.push(`  ${test}part${place}(faults, ${names.join(', ')});`);
    declared.push(...declarations.map(([type], i) => `const ${type} ${names[i]}`));
    all.push(...parameters);
  });
  const lines = [
    '#include "gpu/expression.cuh"',
    'namespace ft::gpu::expression {',
    ...functions,
    `extern "C" __global__ void __launch_bounds__(kThreads) body(${declared.join(', ')}) {`,
    ...calls,
    '}',
    '}',
  ];
  return { source: { name: 'body.cu', text: lines.join('\n') }, parameters: all };
}

/** Compiles the expressions unless that has been done. Their tensors keep their order. */
export function compiledLaunch(chains: Chains, device: Device): Launch {
  const { source, parameters } = emit(chains);
  const [kernel] = modulesOf([source], targetOf(device))[0].kernels(device, ['body']);
  const points = Math.max(...chains.flat().map(({ shape }) => countOf(shape)));
  const grid = [Math.ceil(points / THREADS), chains.length];
  return generatedLaunch({ kernel, grid, block: [THREADS], parameters, startsEarly: true });
}
