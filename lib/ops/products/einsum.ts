// Products in Einstein's notation, as batched matrix products from left to right.
import { badArgument } from '../../backend/errors';
import { expect, KINDS } from '../../core/checks';
import { isFloating } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { commonDtype } from '../shared/elementwise';
import { expectLayout, operand } from '../shared/operands';
import { lowered } from '../shared/precision';

/** A tensor with a label for each dim: a letter, or for a dim of the ellipsis its place from the end. */
interface Factor {
  readonly tensor: Tensor;
  readonly labels: readonly string[];
}

const TERM = /^[a-zA-Z]*(\.\.\.)?[a-zA-Z]*$/;

function labelsOf(term: string, covered: number): string[] {
  const ellipsis = Array.from({ length: covered }, (_, i) => String(covered - i));
  return term.split('...').flatMap((letters, i) => [...(i > 0 ? ellipsis : []), ...letters]);
}

function parse(equation: string, tensors: readonly Tensor[]): [Factor[], output: string[]] {
  const refuse = (expected: string): never => {
    throw badArgument('einsum', 'equation', expected, equation);
  };
  const sides = equation.replaceAll(' ', '').split('->');
  const terms = sides[0].split(',');
  if (sides.length > 2 || ![...terms, ...sides.slice(1)].every((term) => TERM.test(term)))
    refuse("terms of letters with at most one '...' each, as in 'ij,jk->ik'");
  if (terms.length !== tensors.length) refuse(`a term for each of the ${tensors.length} operands`);

  let widest = 0;
  const factors = tensors.map((tensor, i): Factor => {
    const covered = tensor.ndim - terms[i].replace('...', '').length;
    const fits = terms[i].includes('...') ? covered >= 0 : covered === 0;
    expectLayout(
      'einsum',
      `operands[${i}]`,
      tensor,
      fits,
      `a dim for each letter of '${terms[i]}'`,
    );
    widest = Math.max(widest, covered);
    return { tensor, labels: labelsOf(terms[i], covered) };
  });
  const letters = [...sides[0].replace(/[.,]/g, '')];
  const once = letters.filter((letter) => letters.indexOf(letter) === letters.lastIndexOf(letter));
  const output = labelsOf(sides.at(1) ?? `...${once.sort().join('')}`, widest);
  const isKnown = (label: string): boolean => factors.some(({ labels }) => labels.includes(label));
  if (new Set(output).size < output.length || !output.every(isKnown))
    refuse('one whose result has distinct letters, all from the operands');
  return [factors, output];
}

/** A label that comes twice in one factor stands for a diagonal. */
function withoutRepeats({ tensor, labels }: Factor): Factor {
  const second = labels.findIndex((label, i) => labels.indexOf(label) < i);
  if (second < 0) return { tensor, labels };
  const [label, first] = [labels[second], labels.indexOf(labels[second])];
  const isSquare = tensor.shape[first] === tensor.shape[second];
  expectLayout('einsum', 'an operand', tensor, isSquare, `of one size wherever '${label}' is`);
  return withoutRepeats({
    tensor: tensor.diagonal(0, first, second),
    labels: [...labels.toSpliced(second, 1).toSpliced(first, 1), label],
  });
}

function sizesOf(factors: readonly Factor[]): Map<string, number> {
  const sizes = new Map<string, number>();
  factors.forEach(({ tensor, labels }, i) =>
    labels.forEach((label, dim) => {
      const [size, known] = [tensor.shape[dim], sizes.get(label) ?? 1];
      const expected = `of size ${known} or 1 along '${/\d/.test(label) ? '...' : label}'`;
      expectLayout(
        'einsum',
        `operands[${i}]`,
        tensor,
        [size, 1].includes(known) || size === 1,
        expected,
      );
      sizes.set(label, size === 1 ? known : size);
    }),
  );
  return sizes;
}

function summedTo({ tensor, labels }: Factor, kept: readonly string[]): Factor {
  const dims = [...labels.keys()].filter((dim) => !kept.includes(labels[dim]));
  if (dims.length === 0) return { tensor, labels };
  return { tensor: tensor.sum(dims), labels: labels.filter((label) => kept.includes(label)) };
}

const ordered = ({ tensor, labels }: Factor, order: readonly string[]): Tensor =>
  tensor.permute(order.map((label) => labels.indexOf(label)));

/** Sums over the labels that are not `kept`. */
function contract(x: Factor, y: Factor, kept: string[], sizeOf: (label: string) => number): Factor {
  const [a, b] = [summedTo(x, [...kept, ...y.labels]), summedTo(y, [...kept, ...x.labels])];
  const shared = a.labels.filter((label) => b.labels.includes(label));
  const [rows, columns] = [a, b].map(({ labels }) => labels.filter((l) => !shared.includes(l)));
  const batch = shared.filter((label) => kept.includes(label));
  const summed = shared.filter((label) => !kept.includes(label));
  const grouped = (factor: Factor, groups: string[][]): Tensor =>
    ordered(factor, groups.flat()).reshape(groups.map((group) => countOf(group.map(sizeOf))));
  const [left, right] = [grouped(a, [batch, rows, summed]), grouped(b, [batch, summed, columns])];
  const dtype = commonDtype([left, right]);
  const product =
    summed.length === 0
      ? lowered(left).mul(lowered(right))
      : isFloating(dtype)
        ? left.to(dtype).matmul(right.to(dtype))
        : left.unsqueeze(3).mul(right.unsqueeze(1)).sum(2);
  const labels = [...batch, ...rows, ...columns];
  return { tensor: product.view(labels.map(sizeOf)), labels };
}

/** Such as `einsum('bij,bjk->bik', x, y)`. The operands are multiplied from left to right. */
export function einsum(equation: string, ...operands: Tensor[]): Tensor {
  expect('einsum', 'equation', equation, KINDS.string);
  operands.forEach((tensor, i) => operand('einsum', `operands[${i}]`, tensor, operands[0]));
  const [given, output] = parse(equation, operands);
  return temporaries(() => {
    const distinct = given.map(withoutRepeats);
    const sizes = sizesOf(distinct);
    const sizeOf = (label: string): number => sizes.get(label) as number;
    // A dim that broadcasts is dropped, since another factor has its label in full.
    const factors = distinct.map(({ tensor, labels: all }): Factor => {
      const labels = all.filter((label, dim) => tensor.shape[dim] === sizeOf(label));
      return { tensor: tensor.view(labels.map(sizeOf)), labels };
    });
    const product = factors.reduce((x, y, i) => {
      const later = factors.slice(i + 1).flatMap(({ labels }) => labels);
      return contract(x, y, [...output, ...later], sizeOf);
    });
    return ordered(summedTo(product, output), output);
  });
}

declare module '../../core/tensor' {
  interface Tensor {
    /** Of two vectors: `out[i][j] = this[i] * y[j]`. */
    outer(y: Tensor): Tensor;
  }
}

defineMethods({
  outer(y) {
    for (const [name, vector] of Object.entries({ 'the tensor': this, y }))
      expectLayout(
        'outer',
        name,
        vector,
        operand('outer', name, vector, this).ndim === 1,
        'a vector',
      );
    return temporaries(() => this.unsqueeze(1).mul(y));
  },
});
