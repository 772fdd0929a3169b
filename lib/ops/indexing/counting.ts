// From class indices to counts: for each element, or in all.
import { badArgument } from '../../backend/errors';
import { expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { defineMethods, type Tensor } from '../../core/tensor';
import { checked, load } from '../../ir/trace';
import { constantLike } from '../creation';
import { elementwise } from '../sharding/rules';
import { registerBody } from '../shared/bodies';
import { expectLayout, indexOperand, operand } from '../shared/operands';

const oneHotOp = registerBody({
  name: 'oneHot',
  schema: { x: 'tensor', numClasses: 'count' },
  meta({ x, numClasses }) {
    expectDtype('oneHot', 'x', x, 'int32');
    return { shape: [...x.shape, numClasses], dtype: 'int32' };
  },
  sharding: elementwise,
  body: ({ x, numClasses }, at) =>
    checked(load(x, at.slice(0, -1)), numClasses).eq(at[at.length - 1]),
});

/** int32 `[...x.shape, numClasses]`. Without `numClasses` it reads the largest class to the host. */
export function oneHot(x: Tensor, numClasses?: number): Tensor {
  if (indexOperand('oneHot', 'x', x).numel() === 0 && numClasses === undefined)
    throw badArgument('oneHot', 'numClasses', 'given for an empty tensor', numClasses);
  const largest = (): number => temporaries(() => Number(x.max().item()));
  return oneHotOp({ x, numClasses: numClasses ?? Math.max(largest(), 0) + 1 });
}

export interface BincountOptions {
  /** Summed in place of a count of 1 for each element. */
  weights?: Tensor;
  minlength?: number;
  /** The result's length. Without it the largest element is read to the host, which breaks a graph. */
  size?: number;
}

declare module '../../core/tensor' {
  interface Tensor {
    /**
     * Counts how often each whole number from 0 occurs in this vector. Finding the largest breaks a
     * graph, unless you give a `size`.
     */
    bincount(options?: BincountOptions): Tensor;
  }
}

defineMethods({
  bincount(options) {
    const spec = { weights: KINDS.tensor, minlength: KINDS.size, size: KINDS.size };
    const { weights, minlength = 0, size } = readOptions('bincount', options, spec);
    indexOperand('bincount', 'the tensor', this);
    expectLayout('bincount', 'the tensor', this, this.ndim === 1, 'a vector');
    if (weights)
      expectShape('bincount', 'weights', operand('bincount', 'weights', weights, this), this.shape);
    return temporaries(() => {
      // Negative elements still need a bin, so that the kernel runs and reports them.
      const needed = size ?? (this.numel() > 0 ? Math.max(Number(this.max().item()), 0) + 1 : 0);
      const terms = weights?.to('float32') ?? constantLike(this, 1);
      const bins = constantLike(terms, 0, [Math.max(needed, minlength)]);
      return bins.scatterAdd(0, this, terms);
    });
  },
});
