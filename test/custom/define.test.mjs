import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { customOp, likeX } from '../support/custom-ops.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice('an op with a TypeScript kernel', (device) => {
  const sample = sampler(device);

  it('reads values with no graph break, and runs on each call of one trace', () => {
    let runs = 0;
    const sort = customOp({
      kernel({ x }, out) {
        runs += 1;
        out.copy_(ft.tensor(x.dataSync().sort(), { shape: x.shape }));
      },
    });
    const body = (x) => sort(x.neg()).add(1);
    const compiled = ft.compile(body, { fullgraph: true });
    const inputs = [sample([5]), sample([5]), sample([5])];
    const results = inputs.map((x) => compiled(x));
    assert.deepEqual([runs, compiled.stats.traces], [3, 1]);
    inputs.forEach((x, i) => assertSame(results[i], body(x)));
  });

  it('has its derivative, eager and compiled, with zeros for an output that is not used', () => {
    const powers = customOp({
      schema: { x: 'tensor', shifts: 'tensors', scale: 'number?' },
      meta: (args) => [likeX(args), likeX(args)],
      kernel({ x, shifts, scale = 1 }, [shifted, square]) {
        shifted.copy_(shifts.reduce((sum, shift) => sum.add(shift), x.mul(scale)));
        square.copy_(x.mul(x));
      },
      saves: ['x'],
      backward: ([dShifted, dSquare], { x, shifts, scale = 1 }, needs) => ({
        x: needs.x && dShifted.mul(scale).add(dSquare.mul(x).mul(2)),
        shifts: shifts.map(() => dShifted),
      }),
    });
    const [x, shift] = [[1, 2], 5].map((data) => ft.tensor(data, { device, requiresGrad: true }));
    for (const wrap of [(fn) => fn, ft.compile]) {
      const call = wrap(() => powers(x, [shift], 3));
      const slopes = (place) =>
        ft.grad(call()[place].sum(), [x, shift]).map((grad) => grad.toArray());
      assert.deepEqual(slopes(0), [[3, 3], 2]);
      assert.deepEqual(slopes(1), [[2, 4], 0]);
    }
  });

  it('changes what it mutates, which autograd notices', () => {
    const bump = customOp({ meta: () => [], mutates: ['x'], kernel: ({ x }) => x.add_(1) });
    const x = ft.zeros([2], { device });
    const weight = ft.ones([2], { device, requiresGrad: true });
    const compiled = ft.compile((x) => void bump(x));
    const product = weight.mul(x).sum();
    for (const call of [bump, compiled, compiled]) call(x);
    assert.deepEqual(x.toArray(), [3, 3]);
    assertFails(() => product.backward(), 'AUTOGRAD', /changed in place/);
    assertFails(() => bump(weight), 'AUTOGRAD', /x has requiresGrad.*noGrad/);
    assertFails(() => bump(x.expand([2, 2])), 'INVALID_ARGUMENT', /not expanded/);
  });

  it('gets outputs with the strides that meta asks for', () => {
    const x = sample([2, 3]);
    const out = customOp({ meta: (args) => ({ ...likeX(args), strides: [1, 2] }) })(x);
    assert.deepEqual(out.strides, [1, 2]);
    assertSame(out, x.mul(2));
  });

  it('is one row of a profile, whatever it calls', () => {
    const [double, x] = [customOp(), sample([2])];
    const rows = ft.profile(() => double(x)).rows();
    assert.deepEqual(
      rows.map(({ name }) => name),
      [double.name],
    );
  });
});

