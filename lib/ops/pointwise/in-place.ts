import { badArgument, FlashtraceError, formatShape } from '../../backend/errors';
import { FLOAT8, localShape, type DType } from '../../backend/view';
import { expectCurrentHistory } from '../../core/autograd/record';
import { recordOverwrite } from '../../core/autograd/views';
import { expect, expectTensor, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { category, holdsFloats, isFloating, isInteger } from '../../core/dtype';
import { refuseGradient } from '../../core/float8';
import { expectNotCopy } from '../../core/guards/lost-writes';
import { mode, withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { broadcastsTo, keepsElementsApart, repeatsElements, sameShape } from '../../core/shape';
import { defineMethods, Tensor } from '../../core/tensor';
import { splitAs } from '../sharding/marks';
import { elementwise } from '../sharding/rules';
import { commonDtype, copy, expectHeld, pointwise, type Operand } from '../shared/elementwise';
import { DIV_OPTIONS, timesAlpha, type AddOptions, type DivOptions } from './binary';

type Update = 'copy' | 'add' | 'sub' | 'mul' | 'div';

/** Whether writing `x` could change elements of `y` before they are read. */
function overlapsUnsafely(x: Tensor, y: Tensor): boolean {
  const identical =
    x.storage === y.storage &&
    x.offset === y.offset &&
    sameShape(x.shape, y.shape) &&
    sameShape(x.strides, y.strides);
  return x.storage.serial === y.storage.serial && !identical;
}

export function expectWritable(name: string, x: Tensor): void {
  if (repeatsElements(x))
    throw badArgument(name, 'the target', 'a tensor that is not expanded (use clone())', x);
  if (!keepsElementsApart(localShape(x), x.strides))
    throw badArgument(
      name,
      'the target',
      'a tensor whose elements do not overlap (use clone())',
      x,
    );
  if (x.storage.isCopy)
    throw badArgument(name, 'the target', 'other than a part of a fully sharded tensor', x);
}

/** Whether autograd must follow an op on these arguments. */
export function isTracked(name: string, x: Tensor, ...others: readonly unknown[]): boolean {
  if (!mode.grad) return false;
  const tensors = [x, ...others].filter((value) => value instanceof Tensor);
  // One whose history has missed a change may lack `requiresGrad` for just that reason.
  for (const tensor of tensors)
    expectCurrentHistory(name, tensor === x ? 'the target' : 'an operand', tensor);
  return tensors.some(({ requiresGrad }) => requiresGrad);
}

/** That `x` can take a `result` computed from itself and `y`. */
function expectFits(name: string, x: Tensor, y: Operand, result: DType): void {
  expectWritable(name, x);
  expectHeld(name, 'y', y, x.dtype);
  if (y instanceof Tensor && !broadcastsTo(y.shape, x.shape)) {
    throw badArgument(
      name,
      'y',
      `a tensor that broadcasts to ${formatShape(x.shape)}`,
      y,
      'SHAPE_MISMATCH',
    );
  }
  if (category(result) > category(x.dtype))
    throw badArgument(name, 'the target', `able to hold ${result}`, x, 'DTYPE_MISMATCH');
}

function inPlace(fn: Update): (x: Tensor, y: Operand) => Tensor {
  const name = `${fn}_`;
  const validate = ({ x, y }: { x: Tensor; y: Operand }): void => {
    expectFits(
      name,
      x,
      y,
      fn === 'copy' ? x.dtype : fn === 'div' ? 'float32' : commonDtype([x, y]),
    );
  };
  const op = register({
    name,
    schema: { x: 'tensor', y: 'operand' },
    takesFloat8: fn === 'copy' ? ['x', 'y'] : [],
    mutates: ['x'],
    prepare: ({ x, y }) => (y instanceof Tensor && overlapsUnsafely(x, y) ? { y: y.clone() } : {}),
    meta: (args) => (validate(args), []),
    sharding: elementwise,
    launches: ({ x, y }) => (fn === 'copy' ? copy(x, y) : pointwise(fn, x.dtype, x, [x, y])),
  });

  return (x, y) => {
    expectTensor(name, 'the target', x);
    expect(name, 'y', y, KINDS.operand);
    if (fn === 'copy' && x.dtype === FLOAT8) {
      refuseGradient(name, 'the target', x, `a write to ${FLOAT8}`);
      if (y instanceof Tensor) refuseGradient(name, 'source', y, `a write to ${FLOAT8}`);
    }
    if (!isFloating(x.dtype) || !isTracked(name, x, y))
      return (withMode({ grad: false }, () => op({ x, y })), x);
    validate({ x, y });
    return rewrite(name, x, () => {
      // The operands are cloned because the derivative may need them as they were.
      const right = y instanceof Tensor && x.storage.serial === y.storage.serial ? y.clone() : y;
      if (fn !== 'copy') return x.clone()[fn](right);
      return right instanceof Tensor ? right.expand(x.shape) : x.newFull(x.shape, right);
    });
  };
}

const assign = inPlace('copy');

/** A change that autograd follows: computed out of place, then `x` takes over its values and history. */
function rewrite(name: string, x: Tensor, compute: () => Tensor): Tensor {
  if (x.storage.hasLeaf) {
    throw new FlashtraceError(
      'AUTOGRAD',
      `${name}: the target is a leaf that has requiresGrad, or a view of one. Change it inside noGrad()`,
    );
  }
  temporaries(() => {
    const computed = compute().to(x.dtype);
    const result = x.sharding || computed.sharding ? splitAs(computed, x.sharding) : computed;
    withMode({ grad: false }, () => assign(x, result));
    recordOverwrite(x, result);
  });
  return x;
}

/** The in-place form of any op: `x` takes what `compute` makes of its values and of the `others`. */
export function replaceWith(
  name: string,
  x: Tensor,
  others: readonly unknown[],
  compute: (before: Tensor) => Tensor,
): Tensor {
  expectNotCopy(name, expectTensor(name, 'the target', x));
  const fitting = (result: Tensor): Tensor => (expectFits(name, x, result, result.dtype), result);
  // The clone is for a derivative that needs the values as they were.
  if (isTracked(name, x, ...others)) return rewrite(name, x, () => fitting(compute(x.clone())));
  temporaries(() => void assign(x, fitting(compute(x))));
  return x;
}

const SUMS = { add_: inPlace('add'), sub_: inPlace('sub') };
const multiply = inPlace('mul');
const divide = inPlace('div');

declare module '../../core/tensor' {
  interface Tensor {
    /** Takes the values of `source`, which may be of any dtype, on any device. */
    copy_(source: Tensor): this;
    fill_(value: number | boolean): this;
    zero_(): this;
    add_(y: Operand, options?: AddOptions): this;
    sub_(y: Operand, options?: AddOptions): this;
    mul_(y: Operand): this;
    div_(y: Operand, options?: DivOptions): this;
  }
}

for (const [name, apply] of Object.entries(SUMS)) {
  defineMethods({
    [name](this: Tensor, y: Operand, options?: AddOptions) {
      if (options === undefined) return apply(this, y);
      temporaries(() => void apply(this, timesAlpha(name, this, y, options)));
      return this;
    },
  });
}

defineMethods({
  mul_(y) {
    return multiply(this, y);
  },
  div_(y, options) {
    if (!readOptions('div_', options, DIV_OPTIONS).roundingMode) return divide(this, y);
    expectFits('div_', this, expect('div_', 'y', y, KINDS.operand), commonDtype([this, y]));
    temporaries(() => void assign(this, this.div(y, options)));
    return this;
  },
  copy_(source) {
    expectNotCopy('copy_', this);
    const { device, dtype } = expectTensor('copy_', 'source', source);
    // `to` checks that floats fit an integer dtype.
    const checked = holdsFloats(dtype) && isInteger(this.dtype) ? this.dtype : dtype;
    if (device === this.device && checked === dtype) return assign(this, source);
    return temporaries(() => assign(this, source.to(this.device, checked)));
  },
  fill_(value) {
    expectNotCopy('fill_', this);
    return assign(
      this,
      typeof value === 'boolean' ? Number(value) : expect('fill_', 'value', value, KINDS.number),
    );
  },
  zero_() {
    expectNotCopy('zero_', this);
    return assign(this, 0);
  },
});
