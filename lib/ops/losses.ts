import { badArgument } from '../backend/errors';
import {
  expectDtype,
  expectFloating,
  expectShape,
  expectTensor,
  numberThat,
  oneOf,
  readOptions,
} from '../core/checks';
import { register } from '../core/dispatch';
import { fitsInt32 } from '../core/dtype';
import { refuseFloat8 } from '../core/float8';
import { mode } from '../core/mode';
import { firstGradient } from '../core/record';
import type { Spec } from '../core/registry';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { where } from './binary';
import { dense } from './copies';
import { arange } from './creation';
import { commonDtype, floating } from './elementwise';
import { widened } from './precision';
import { numbered } from './sharding/labels';
import { byDims } from './sharding/rules';

const INT32 = numberThat('a whole number that fits int32', fitsInt32);

const crossEntropyBackward = register({
  name: 'crossEntropyBackward',
  schema: {
    grad: 'tensor',
    logits: 'tensor',
    targets: 'tensor',
    lse: 'tensor',
    residuals: 'tensor',
    ignoreIndex: INT32,
  },
  prepare: ({ grad }) => ({ grad: dense(grad) }),
  meta: ({ logits }) => ({ shape: logits.shape, dtype: logits.dtype }),
  launches: ({ grad, logits, targets, lse, residuals, ignoreIndex }, out) => ({
    kernel: 'CrossEntropyBackward',
    tensors: [logits, targets, grad, lse, out, residuals],
    numbers: [ignoreIndex],
  }),
});

/** What `crossEntropyBackward` gives, in ops that have derivatives, for a backward pass that is recorded. */
function recordedGradient(
  grad: Tensor,
  logits: Tensor,
  targets: Tensor,
  ignoreIndex: number,
): Tensor {
  const chosen = targets.unsqueeze(-1);
  const counts = chosen.ne(ignoreIndex);
  const isTarget = chosen.eq(arange(logits.shape[logits.ndim - 1], { device: logits.device }));
  const shares = where(counts, logits.to('float32'), 0).softmax();
  return where(counts, shares.sub(isTarget.to('float32')).mul(grad.unsqueeze(-1)), 0);
}

/** Gives each row's loss, and for the backward pass its log-sum-exp and what rounding took from that. */
const crossEntropyOp = register({
  name: 'crossEntropy',
  schema: { logits: 'tensor', targets: 'tensor', ignoreIndex: INT32 },
  prepare: ({ logits, targets }) => ({ logits: dense(logits), targets: dense(targets) }),
  meta({ logits, targets }): Spec[] {
    expectFloating('crossEntropy', 'logits', logits);
    if (!logits.shape.at(-1))
      throw badArgument('crossEntropy', 'logits', '[..., classes]', logits, 'SHAPE_MISMATCH');
    expectDtype('crossEntropy', 'targets', targets, 'int32');
    expectShape(
      'crossEntropy',
      'targets',
      targets,
      logits.shape.slice(0, -1),
      "since the classes are on the logits' last dim",
    );
    const perRow: Spec = { shape: targets.shape, dtype: 'float32' };
    return [perRow, perRow, perRow];
  },
  sharding: byDims(({ targets }) => {
    const rows = numbered(targets.shape);
    return { args: { logits: rows, targets: rows }, out: rows };
  }),
  launches: ({ logits, targets, ignoreIndex }, out) => ({
    kernel: 'CrossEntropy',
    tensors: [logits, targets, ...out],
    numbers: [ignoreIndex],
  }),
  saves: ['logits', 'targets', 'out[1]', 'out[2]'],
  backward(grads, { logits, targets, ignoreIndex, out: [, lse, residuals] }) {
    const grad = firstGradient('crossEntropy', grads);
    if (mode.grad) return { logits: recordedGradient(grad, logits, targets, ignoreIndex) };
    return { logits: crossEntropyBackward({ grad, logits, targets, lse, residuals, ignoreIndex }) };
  },
});

export interface LossOptions {
  reduction?: 'mean' | 'sum' | 'none';
}

const LOSS_OPTIONS = { reduction: oneOf('mean', 'sum', 'none') };

/** The classes are on the last dim. It is computed in float32; the mean is over the targets that count. */
export function crossEntropy(
  logits: Tensor,
  targets: Tensor,
  options?: LossOptions & { ignoreIndex?: number },
): Tensor {
  const { ignoreIndex = -100, reduction = 'mean' } = readOptions('crossEntropy', options, {
    ...LOSS_OPTIONS,
    ignoreIndex: INT32,
  });
  return temporaries(() => {
    const [losses] = crossEntropyOp({ logits, targets, ignoreIndex });
    if (reduction === 'none') return losses;
    return reduction === 'sum' ? losses.sum() : losses.sum().div(targets.ne(ignoreIndex).sum());
  });
}

/** `x` and `y` must have one shape: broadcasting here is nearly always a mistake. */
export function mseLoss(x: Tensor, y: Tensor, options?: LossOptions): Tensor {
  const { reduction = 'mean' } = readOptions('mseLoss', options, LOSS_OPTIONS);
  expectShape(
    'mseLoss',
    'y',
    expectTensor('mseLoss', 'y', y),
    expectTensor('mseLoss', 'x', x).shape,
    'like x',
  );
  refuseFloat8('mseLoss', 'x', x);
  refuseFloat8('mseLoss', 'y', y);
  const dtype = widened(floating(commonDtype([x, y])));
  return temporaries(() => {
    const squares = (y.dtype === 'float32' ? x : x.to('float32')).sub(y).pow(2);
    return reduction === 'none' ? squares.to(dtype) : squares[reduction](null, { dtype });
  });
}