describe('defineOp', () => {
  const x = ft.ones([2, 3]);

  it('registers the op, which takes arguments by name or in order, and checks them', () => {
    const op = customOp({
      schema: { x: 'tensor', times: 'int' },
      kernel: ({ x, times }, out) => out.copy_(x.mul(times)),
    });
    assert.equal(ft.ops[op.name], op);
    assertSame(op({ times: 3, x }), op(x, 3));
    assertFails(() => op(x, 0.5), 'INVALID_ARGUMENT', /times must be a whole number, but got 0.5/);
  });

  it('needs no kernel on the meta device, and says where one is missing', () => {
    const op = customOp({ kernels: {} });
    assert.deepEqual(op(ft.empty([4], { device: 'meta' })).shape, [4]);
    assertFails(() => op(x), 'NOT_SUPPORTED', /no kernel for cpu/);
  });

  it('refuses a bad definition, and registers nothing', () => {
    const source = { source: '//', entry: 'run', launch() {} };
    const before = Object.keys(ft.ops);
    for (const [definition, message] of [
      [{ name: 'add' }, /name must be one that no op has yet/],
      [{ name: '' }, /definition.name must be a string/],
      [{ meta: undefined }, /definition.meta must be a function/],
      [{ aliases: 'x' }, /each field of definition must be one of .* but got 'aliases'/],
      [{ schema: { x: 'Tensor' } }, /schema.x must be 'tensor', .* but got 'Tensor'/],
      [{ schema: { out: 'tensor' } }, /each name in schema .* but got 'out'/],
      [{ kernels: { gpu() {} } }, /each field of kernels must be one of cpu, cuda, hip/],
      [{ kernels: { cpu: source } }, /kernels.cpu must be a function/],
      [
        { kernels: { cuda: { ...source, entry: 'a b' } } },
        /kernels.cuda.entry must be an identifier/,
      ],
      [
        { kernels: { hip: { source: '//', entry: 'run' } } },
        /kernels.hip.launch must be a function/,
      ],
      [{ mutates: ['y'] }, /each of mutates must be a tensor argument \(x\), but got 'y'/],
      [{ saves: ['result'] }, /each of saves must be .* but got 'result'/],
    ])
      assertFails(() => customOp(definition), 'INVALID_ARGUMENT', message);
    assertFails(() => ft.defineOp(), 'INVALID_ARGUMENT', /definition must be an object/);
    assert.deepEqual(Object.keys(ft.ops), before);
  });

  it('checks what meta returns', () => {
    const spec = { shape: [2, 3], dtype: 'float32' };
    for (const [result, message] of [
      [undefined, /meta: result must be an object such as \{ shape, dtype, strides \}/],
      [{ shape: [2, 3] }, /result.dtype must be/],
      [[spec, { ...spec, shape: [1.5] }], /result\[1\].shape must be/],
      [{ ...spec, offset: 1 }, /but got 'offset'/],
      [{ ...spec, strides: [1] }, /result.strides must be one for each dim of \[2, 3\]/],
      [{ ...spec, strides: [2, 1] }, /no two elements in one place/],
    ])
      assertFails(() => customOp({ meta: () => result })(x), 'INVALID_ARGUMENT', message);
  });

  it('refuses a kernel that hands its result back, or is async', () => {
    for (const [definition, message] of [
      [{ kernel: ({ x }) => x.neg() }, /gave back a float32 tensor \[2, 3\] on cpu of its own/],
      [{ kernel: ({ x }) => x.view([6]) }, /that aliases x/],
      [
        { meta: (args) => [likeX(args)], kernel: ({ x }, out) => void (out[0] = x) },
        /that aliases x/,
      ],
      [{ kernel: async () => {} }, /must be synchronous/],
    ])
      assertFails(() => customOp(definition)(x), 'INVALID_ARGUMENT', message);
  });

  it('refuses to write what has requiresGrad into a tensor that would have no history', () => {
    const addTo = customOp({
      schema: { x: 'tensor', total: 'tensor' },
      mutates: ['total'],
      meta: () => [],
      kernel: ({ x, total }) => void total.add_(x),
    });
    const [leaf, total] = [ft.ones([2], { requiresGrad: true }), ft.zeros([2])];
    assertFails(() => addTo(leaf, total), 'AUTOGRAD', /x has requiresGrad.*change to total/);
    ft.noGrad(() => addTo(leaf, total));
    assert.deepEqual(total.toArray(), [1, 1]);
  });

  it('checks what backward reads and returns', () => {
    const leaf = ft.ones([2, 3], { requiresGrad: true });
    for (const [backward, code, message] of [
      [undefined, 'AUTOGRAD', /has no derivative/],
      [(grad) => grad, 'INVALID_ARGUMENT', /gradients by name, as \{ x \}/],
      [(grad) => ({ y: grad }), 'INVALID_ARGUMENT', /gradients by name/],
      [() => ({}), 'INVALID_ARGUMENT', /gradient of x must be a tensor, or null for zero/],
      [(grad) => ({ x: grad.sum(0) }), 'SHAPE_MISMATCH', /gradient of x must be of shape \[2, 3\]/],
      [(grad) => ({ x: grad.to('meta') }), 'DEVICE_MISMATCH', /must be on cpu/],
      [(grad, { x }) => ({ x: grad.mul(x) }), 'DISPOSED', /in saves/],
    ])
      assertFails(() => customOp({ backward })(leaf).sum().backward(), code, message);
    customOp({ backward: () => ({ x: null }) })(leaf)
      .sum()
      .backward();
    assert.equal(leaf.grad, null);
  });
});
