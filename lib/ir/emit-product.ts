// Sums of matrix products and their epilogues as one kernel of native/cuda/sm90/product.cuh.
import type { SourceFile } from '../backend/addon-types';
import type { Module } from '../backend/code';
import { runtimeOf, type Device } from '../backend/device';
import { generatedLaunch, type Parameter } from '../backend/generated-launch';
import type { Launch } from '../backend/kernels/launch';
import type { Storage } from '../backend/storage';
import type { View } from '../backend/view';
import { countOf, newView } from '../core/shape';
import { batchOf, EpilogueEmitter, type Epilogue } from './emit-epilogue';
import { Parameters, STORED } from './emitter';
import { passesOf, stepDepthOf, tilesOf, type Factor, type ProductSum } from './product';

const [THREADS, FINISHING_WARPS] = [384, 3];
/** Three stages and a tile of results, then their barriers. The source checks it. */
const SHARED_BYTES = (3 * 48 + 64 + 1) * 1024;

/** A kernel's parts stand side by side. They have the same rows, dtype and `passTypesOf`. */
export interface Part {
  readonly sums: readonly ProductSum[];
  readonly epilogue: Epilogue;
}

export const passTypesOf = (sums: readonly ProductSum[]): string[] =>
  passesOf(sums).map((pass) => {
    const mask = pass.rights.reduce((bits, right, sum) => bits | (right ? 1 << sum : 0), 0);
    const right = pass.rights.find(Boolean) as Factor;
    return `Pass<${[pass.left.across, right.across, mask, stepDepthOf(pass)].join(', ')}>`;
  });

/** The fields of `Operands`, and the padding that its tensor maps bring. */
function fieldsOf({ sums }: Part): Parameter[] {
  const passes = passesOf(sums);
  const factors = passes.flatMap(({ left, rights }) => [
    left,
    ...rights.map((right) => right ?? (rights.find(Boolean) as Factor)),
  ]);
  const sizes = [...sums[0].shape, ...passes.map(({ depth }) => depth)];
  const padding = new Array<number>(16 - 4 * sums.length - sizes.length).fill(0);
  return [
    ...factors.map(({ view }): Parameter => ['tensorMap', view]),
    ...sums.map(({ bias }): Parameter => ['pointer', bias]),
    ...sums.map(({ scales }): Parameter => ['pointer', scales]),
    ...[...sizes, ...padding].map((size): Parameter => ['int32', size]),
  ];
}

/** The type of each parameter through which a part hands results to a further kernel. */
const targetTypesOf = ({ epilogue }: Part): string[] => [
  ...epilogue.totals.map(() => 'ColumnSums'),
  ...(epilogue.statistic ? ['RowNorms'] : []),
];

/** Those kernels. Each one's `x` is new. */
function finishesOf({ sums, epilogue }: Part, device: Device): Launch<'Reduce' | 'Norm'>[] {
  const [[down, along], [rows, columns]] = [tilesOf(sums), sums[0].shape];
  const finishes = epilogue.totals.map(({ out, scale }): Launch<'Reduce'> => {
    const x = newView(device, [1, down * FINISHING_WARPS * sums.length, columns], 'float32');
    return { kernel: 'Reduce', kind: 'sum', x, out, scale };
  });
  if (!epilogue.statistic) return finishes;
  // Only the norm's statistic is wanted, so its result overwrites the tiles' measures.
  const x = newView(device, [rows, along], 'float32');
  return [...finishes, { kernel: 'Norm', x, out: x, ...epilogue.statistic }];
}

export class ProductEmitter {
  readonly source: SourceFile;
  private readonly parameters = new Parameters();

  constructor(
    private readonly parts: readonly Part[],
    isAligned: (storage: Storage) => boolean,
  ) {
    const targets = parts.map((part, i) => targetTypesOf(part).map((_, j) => `target${i}_${j}`));
    const bodies = parts.flatMap(({ epilogue }, i) => [
      `if (part == ${i}) {`,
      ...new EpilogueEmitter(epilogue, targets[i], isAligned, this.parameters).lines,
      '}',
    ]);
    const [{ sums }] = parts;
    const [type, passes] = [STORED[sums[0].dtype], passTypesOf(sums)];
    const has = (field: 'bias' | 'scales'): boolean =>
      parts.some((part) => part.sums.some((sum) => sum[field]));
    const batch = Math.min(...parts.map(({ epilogue }) => batchOf(epilogue)));
    const choices = [type, 'Epilogue', sums.length, has('bias'), has('scales'), ...passes];
    const lines = [
      '#include "cuda/sm90/product.cuh"',
      'namespace ft::sm90::product {',
      `struct Epilogue {`,
      `  Operands<${type}, ${sums.length}, ${passes.length}> operands[${parts.length}];`,
      ...this.parameters.declarations.map((declaration) => `  ${declaration};`),
      ...parts.flatMap((part, i) =>
        targetTypesOf(part).map((of, j) => `  ${of} ${targets[i][j]};`),
      ),
      '  template <class Wait>',
      `  FT_DEVICE void finish(int part, Tile<${type}, ${sums.length}, ${batch}> tile, Wait await_sums) const {`,
      ...bodies.map((line) => `    ${line}`),
      '  }',
      '};',
      `using Kernel = Product<${choices.join(', ')}>;`,
      `static_assert(sizeof(Kernel::Shared) == ${SHARED_BYTES});`,
      `extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(${THREADS}, 1)`,
      '    product(const __grid_constant__ Epilogue params) { Kernel::run(params); }',
      '}',
    ];
    this.source = { name: 'product.cu', text: lines.join('\n') };
  }

  /** `module` is what the source compiled to. The `partials` are new, and have no memory yet. */
  launches(module: Module, device: Device): { launches: Launch[]; partials: View[] } {
    const finishes = this.parts.flatMap((part) => finishesOf(part, device));
    const partials = finishes.map(({ x }) => x);
    const tiles = this.parts.reduce((count, { sums }) => count + countOf(tilesOf(sums)), 0);
    const product = generatedLaunch({
      kernel: module.kernels(device, ['product'])[0],
      grid: [Math.min(tiles, runtimeOf(device).info.processors & ~1)],
      block: [THREADS],
      sharedBytes: SHARED_BYTES,
      startsEarly: true,
      parameters: [
        ...this.parts.flatMap(fieldsOf),
        ...this.parameters.values,
        ...partials.map((x): Parameter => ['pointer', x]),
      ],
    });
    const multiplyAdds = this.parts
      .flatMap(({ sums }) => sums)
      .flatMap(({ shape, terms }) => terms.map(({ depth }) => depth * countOf(shape)))
      .reduce((sum, count) => sum + count, 0);
    return { launches: [Object.assign(product, { multiplyAdds }), ...finishes], partials };
  }
}
