// A pointwise expression and the rounding of its results to float8, as one kernel of
// native/gpu/float8_tiles.cuh.
import type { SourceFile } from '../backend/addon-types';
import type { Module } from '../backend/code';
import type { Device } from '../backend/device';
import { generatedLaunch } from '../backend/generated-launch';
import type { Launch } from '../backend/kernels/launch';
import type { Storage } from '../backend/storage';
import type { View } from '../backend/view';
import { int64s, nameOf, STORED } from './emitter';
import { viewsBy, type Expression, type Step } from './expr';
import { bytesAtPoint, MatrixEmitter } from './matrix';

export type Rounding = Launch<'ToFloat8Blocks'>;

/** As in the kernel. */
const [TILE, PATCH, THREADS] = [128, 8, 256];
/** Of each point: in the patches, and in them and a batch of rows' loads. Two blocks then fit a multiprocessor. */
const [MOST_HELD_BYTES, MOST_BYTES] = [4, 6];

const heldBy = (roundings: readonly Rounding[]): number =>
  bytesAtPoint(roundings.map(({ x }) => x));

export function canPrecedeRoundings(
  expression: Expression,
  roundings: readonly Rounding[],
): boolean {
  const held = heldBy(roundings);
  const loaded = bytesAtPoint(viewsBy(expression, 'read'));
  return held <= MOST_HELD_BYTES && held + loaded / PATCH <= MOST_BYTES;
}

export class BlocksEmitter extends MatrixEmitter {
  readonly source: SourceFile;
  private readonly inputs: string[] = [];

  /** `expression` writes each rounding's matrix, of which the kernel stores only what `isWanted`. */
  constructor(
    private readonly expression: Expression,
    private readonly roundings: readonly Rounding[],
    private readonly isWanted: (storage: Storage) => boolean,
    isAligned: (storage: Storage) => boolean,
  ) {
    super(expression, isAligned);
    const { parameters } = this;
    const extent = parameters.declare('Extent', ...int64s([...expression.shape, this.tiles[1]]));
    const statements = this.steps.flatMap((step, number) => this.statementsOf(step, number));
    const targets = roundings.map(({ byRow, byColumn }) =>
      [byRow, byColumn].map((blocks) =>
        parameters.declare(
          'Float8Blocks',
          ['pointer', blocks?.codes],
          ['pointer', blocks?.scales],
          ...int64s([...(blocks?.codes.shape ?? [0, 0]), Number(blocks?.hasSquares ?? false)]),
        ),
      ),
    );
    const room = PATCH * (MOST_BYTES - heldBy(roundings));
    const loaded = bytesAtPoint(viewsBy(expression, 'read'));
    const batch = Math.min(2 ** Math.floor(Math.log2(room / loaded)), PATCH);
    const eachRow = `for (int i = 0; i < ${batch}; ++i)`;
    const lines = [
      '#include "gpu/float8_tiles.cuh"',
      'using namespace ft;',
      'using namespace ft::gpu;',
      'using namespace ft::gpu::tiles;',
      `extern "C" __global__ void __launch_bounds__(${THREADS}, 2) blocks(`,
      `    ${parameters.declarations.join(', ')}) {`,
      '  admit_next_kernel();',
      '  await_last_kernel();',
      `  const Place place(${extent});`,
      ...roundings.map(({ x }, i) => `  Patch<${STORED[x.dtype]}> patch${i};`),
      '#pragma unroll',
      `  for (int first = 0; first < kWide; first += ${batch}) {`,
      ...this.inputs.flatMap((matrix) => [
        `    decltype(place.load(${matrix}, 0)) from_${matrix}[${batch}];`,
        '#pragma unroll',
        `    ${eachRow} from_${matrix}[i] = place.load(${matrix}, first + i);`,
      ]),
      '#pragma unroll',
      `    ${eachRow} {`,
      ...statements.map((statement) => `      ${statement}`),
      '    }',
      '  }',
      ...targets.map((names, i) => `  place.round(patch${i}, ${names.join(', ')});`),
      '}',
    ];
    this.source = { name: 'blocks.cu', text: lines.join('\n') };
  }

  /** How many there are down and across. */
  private get tiles(): number[] {
    return this.expression.shape.map((size) => Math.ceil(size / TILE));
  }

  launches(module: Module, device: Device): { launches: Launch[]; partials: View[] } {
    const [[kernel], [down, across]] = [module.kernels(device, ['blocks']), this.tiles];
    const call = { kernel, grid: [down * across], block: [THREADS], startsEarly: true };
    return {
      launches: [generatedLaunch({ ...call, parameters: this.parameters.values })],
      partials: [],
    };
  }

  protected override fetched(step: Step): string {
    return step.kind === 'column' ? 'place.columns()' : super.fetched(step);
  }

  protected override loaded(view: View): string {
    this.inputs.push(this.declared(view));
    return `from_${this.inputs[this.inputs.length - 1]}[i].value()`;
  }

  private statementsOf(step: Step, number: number): string[] {
    if (step.kind !== 'write') return [this.definitionOf(number)];
    const [view, rest] = [this.tensors[step.tensor], `first + i, ${nameOf(step.operands[0])}`];
    return [
      ...this.roundings.flatMap(({ x }, i) =>
        x.storage === view.storage ? `place.set(patch${i}, ${rest});` : [],
      ),
      ...(this.isWanted(view.storage) ? [`place.store(${this.declared(view)}, ${rest});`] : []),
    ];
  }
}
