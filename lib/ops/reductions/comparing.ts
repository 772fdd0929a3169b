// Comparing whole tensors. Each of these reads its answer to the host.
import { FlashtraceError, formatShape } from '../../backend/errors';
import type { DType } from '../../backend/view';
import { expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { isFloating } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { denseStrides, sameShape } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { where } from '../pointwise/binary';
import { commonDtype, commonShape } from '../shared/elementwise';
import { operand } from '../shared/operands';

export interface ToleranceOptions {
  rtol?: number;
  atol?: number;
  /** Whether NaN is close to NaN. */
  equalNan?: boolean;
}

const TOLERANCE_OPTIONS = {
  rtol: KINDS.nonNegative,
  atol: KINDS.nonNegative,
  equalNan: KINDS.boolean,
};

/** In float32. That of two int32 is exact where it is small, however large they are. */
function distance(x: Tensor, y: Tensor): Tensor {
  const between = (a: Tensor, b: Tensor): Tensor => a.detach().to('float32').sub(b.detach());
  if (isFloating(commonDtype([x, y]))) return between(x, y).abs();
  const [a, b] = [x.to('int32'), y.to('int32')];
  const high = between(a.bitwiseRightShift(16), b.bitwiseRightShift(16));
  return high
    .mul(65536)
    .add(between(a.bitwiseAnd(65535), b.bitwiseAnd(65535)))
    .abs();
}

function closeness(x: Tensor, y: Tensor, rtol: number, atol: number, equalNan = false): Tensor {
  const gap = distance(x, y);
  const allowed = y.detach().to('float32').abs().mul(rtol).add(atol);
  const close = x.eq(y).or(gap.isfinite().and(gap.le(allowed)));
  return equalNan ? close.or(x.isnan().and(y.isnan())) : close;
}

/** Whether `|x - y| <= atol + rtol |y|` everywhere, after broadcasting. By default `rtol` is 1e-5 and `atol` 1e-8. */
export function allclose(x: Tensor, y: Tensor, options?: ToleranceOptions): boolean {
  const {
    rtol = 1e-5,
    atol = 1e-8,
    equalNan,
  } = readOptions('allclose', options, TOLERANCE_OPTIONS);
  commonShape('allclose', [operand('allclose', 'x', x), operand('allclose', 'y', y, x)]);
  return temporaries(() => Boolean(closeness(x, y, rtol, atol, equalNan).all().item()));
}

/** Whether they have the same shape and values. NaN equals nothing. */
export function equal(x: Tensor, y: Tensor): boolean {
  if (!sameShape(operand('equal', 'x', x).shape, operand('equal', 'y', y, x).shape)) return false;
  return temporaries(() => Boolean(x.eq(y).all().item()));
}

/** Those of `torch.testing.assert_close`. */
const TOLERANCES: Partial<Record<DType, [rtol: number, atol: number]>> = {
  float32: [1.3e-6, 1e-5],
  float16: [1e-3, 1e-5],
  bfloat16: [1.6e-2, 1e-5],
};

/** Throws unless the shapes and dtypes are equal and the values close, by default for their dtype. They may be on two devices. */
export function assertClose(actual: Tensor, expected: Tensor, options?: ToleranceOptions): void {
  const name = 'assertClose';
  const given = readOptions(name, options, TOLERANCE_OPTIONS);
  operand(name, 'actual', actual);
  const { shape, dtype } = operand(name, 'expected', expected);
  expectShape(name, 'actual', actual, shape, 'like expected');
  expectDtype(name, 'actual', actual, dtype, 'expected');
  const [usualRtol, usualAtol] = TOLERANCES[dtype] ?? [0, 0];
  const { rtol = usualRtol, atol = usualAtol, equalNan } = given;
  temporaries(() => {
    const [x, y] = [actual, expected].map((tensor) => tensor.detach().to(actual.device).flatten());
    const close = closeness(x, y, rtol, atol, equalNan);
    const wrong = Number(close.not().sum().item());
    if (wrong === 0) return;
    const worst = Number(where(close, -1, distance(x, y)).argmax().item());
    const index = denseStrides(shape).map((stride, dim) => Math.floor(worst / stride) % shape[dim]);
    const [got, wanted] = [x, y].map((tensor) => tensor.select(0, worst).item());
    throw new FlashtraceError(
      'NOT_CLOSE',
      `${name}: ${wrong} of ${x.numel()} elements differ by more than atol ${atol} and rtol ${rtol} allow. The worst is at ${formatShape(index)}: ${got}, where ${wanted} was expected`,
    );
  });
}
