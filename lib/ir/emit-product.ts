// Sums of matrix products and an expression on them as one kernel of native/cuda/sm90/product.cuh.
import type { SourceFile } from '../backend/addon-types';
import type { Module } from '../backend/code';
import { runtimeOf, type Device } from '../backend/device';
import { generatedLaunch, type Parameter } from '../backend/generated-launch';
import type { Launch } from '../backend/kernels/launch';
import type { Storage } from '../backend/storage';
import type { View } from '../backend/view';
import { countOf, newView } from '../core/shape';
import { int64s, nameOf, STORED } from './emitter';
import { viewsBy, type Expression, type Step } from './expr';
import { bytesAtPoint, MatrixEmitter } from './matrix';
import { passesOf, stepDepthOf, tilesOf, type Factor, type ProductSum } from './product';
import type { Sum } from './rows';

const [THREADS, FINISHING_WARPS] = [384, 3];
/** Three stages and a tile of results, then their barriers. The source checks it. */
const SHARED_BYTES = (3 * 48 + 64 + 1) * 1024;
/** Of each point, in a batch of rows. Two batches' loads then take 64 registers. */
const MOST_LOADED_BYTES = 16;

const MOST_BATCH = 4;

export interface Epilogue {
  /** Over the sums' shape. Where it reads one of `results`, it gets that sum. */
  readonly expression: Expression;
  readonly results: readonly Storage[];
  /** What its `accumulate` steps add to. */
  readonly totals: readonly Sum[];
}

const loadsOf = ({ expression, results }: Epilogue): View[] =>
  viewsBy(expression, 'read').filter(({ storage }) => !results.includes(storage));

const loadedBytes = (epilogue: Epilogue): number =>
  bytesAtPoint([...loadsOf(epilogue), ...viewsBy(epilogue.expression, 'readTiled')]);

/** What the kernel loads and stores after the products. */
export const movedBy = (epilogue: Epilogue): View[] => [
  ...loadsOf(epilogue),
  ...viewsBy(epilogue.expression, 'write'),
];

export const canFollowProducts = (epilogue: Epilogue): boolean =>
  epilogue.totals.every(({ of, batches }) => of === 'columns' && batches === 1) &&
  epilogue.expression.steps.every(({ kind }) => kind !== 'column') &&
  loadedBytes(epilogue) <= MOST_LOADED_BYTES;

export class ProductEmitter extends MatrixEmitter {
  readonly source: SourceFile;
  private readonly cursors: { name: string; matrix: string; isRead: boolean }[] = [];
  private accumulated = 0;

  constructor(
    private readonly sums: readonly ProductSum[],
    readonly epilogue: Epilogue,
    isAligned: (storage: Storage) => boolean,
  ) {
    super(epilogue.expression, isAligned);
    const batch = Math.min(
      2 ** Math.floor(Math.log2(MOST_LOADED_BYTES / loadedBytes(epilogue))),
      MOST_BATCH,
    );
    const statements = this.steps.map((step, number) => this.statementOf(step, number));
    const targets = epilogue.totals.map(() => this.parameters.declare('ColumnSums'));
    const passes = passesOf(sums).map((pass) => {
      const mask = pass.rights.reduce((bits, right, sum) => bits | (right ? 1 << sum : 0), 0);
      const right = pass.rights.find(Boolean) as Factor;
      return `Pass<${[pass.left.across, right.across, mask, stepDepthOf(pass)].join(', ')}>`;
    });
    const [type, hasBias] = [STORED[sums[0].dtype], sums.some(({ bias }) => bias)];
    const { cursors } = this;
    const loads = (call: string): string =>
      cursors.map(({ name, isRead }) => (isRead ? `${name}.${call}; ` : '')).join('');
    const lines = [
      '#include "cuda/sm90/product.cuh"',
      'namespace ft::sm90::product {',
      `struct Epilogue {`,
      `  Operands<${type}, ${sums.length}, ${passes.length}> operands;`,
      ...this.parameters.declarations.map((declaration) => `  ${declaration};`),
      '  template <class Wait>',
      `  FT_DEVICE void finish(Tile<${type}, ${sums.length}, ${batch}> tile, Wait await_sums) const {`,
      ...cursors.map(({ name, matrix }) => `    auto ${name} = tile.cursor(${matrix});`),
      ...targets.map((_, i) => `    Pack<float, kWide> total${i}{};`),
      `    ${loads('start()')}await_sums();`,
      `    tile.each_row([&] { ${loads('load_ahead(1)')}}, [&](int slot) {`,
      ...statements.map((statement) => `      ${statement}`),
      `    }, [&] { ${cursors.map(({ name }) => `${name}.advance(); `).join('')}});`,
      ...targets.map((target, i) => `    tile.finish(${target}, total${i});`),
      '  }',
      '};',
      `using Kernel = Product<${[type, 'Epilogue', sums.length, hasBias, ...passes].join(', ')}>;`,
      `static_assert(sizeof(Kernel::Shared) == ${SHARED_BYTES});`,
      `extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(${THREADS}, 1)`,
      '    product(const __grid_constant__ Epilogue params) { Kernel::run(params); }',
      '}',
    ];
    this.source = { name: 'product.cu', text: lines.join('\n') };
  }

