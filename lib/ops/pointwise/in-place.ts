import { badArgument, FlashtraceError, formatShape } from '../../backend/errors';
import { FLOAT8, type DType } from '../../backend/view';
import { expect, expectTensor, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { category, isFloating } from '../../core/dtype';
import { refuseGradient } from '../../core/float8';
import { expectNotCopy } from '../../core/guards/lost-writes';
import { mode, withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { broadcastsTo, repeatsElements, sameShape } from '../../core/shape';
import { defineMethods, Tensor } from '../../core/tensor';
import { DIV_OPTIONS, timesAlpha, type AddOptions, type DivOptions } from './binary';
import { commonDtype, copy, expectHeld, pointwise, type Operand } from '../shared/elementwise';
import { splitAs } from '../sharding/marks';
import { elementwise } from '../sharding/rules';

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
  if (x.storage.isCopy)
    throw badArgument(name, 'the target', 'other than a part of a fully sharded tensor', x);
}

/** Whether autograd must follow an op on these arguments. */
export function isTracked(...values: readonly unknown[]): boolean {
  return mode.grad && values.some((value) => value instanceof Tensor && value.requiresGrad);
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
    if (fn === 'copy' && x.dtype === FLOAT8 && y instanceof Tensor)
      refuseGradient(name, 'source', y);
    const differentiable =
      mode.grad &&
      isFloating(x.dtype) &&
      (x.requiresGrad || (y instanceof Tensor && y.requiresGrad));
    if (!differentiable) return (withMode({ grad: false }, () => op({ x, y })), x);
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

/** For each slice: its base, and what that would be with other values in the slice. */
const slices = new WeakMap<Tensor, { base: Tensor; rebuild: (part: Tensor) => Tensor }>();

export function noteSlice(view: Tensor, base: Tensor, rebuild: (part: Tensor) => Tensor): Tensor {
  slices.set(view, { base, rebuild });
  return view;
}

/** `x`, and each tensor that it is a slice of, with what that becomes when `x` becomes `result`. */
function withBases(x: Tensor, result: Tensor): [Tensor, Tensor][] {
  const { base, rebuild } = slices.get(x) ?? {};
  const follows =
    base &&
    !base.disposed &&
    base.historyVersion === x.storage.historyVersion &&
    !repeatsElements(base);
  return [[x, result], ...(follows && rebuild ? withBases(base, rebuild(result)) : [])];
}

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
    const changes = withBases(x, result);
    withMode({ grad: false }, () => assign(x, result));
    x.storage.historyVersion += 1;
    for (const [tensor, { origin }] of changes) {
      tensor.setOrigin(origin);
      tensor.historyVersion = x.storage.historyVersion;
    }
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
  if (isTracked(x, ...others)) return rewrite(name, x, () => fitting(compute(x.clone())));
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
    if (expectTensor('copy_', 'source', source).device === this.device) return assign(this, source);
    return temporaries(() => assign(this, source.to(this.device)));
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
