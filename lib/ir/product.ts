// Sums of matrix products as native/cuda/sm90/product.cuh takes them, and a model of when that kernel
// is faster than the library's products with a fused kernel after them.
import type { Launch } from '../backend/kernels/launch';
import { BYTES, sameView, viewOf, type DType, type View } from '../backend/view';
import { fitsInt32 } from '../core/dtype';
import { countOf, sameShape, spanOf } from '../core/shape';
import type { Expression } from './expr';

/** As in the kernel. Two blocks take two tiles, one above the other. */
export const [TILE_ROWS, TILE_COLUMNS, SIDE] = [128, 256, 64];
/** Each has up to three tensor maps of 128 bytes, and a kernel's parameters may take 4 KB. */
const MAX_PASSES = 6;
const MAX_MAPS = 3 * MAX_PASSES;

/** A matrix with dense rows. It is `across` if the summed dim is its first. */
export interface Factor {
  readonly view: View;
  readonly across: boolean;
}

export interface Term {
  readonly left: Factor;
  readonly right: Factor;
  readonly depth: number;
}

/** `[rows, columns]`, added up in float32 and rounded once to `dtype`. */
export interface ProductSum {
  readonly shape: readonly [rows: number, columns: number];
  readonly dtype: DType;
  readonly terms: readonly Term[];
  /** Float32, one for each row. They multiply the sum before its bias is added. */
  readonly scales?: View;
  readonly bias?: View;
}

/** `summed` is that dim of the matrix. Undefined where TMA could not read it in place. */
function factorOf(batch: View, summed: 0 | 1): Factor | undefined {
  const isFlipped = batch.strides[2] !== 1;
  const [shape, strides] = [batch.shape, batch.strides].map(([, ...own]) =>
    isFlipped ? own.reverse() : own,
  );
  const isAligned = [batch.offset, shape[1], strides[0]].every((count) => count % 8 === 0);
  const isSuited = isAligned && strides[1] === 1 && strides[0] >= shape[1];
  if (!isSuited || !shape.every((size) => size > 0 && fitsInt32(2 * size))) return undefined;
  return { view: viewOf(batch, { shape, strides }), across: isFlipped === (summed === 1) };
}

export function sumOf({ a, b, bias, out }: Launch<'Matmul'>): ProductSum | undefined {
  const [[batch, rows, columns], { dtype }] = [out.shape, out];
  if (batch !== 1 || BYTES[dtype] !== 2 || columns % 8 !== 0) return undefined;
  const [left, right] = [factorOf(a, 1), factorOf(b, 0)];
  const terms = left && right && [{ left, right, depth: a.shape[2] }];
  return terms && { shape: [rows, columns], dtype, terms, bias };
}

export const areAlike = (a: ProductSum, b: ProductSum): boolean =>
  a.dtype === b.dtype && sameShape(a.shape, b.shape);

export const operandsOf = ({ terms, scales, bias }: ProductSum): View[] => [
  ...terms.flatMap(({ left, right }) => [left.view, right.view]),
  ...[scales, bias].filter((view) => view !== undefined),
];

/** One left operand, and a right operand for each sum that has a term with it. */
export interface Pass {
  readonly left: Factor;
  readonly rights: (Factor | undefined)[];
  readonly depth: number;
}

export function passesOf(sums: readonly ProductSum[]): Pass[] {
  const passes: Pass[] = [];
  sums.forEach(({ terms }, sum) => {
    for (const { left, right, depth } of terms) {
      const suits = (pass: Pass): boolean =>
        !pass.rights[sum] &&
        sameView(pass.left.view, left.view) &&
        pass.left.across === left.across &&
        pass.rights.every((other) => !other || other.across === right.across);
      if (!passes.some(suits)) passes.push({ left, rights: sums.map(() => undefined), depth });
      (passes.find(suits) as Pass).rights[sum] = right;
    }
  });
  return passes;
}

/** What one step of the pass multiplies. A low-rank term needs only a part of its square. */
export const stepDepthOf = ({ depth }: Pass): number => Math.min(Math.ceil(depth / 16) * 16, SIDE);

/** How many tiles there are down and along, with those that only complete a pair. */
export function tilesOf(sums: readonly ProductSum[]): [down: number, along: number] {
  const [rows, columns] = sums[0].shape;
  const down = 2 * Math.ceil(rows / (2 * TILE_ROWS));
  return [down, Math.ceil((columns * sums.length) / TILE_COLUMNS)];
}

// The model counts a multiprocessor's clock cycles. The rates are for one of an H100's.
const MULTIPLY_ADDS = 2048;
const MEMORY_BYTES = 15;
const [LAUNCH, BETWEEN_TILES, SHORTEST_STEP] = [4000, 700, 512];
/** The library's time over that of its multiply-adds alone. */
const LIBRARY = 1.06;
/** What the epilogue's warps finish of their instructions in a cycle, counting each lane. */
const INSTRUCTIONS = 45;

