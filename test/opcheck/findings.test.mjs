import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import modes from '../../dist/core/mode.js';
import { customOp, likeX } from '../support/custom-ops.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { examplesOf } from '../support/examples.mjs';
import { assertSame, FLOATS } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const assertFinds = (op, args, message, options) =>
  assertFails(() => ft.opcheck(op, args, options), 'OPCHECK', message);

onEachDevice("opcheck, of attention's softmaxD", (device) => {
  const SCHEMA = {
    ...Object.fromEntries(
      ['dOut', 'q', 'k', 'v', 'out', 'lse'].map((name) => [
        name === 'out' ? 'result' : name,
        'tensor',
      ]),
    ),
    ...{ layout: 'string?', cuSeqlensQ: 'tensor?', cuSeqlensKv: 'tensor?' },
  };
  const softmaxD = ({ result, ...args }) => ft.ops.attentionBackward({ ...args, out: result })[3];
  const copying = (args, out) => out.copy_(softmaxD(args));
  const padded = (shape) => shape.with(-1, 128);

  /** An op that gives `softmaxD`, whose meta function derives a shape from that of `lse`. */
  const opWith = (shapeOf, kernel = copying) =>
    customOp({
      schema: SCHEMA,
      meta: ({ lse }) => ({ shape: shapeOf(lse.shape, lse.device), dtype: 'float32' }),
      kernel,
    });
  const argsFor = (layout) => {
    const example = examplesOf('attentionBackward', device).find((args) => args.layout === layout);
    return Object.fromEntries(
      Object.keys(SCHEMA).map((name) => [name, example[name === 'result' ? 'out' : name]]),
    );
  };

  it('passes the right shape, packed or not', () => {
    for (const layout of [undefined, 'thd'])
      ft.opcheck(
        opWith((shape) => shape),
        argsFor(layout),
        { reference: softmaxD },
      );
  });

  it('catches one padded to 128 by meta, by the kernel, or by fake tensors alone', () => {
    const args = argsFor(undefined);
    const intoPadding = (args, out) => out.narrow(-1, 0, 3).copy_(softmaxD(args));
    const padding = (args, out) =>
      out.copy_(ft.cat([softmaxD(args), out.newFull([2, 2, 125], 0)], -1));
    assertFinds(opWith(padded), args, /shape \[2, 2, 128\] by meta, but \[2, 2, 3\] as the kernel/);
    assertFinds(
      opWith(padded, intoPadding),
      args,
      /left 500 of the 512 elements of output 0 unwritten, the first at \[0, 0, 3\]/,
    );
    assertFinds(
      opWith((shape) => shape, padding),
      args,
      /\[2, 2, 3\] by meta, but \[2, 2, 128\]/,
    );
    assertFinds(
      opWith(padded, padding),
      args,
      /\[2, 2, 128\] by the op, but \[2, 2, 3\] by the reference/,
      { reference: softmaxD },
    );
    assertFinds(
      opWith((shape, place) => (place === 'meta' ? padded(shape) : shape)),
      args,
      /\[2, 2, 128\] on the meta device, but \[2, 2, 3\] on/,
    );
  });

  it('catches a packed one that keeps a batch dim, which copy_ would broadcast into', () => {
    const [op, args] = [opWith((shape) => [1, ...shape]), argsFor('thd')];
    assert.deepEqual(op(args).shape, [1, 2, 5]);
    assertFinds(op, args, /shape \[1, 2, 5\] by meta, but \[2, 5\] as the kernel/);
  });
});