  /** `module` is what the source compiled to. The `partials` are new, and have no memory yet. */
  launches(module: Module, device: Device): { launches: Launch[]; partials: View[] } {
    const [down, along] = tilesOf(this.sums);
    const shape = [1, down * FINISHING_WARPS * this.sums.length, this.sums[0].shape[1]];
    const finishes = this.epilogue.totals.map(({ out, scale }): Launch<'Reduce'> => {
      const x = newView(device, shape, 'float32');
      return { kernel: 'Reduce', kind: 'sum', x, out, scale };
    });
    const partials = finishes.map(({ x }) => x);
    const product = generatedLaunch({
      kernel: module.kernels(device, ['product'])[0],
      grid: [Math.min(down * along, runtimeOf(device).info.processors & ~1)],
      block: [THREADS],
      sharedBytes: SHARED_BYTES,
      startsEarly: true,
      parameters: [
        ...this.operands(),
        ...this.parameters.values,
        ...partials.map((x): Parameter => ['pointer', x]),
      ],
    });
    const terms = this.sums.flatMap((sum) => sum.terms);
    const multiplyAdds =
      terms.reduce((sum, { depth }) => sum + depth, 0) * countOf(this.sums[0].shape);
    return { launches: [Object.assign(product, { multiplyAdds }), ...finishes], partials };
  }

  /** The fields of `Operands`, and the padding that its tensor maps bring. */
  private operands(): Parameter[] {
    const passes = passesOf(this.sums);
    const factors = passes.flatMap(({ left, rights }) => [
      left,
      ...rights.map((right) => right ?? (rights.find(Boolean) as Factor)),
    ]);
    const sizes = [...this.sums[0].shape, ...passes.map(({ depth }) => depth)];
    const padding = new Array<number>(16 - 2 * this.sums.length - sizes.length).fill(0);
    return [
      ...factors.map(({ view }): Parameter => ['tensorMap', view]),
      ...this.sums.map(({ bias }): Parameter => ['pointer', bias]),
      ...[...sizes, ...padding].map((size): Parameter => ['int32', size]),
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
    return sum < 0
      ? `${this.cursorAt(this.declared(view), true)}.value(slot)`
      : `tile.sum(${sum}, slot)`;
  }

  private statementOf(step: Step, number: number): string {
    const value = nameOf(step.operands[0]);
    if (step.kind === 'write')
      return `${this.cursorAt(this.declared(this.tensors[step.tensor]), false)}.store(slot, ${value});`;
    if (step.kind === 'accumulate')
      return `tile.accumulate(total${this.accumulated++}, slot, ${value});`;
    return this.definitionOf(number);
  }

  private cursorAt(matrix: string, isRead: boolean): string {
    const name = `cursor${this.cursors.length}`;
    this.cursors.push({ name, matrix, isRead });
    return name;
  }
}