/** The instructions of a function. The others are long or branch, as `erf` and a division do. */
const FUNCTIONS: readonly (readonly [RegExp, number])[] = [
  [/^(copy|neg|abs|add|sub|mul|minimum|maximum|clamp|where|eq|ne|[lg][te]|logical.*)$/, 1],
  [/^geluTanh/, 10],
  [/^(silu|sigmoid|exp)/, 20],
];
const OTHER_FUNCTIONS = 32;

const MEASURE = 8;

function instructionsOf({ steps }: Expression): number {
  const counts = steps.map((step): number => {
    if (step.kind === 'measure') return MEASURE;
    if (step.kind !== 'apply') return step.kind === 'constant' ? 0 : 0.75;
    return FUNCTIONS.find(([names]) => names.test(step.fn))?.[1] ?? OTHER_FUNCTIONS;
  });
  return counts.reduce((sum, count) => sum + count, 0);
}

const bytesOf = (views: readonly View[]): number =>
  views.reduce((sum, { shape, strides, dtype }) => sum + spanOf(shape, strides) * BYTES[dtype], 0);

/** Sums of one shape, and what follows them, which moves `moved`. With no `expression` the one sum is stored. */
export interface Work {
  readonly sums: readonly ProductSum[];
  readonly expression?: Expression;
  readonly moved?: readonly View[];
}

export class Hopper {
  constructor(readonly processors: number) {}

  /** A smaller product would leave most multiprocessors idle, and one of few rows most of each tile. */
  isFilledBy(...beside: readonly Pick<ProductSum, 'shape'>[]): boolean {
    const points = beside.reduce((sum, { shape }) => sum + countOf(shape), 0);
    const isTall = beside.every(({ shape: [rows] }) => rows >= TILE_ROWS);
    return isTall && 2 * points >= this.processors * TILE_ROWS * TILE_COLUMNS;
  }

  /** Of a kernel that only moves this many bytes. */
  timeToMove(bytes: number): number {
    return LAUNCH + bytes / MEMORY_BYTES / this.processors;
  }

  /** Of an expression as a fused kernel. */
  timeOf({ tensors }: Expression): number {
    return this.timeToMove(bytesOf(tensors));
  }

  /** Of a product by the library, or else of several and the kernel that adds them. */
  libraryTimeOf({ shape, terms }: ProductSum): number {
    const points = countOf(shape);
    const times = terms.map(({ left, right, depth }) =>
      Math.max(
        LAUNCH + (LIBRARY * points * depth) / MULTIPLY_ADDS / this.processors,
        this.timeToMove(2 * points + bytesOf([left.view, right.view])),
      ),
    );
    const adding = terms.length > 1 ? this.timeToMove(2 * points * (terms.length + 1)) : 0;
    return times.reduce((sum, time) => sum + time, adding);
  }

  /** Of a sum that is only stored, by whichever kernel would then compute it. */
  timeAlone(sum: ProductSum): number {
    const needsOwn = sum.terms.length > 1 || sum.scales;
    return needsOwn ? this.ownTimeOf({ sums: [sum] }) : this.libraryTimeOf(sum);
  }

  /** Of one kernel that has these side by side. They have like passes. */
  ownTimeOf(...parts: readonly Work[]): number {
    const [{ sums }] = parts;
    const passes = passesOf(sums);
    const maps = parts.length * passes.length * (1 + sums.length);
    if (passes.length > MAX_PASSES || maps > MAX_MAPS) return Infinity;
    const tile = TILE_ROWS * TILE_COLUMNS;
    const multiplying = passes.reduce((sum, pass) => {
      const step = Math.max((tile * stepDepthOf(pass)) / MULTIPLY_ADDS, SHORTEST_STEP);
      return sum + Math.ceil(pass.depth / SIDE) * step;
    }, BETWEEN_TILES);
    let [tiles, allFinishing] = [0, 0];
    for (const { sums: own, expression, moved } of parts) {
      const count = countOf(tilesOf(own));
      const instructions = expression ? instructionsOf(expression) : 2;
      const bytes = moved ? bytesOf(moved) / count : 2 * tile;
      tiles += count;
      allFinishing +=
        count * Math.max((tile * instructions) / sums.length / INSTRUCTIONS, bytes / MEMORY_BYTES);
    }
    const [waves, finishing] = [Math.ceil(tiles / this.processors), allFinishing / tiles];
    return LAUNCH + multiplying + (waves - 1) * Math.max(multiplying, finishing) + finishing;
  }
}
