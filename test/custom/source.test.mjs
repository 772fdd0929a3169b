import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addonFor } from '../../dist/backend/addon.js';
import { compileKernel } from '../../dist/custom/signature.js';
import { planLaunch } from '../../dist/custom/source-kernel.js';
import { customOp } from '../support/custom-ops.mjs';
import { onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const scaling = (type) => ({
  source: `
    __global__ void scale(const ${type}* __restrict__ x, ${type}* out, float factor, int count) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < count) out[i] = x[i] * factor;
    }`,
  entry: 'scale',
  launch: ({ x }, out) => ({
    grid: Math.ceil(x.numel() / 64),
    block: 64,
    args: [x, out, 2, x.numel()],
  }),
});

function skipWithoutCompiler(suite, backend) {
  try {
    addonFor(backend).compilerVersion();
  } catch (error) {
    if (!['MISSING_ADDON', 'MISSING_LIBRARY'].includes(error.code)) throw error;
    suite.skip();
  }
}

describe("a kernel's source", () => {
  before(function () {
    skipWithoutCompiler(this, 'cuda');
  });
  const compile = (source, entry = 'run') =>
    compileKernel('op', { source, entry }, { backend: 'cuda', architecture: 'sm_90' });

  it('gives up its parameters and its symbol with no GPU', () => {
    const types =
      'const half* __restrict__, bfloat16*, const void*, bool*, const int, size_t, int64_t, double, bool';
    const { parameters, symbol } = compile(`extern "C" __global__ void run(${types}) {}`);
    assert.equal(symbol, 'run');
    assert.equal(
      parameters.map(({ name }) => name).join(', '),
      'half*, bfloat16*, void*, bool*, int, unsigned long, long, double, bool',
    );
    const mangled = compile('__global__ void runs(int) {} __global__ void run() {}');
    assert.deepEqual([mangled.symbol, mangled.parameters], ['_Z3runv', []]);
    for (const type of ['float', 'half', 'bfloat16'])
      assert.equal(compile(scaling(type).source, 'scale').parameters[0].name, `${type}*`);
  });

  it("is refused with the user's own line numbers, or with what cannot be passed", () => {
    for (const [source, message] of [
      ['\n__global__ void run() { nothing(); }', /op\.cu\(2\).*nothing/],
      ['__global__ void other() {}', /entry.*"run" is undefined/],
      ['__device__ void run() {}', /must be a __global__ function/],
      ['__global__ void run(int, float4*) {}', /parameter 1 of run must be one of .* as void\*/],
    ])
      assertFails(() => compile(source), 'BAD_SOURCE', message);
  });
});

describe('what launch returns', () => {
  const types = [
    { name: 'float*', kind: 'pointer', dtype: 'float32' },
    { name: 'int', kind: 'int32', range: [-8, 7] },
    { name: 'bool', kind: 'bool' },
  ];
  const [x, out] = [ft.ones([2, 3]), ft.arange(2)];
  const plan = (launch) =>
    planLaunch(
      'op',
      { entry: 'run', launch: (...given) => ({ grid: [1, 2], block: 32, ...launch(...given) }) },
      types,
      { x },
      out,
    );

  it('becomes typed parameters', () => {
    const { grid, block, parameters } = plan(({ x }) => ({ args: [x, x.numel(), true] }));
    assert.deepEqual([grid, block], [[1, 2], [32]]);
    assert.equal(parameters[0][1], x);
    assert.deepEqual(parameters.slice(1), [
      ['int32', 6],
      ['bool', 1],
    ]);
    assert.deepEqual(plan(() => ({ args: [null, 0, false] })).parameters[0], [
      'pointer',
      undefined,
    ]);
  });

  it("is checked against the kernel's signature", () => {
    for (const [launch, message, code = 'INVALID_ARGUMENT'] of [
      [
        ({ x }) => ({ args: [x] }),
        /number of args must be 3, for run\(float\*, int, bool\), but got 1/,
      ],
      [
        () => ({ args: [1, 1, true] }),
        /args\[0\], for the kernel's float\*, must be one of the tensors/,
      ],
      [() => ({ args: [x, 1, true] }), /one of the tensors that launch was given/],
      [
        (_, out) => ({ args: [out, 1, true] }),
        /a float32 tensor, but got 'int32'/,
        'DTYPE_MISMATCH',
      ],
      [({ x }) => ({ args: [x, x, true] }), /args\[1\].* must be a whole number/],
      [({ x }) => ({ args: [x, 0.5, true] }), /must be a whole number/],
      [({ x }) => ({ args: [x, 8, true] }), /from -8 to 7, but got 8/],
      [({ x }) => ({ args: [x, 1, 1] }), /args\[2\].* must be a boolean/],
      [() => ({ grid: 1.5, args: [] }), /result.grid must be/],
      [() => ({ block: [1, 1, 1, 1], args: [] }), /result.block must be/],
    ])
      assertFails(() => plan(launch), code, message);
  });
});

onGpu('an op from source', (device) => {
  const [backend] = device.split(':');
  before(function () {
    skipWithoutCompiler(this, backend);
  });
  const sample = sampler(device);
  const fromSource = (kernel, rest) => customOp({ kernels: { [backend]: kernel }, ...rest });

  it('takes each float dtype in any layout, and passes opcheck', () => {
    for (const [dtype, type] of Object.entries({
      float32: 'float',
      float16: 'half',
      bfloat16: 'bfloat16',
    })) {
      const double = fromSource(scaling(type), { backward: (grad) => ({ x: double(grad) }) });
      for (const layout of ['dense', 'transposed', 'misaligned'])
        ft.opcheck(double, [sample([5, 30], { dtype, layout })], {
          reference: ({ x }) => x.mul(2),
        });
    }
  });

  it('is replayed with no call into JavaScript', () => {
    let plans = 0;
    const kernel = scaling('float');
    const double = fromSource({
      ...kernel,
      launch: (...given) => (plans++, kernel.launch(...given)),
    });
    const compiled = ft.compile((x) => double(x.neg()).neg(), { fullgraph: true });
    compiled(sample([100]));
    const planned = plans;
    for (const x of [sample([100]), sample([100]), sample([100])])
      assertSame(compiled(x), x.mul(2));
    assert.equal(plans, planned);
  });

  it('sees strides where it asks to, and else cannot write through them', () => {
    const kernel = {
      source: `extern "C" __global__ void bump(float* x, long stride) { x[threadIdx.x * stride] += 1; }`,
      entry: 'bump',
      launch: ({ x }) => ({ grid: 1, block: x.numel(), args: [x, x.strides[0]] }),
    };
    const inPlace = { meta: () => [], mutates: ['x'] };
    const x = ft.zeros([2, 2], { device });
    fromSource({ ...kernel, strided: true }, inPlace)(x.select(1, 1));
    assert.deepEqual(x.toArray(), [
      [0, 1],
      [0, 1],
    ]);
    assertFails(
      () => fromSource(kernel, inPlace)(x.select(1, 1)),
      'INVALID_ARGUMENT',
      /x must be contiguous/,
    );
  });

  it('refuses a dtype that its kernel does not take', () => {
    const x = sample([4], { dtype: 'float16' });
    assertFails(
      () => fromSource(scaling('float'))(x),
      'DTYPE_MISMATCH',
      /must be a float32 tensor/,
    );
  });

  it('fails opcheck where it writes past its output', () => {
    const source = `__global__ void fill(float* out) { out[threadIdx.x] = 1; }`;
    const padded = fromSource({
      source,
      entry: 'fill',
      launch: (_, out) => ({ grid: 1, block: 128, args: [out] }),
    });
    assertFails(
      () => ft.opcheck(padded, [sample([5])]),
      'OPCHECK',
      /wrote outside output 0.*offset 5/,
    );
  });
});
