// Expressions as a kernel that has a thread for each point, with the tensors of native/gpu/expression.cuh.
import type { SourceFile } from '../backend/addon-types';
import { modulesOf, targetOf } from '../backend/code';
import { generatedLaunch, type Parameter } from '../backend/generated-launch';
import type { Device } from '../backend/device';
import type { Launch } from '../backend/kernels/launch';
import { countOf } from '../core/shape';
import { divisorParameters, Emitter, int64s, nameOf, namesOf, Parameters } from './emitter';
import { STORED, typeOf, type Applied } from './emitter';
import { noForm, type Expression, type Step } from './expr';

/** As in native/gpu/expression.cuh. */
const THREADS = 256;

class PointEmitter extends Emitter {
  readonly statements: string[];
  private readonly tensorNames: string[];
  /** Whether each step depends on a tensor. Arithmetic on coordinates and sizes alone needs no checks. */
  private readonly isData: boolean[] = [];

  constructor(
    { shape, tensors, steps }: Expression,
    private readonly parameters: Parameters,
  ) {
    super(steps, tensors);
    const dims = shape.flatMap(divisorParameters);
    const space = parameters.declare(`Space<${shape.length}>`, ['int64', countOf(shape)], ...dims);
    this.tensorNames = tensors.map((view) =>
      parameters.declare(
        `Tensor<${STORED[view.dtype]}, ${view.shape.length}>`,
        ['pointer', view],
        ...int64s([...view.shape, ...view.strides]),
      ),
    );
    for (const { kind, operands } of steps)
      this.isData.push(
        ['read', 'load', 'variable'].includes(kind) || operands.some((i) => this.isData[i]),
      );
    this.statements = [
      `if (int32_t at[${shape.length}]; ${space}.find(at)) {`,
      ...steps.map((step, number) => `  ${this.statementOf(step, number)}`),
      '}',
    ];
  }

  protected override checked(result: string, { fn, operands }: Applied, number: number): string {
    if (!this.isData[number]) return result;
    return `checked<ScalarFunction::${fn}>(${result}, ${this.parameters.faults()}, ${namesOf(operands)})`;
  }

  protected override fetched(step: Step): string {
    switch (step.kind) {
      case 'constant':
        return this.parameters.number(step.value, step.exact);
      case 'coordinate':
        return `at[${step.dim}]`;
      case 'check':
        return `checked_index(${namesOf(step.operands)}, ${this.parameters.faults()})`;
      case 'read':
        return `${this.tensorNames[step.tensor]}.load(at)`;
      case 'load':
        return `${this.tensorNames[step.tensor]}.load({${namesOf(step.operands)}})`;
      default:
        throw noForm(step);
    }
  }

  private statementOf(step: Step, number: number): string {
    const [first, ...rest] = step.operands.map(nameOf);
    const [name, index] = [nameOf(number), `{${rest.join(', ')}}`];
    switch (step.kind) {
      case 'write':
        return `${this.tensorNames[step.tensor]}.store(at, ${first});`;
      case 'store':
        return `${this.tensorNames[step.tensor]}.store(${index}, ${first});`;
      case 'update':
        return `${this.tensorNames[step.tensor]}.update<ScalarFunction::${step.fn}>(${index}, ${first}, ${this.parameters.faults()});`;
      case 'variable':
        return `${typeOf(step)} ${name} = ${first};`;
      case 'assign':
        return `${first} = ${rest[0]};`;
      case 'loop':
        return `for (int32_t ${name} = 0; ${name} < ${this.parameters.number(step.count, true)}; ++${name}) {`;
      case 'end':
        return '}';
      default:
        return this.definitionOf(number);
    }
  }
}

/** Each row of a kernel's blocks has a chain of expressions, which its threads run in turn. */
export type Chains = readonly (readonly Expression[])[];

export function emit(chains: Chains): { source: SourceFile; parameters: Parameter[] } {
  const parameters = new Parameters();
  const statements = chains.flatMap((chain, row) => [
    chains.length > 1 ? `if (blockIdx.y == ${row}) {` : '{',
    ...chain.flatMap((expression) => new PointEmitter(expression, parameters).statements),
    '}',
  ]);
  const lines = [
    '#include "gpu/expression.cuh"',
    'namespace ft::gpu::expression {',
    `extern "C" __global__ void __launch_bounds__(kThreads) body(${parameters.declarations.join(', ')}) {`,
    ...statements,
    '}',
    '}',
  ];
  return { source: { name: 'body.cu', text: lines.join('\n') }, parameters: parameters.values };
}

/** Compiles the expressions unless that has been done. Their tensors keep their order. */
export function compiledLaunch(chains: Chains, device: Device): Launch {
  const { source, parameters } = emit(chains);
  const [kernel] = modulesOf([source], targetOf(device))[0].kernels(device, ['body']);
  const points = Math.max(...chains.flat().map(({ shape }) => countOf(shape)));
  const grid = [Math.ceil(points / THREADS), chains.length];
  return generatedLaunch({ kernel, grid, block: [THREADS], parameters, startsEarly: true });
}