onEachDevice('opcheck', (device) => {
  const sample = sampler(device);
  const square = { kernel: ({ x }, out) => out.copy_(x.mul(x)), saves: ['x'] };

  it('finds a dtype or strides that differ', () => {
    const args = [sample([2, 3])];
    const withMeta = (changes) =>
      customOp({ meta: (args) => ({ ...likeX(args), ...changes(args) }) });
    assertFinds(
      withMeta(() => ({ dtype: 'int32' })),
      args,
      /dtype int32 by meta, but float32/,
    );
    assertFinds(
      withMeta(({ x }) => x.device === 'meta' && { strides: [1, 2] }),
      args,
      /strides \[1, 2\] on the meta device/,
    );
    assertFinds(
      withMeta(({ x }) => ({ shape: [2, 3 + 0 * x.sum().item()] })),
      args,
      /on the meta device, threw/,
    );
  });

  it('finds a kernel that reads its output first, or leaves one that is all zeros unwritten', () => {
    assertFinds(
      customOp({ kernel: ({ x }, out) => out.add_(x) }),
      [sample([3])],
      /reads its output/,
    );
    assertFinds(customOp({ kernel() {} }), [sample([3], { dtype: 'bool' })], /left 3 of the 3/);
  });

  it('finds mutation that is not declared, even where the values stay', () => {
    for (const factor of [2, 1]) {
      const kernel = ({ x }, out) => out.copy_(x.mul_(factor));
      assertFinds(customOp({ kernel }), [sample([3])], /changed x, which mutates does not list/);
      ft.opcheck(customOp({ kernel, mutates: ['x'] }), [sample([3])]);
    }
  });

  it('finds aliases, given back or kept', () => {
    let kept;
    assertFinds(customOp({ kernel: ({ x }) => x }), [sample([3])], /aliases x/);
    const kernel = ({ x }, out) => void (kept = ft.keep(out.copy_(x).detach()));
    assertFinds(customOp({ kernel }), [sample([3])], /kept an alias of output 0/);
    kept.dispose();
  });

  it('passes a right derivative and finds a wrong one, in each dtype', () => {
    const slope = (factor) =>
      customOp({ ...square, backward: (grad, { x }) => ({ x: grad.mul(x).mul(factor) }) });
    for (const dtype of FLOATS) {
      const args = { x: sample([10, 10], { dtype, layout: 'transposed' }) };
      ft.opcheck(slope(2), args);
      assertFinds(
        slope(dtype === 'float32' ? 2.01 : 1),
        args,
        /gradient of x at \[\d, \d\].* by backward, but .* by finite differences/,
      );
    }
    assertFinds(slope(NaN), [sample([2])], /is NaN by backward/);
    assertFinds(
      customOp({ ...square, backward: () => ({ x: null }) }),
      [sample([2])],
      /is 0 by backward/,
    );
  });

  it('is not misled by a kink, a pole or a short period', () => {
    const near = ft.tensor([1e-3, -1e-3, 0, 0.012], { device });
    ft.opcheck(ft.ops.relu, [near]);
    ft.opcheck(ft.ops.log, [near.abs().add(1e-4)]);
    ft.opcheck(ft.ops.sin, [near.add(300)]);
  });

  it('checks only the outputs that are said to have gradients', () => {
    const op = customOp({
      meta: (args) => [likeX(args), likeX(args)],
      kernel: ({ x }, out) => out.forEach((each) => each.copy_(x)),
      backward: ([grad]) => ({ x: grad }),
    });
    assertFinds(op, [sample([2])], /from output 1/);
    ft.opcheck(op, [sample([2])], { differentiableOutputs: [0] });
  });

  it('finds values that differ from a reference', () => {
    assertFinds(customOp(), [sample([2])], /output 0 at \[0\] is .* by the reference/, {
      reference: ({ x }) => x.mul(2.001),
    });
  });

  it('finds what differs only when compiled', () => {
    const isTraced = () => modes.mode.tracer !== undefined;
    const meta = ({ x }) => ({ shape: x.shape, dtype: x.dtype, strides: isTraced() ? [2] : [1] });
    assertFinds(
      customOp({ meta }),
      [sample([3])],
      /strides \[2\] in a trace, but \[1\] in eager mode/,
    );
    // A kernel whose result depends on whether it is compiled.
    let isDeferred = false;
    const stateful = customOp({
      meta: (args) => ((isDeferred = isTraced()), likeX(args)),
      kernel: ({ x }, out) => void out.copy_(x.mul(isDeferred ? 2 : 1)),
    });
    assertFinds(
      stateful,
      [sample([3])],
      /output 0 at \[0\] is .* when compiled, but .* in eager mode/,
    );
  });

  it('leaves the arguments and the random state as they were', () => {
    const op = customOp({
      mutates: ['x'],
      kernel: ({ x }, out) => out.copy_(ft.dropout(x.add_(1))),
    });
    const x = sample([16]);
    const before = x.clone();
    const draw = () => ft.rand([4], { device });
    ft.manualSeed(3);
    ft.opcheck(op, [x]);
    const drawn = draw();
    ft.manualSeed(3);
    assertSame(drawn, draw());
    assertSame(x, before);
  });
});

describe('opcheck', () => {
  it('runs in deterministic mode, and restores the setting even where it throws', () => {
    const seen = new Set();
    assertFinds(
      customOp({ kernel: () => void seen.add(modes.mode.deterministic) }),
      [ft.ones([1])],
      /unwritten/,
    );
    assert.deepEqual([[...seen], modes.mode.deterministic], [[true], false]);
  });

  it('refuses bad arguments', () => {
    const [{ neg }, x] = [ft.ops, ft.ones([2])];
    assertFails(
      () => ft.opcheck(ft.gelu, { x }),
      'INVALID_ARGUMENT',
      /op must be one from defineOp/,
    );
    assertFails(() => ft.opcheck(neg, x), 'INVALID_ARGUMENT', /args must be \{ x \} or \[x\]/);
    assertFails(() => ft.opcheck(neg, { x: 1 }), 'INVALID_ARGUMENT', /x must be a tensor/);
    assertFails(() => ft.opcheck(neg, [x.to('meta')]), 'DEVICE_MISMATCH', /has data/);
    assertFails(
      () => ft.opcheck(neg, [x], { differentiableOutputs: [1] }),
      'INVALID_ARGUMENT',
      /among the 1 outputs/,
    );
  });
});
