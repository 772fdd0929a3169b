// Arguments for every built-in op.
import * as ft from 'flashtrace';
import { traceMask } from '../../dist/attention/mods/trace.js';
import { sampler } from './tensors.mjs';

const POSITIVE = { low: 0.5, high: 2 };
const each = (names, example) =>
  Object.fromEntries(names.split(' ').map((name) => [name, example]));

/** Makers of arguments. A `spaced` tensor stays clear of whole numbers, and its values of each other. */
function makers(device, dtype, layout) {
  const sample = sampler(device);
  const float = (shape, range) => sample(shape, { dtype, layout, ...range });
  return {
    device,
    dtype,
    float,
    dense: (shape, options) => sample(shape, { dtype, ...options }),
    single: (shape) => sample(shape, POSITIVE),
    ints: (shape, high) => sample(shape, { dtype: 'int32', low: 0, high }),
    indices: (values) => ft.tensor(values, { dtype: 'int32', device }),
    flags: (shape) => sample(shape, { dtype: 'bool', layout }),
    of: (values) => ft.tensor(values, { dtype, device }),
    spaced: () =>
      ft.tensor(
        [
          [-1.7, 0.4, 1.3],
          [2.6, -0.6, 0.8],
        ],
        { dtype, device },
      ),
  };
}

const withNumberAndTensor = (m, x, y) => [
  { x, y },
  { x: m.spaced(), y: 2 },
];

/** No index repeats, since a GPU would add those in any order. */
const scattering = (m) => ({
  x: m.spaced(),
  dim: -1,
  index: m.indices([
    [2, 0],
    [1, 2],
  ]),
  src: m.of([
    [2, -2],
    [1, -1],
  ]),
});

/** Small codes, so that finite differences in the scales are accurate. */
function quantized(m, weights) {
  const shared = { scales: m.single([3, 2]), groupSize: 8 };
  if (weights !== 'int4') return { codes: m.single([3, 16]).sub(1).to(weights), ...shared };
  const codes = m.indices([
    [0x01201021, 0x10020110],
    [0x21001200, 0x02110012],
    [0x11020201, 0x20112100],
  ]);
  return { codes, zeros: m.ints([3, 2], 3).to('uint8'), ...shared };
}

/** The ops with a derivative. Of those with several outputs, `DIFFERENTIABLE_OUTPUTS` count. */
export const DIFFERENTIABLE = {
  ...each('neg exp tanh sigmoid sin cos gelu geluTanh silu softmax logSoftmax', (m) => [
    { x: m.float([2, 3]) },
  ]),
  ...each('log sqrt rsqrt', (m) => [{ x: m.float([2, 3], POSITIVE) }]),
  ...each('geluBackward geluTanhBackward siluBackward', (m) => [
    { grad: m.float([2, 3]), x: m.float([2, 3]) },
  ]),
  ...each('abs sign relu', (m) => [{ x: m.spaced() }]),
  ...each('add sub mul div pow', (m) =>
    withNumberAndTensor(m, m.float([2, 1, 3], POSITIVE), m.float([2, 1], POSITIVE)),
  ),
  ...each('floorDiv truncDiv remainder minimum maximum', (m) =>
    withNumberAndTensor(m, m.spaced(), m.of([1, -1, 1])),
  ),
  where: (m) => [
    { condition: m.flags([2, 3]), x: m.float([3]), y: m.float([2, 1]) },
    { condition: m.flags([2, 3]), x: 1, y: m.float([2, 3]) },
  ],
  clamp: (m) => [
    { x: m.spaced(), min: m.of([-1, 0, 2]), max: m.of([[1], [1.5]]) },
    { x: m.spaced(), max: 1 },
  ],
  cast: (m) => [{ x: m.float([2, 3]), dtype: 'float32' }],
  transfer: (m) => [{ x: m.float([2, 3]), device: 'cpu' }],
  cat: (m) => [{ tensors: [m.float([2, 1]), m.float([2, 0]), m.float([2, 3])], dim: -1 }],
  view: (m) => [{ x: m.dense([2, 3]), shape: [3, -1] }],
  permute: (m) => [{ x: m.float([2, 3, 2]), dims: [1, -1, 0] }],
  expand: (m) => [{ x: m.float([2, 1]), shape: [2, -1, 3] }],
  narrow: (m) => [{ x: m.float([2, 4]), dim: -1, start: -3, length: 2 }],
  split: (m) => [{ x: m.float([4, 2]), sizes: [1, 0, 3], dim: 0 }],
  ...each('sum mean cumsum', (m) => [0, 1, -1].map((dim) => ({ x: m.float([2, 3, 2]), dim }))),
  ...each('max min', (m) => [0, -1].map((dim) => ({ x: m.spaced(), dim }))),
  topk: (m) => [
    { x: m.spaced(), k: 2, dim: -1 },
    { x: m.spaced(), k: 1, dim: 0 },
  ],
  gather: (m) => [{ table: m.float([2, 3, 2]), indices: [m.ints([4, 1], 2), m.ints([2], 3)] }],
  scatterSum: (m) => [{ rows: m.float([5, 2]), indices: [m.ints([5], 3)], shape: [3, 2] }],
  ...each('erf expm1 exp2 logSigmoid', (m) => [{ x: m.float([2, 3]) }]),
  ...each('log1p log2', (m) => [{ x: m.float([2, 3], POSITIVE) }]),
  ...each('floor ceil round trunc', (m) => [{ x: m.spaced() }]),
  erfinv: (m) => [{ x: m.float([2, 3], { low: -0.7, high: 0.7 }) }],
  softplus: (m) => [{ x: m.spaced(), beta: 2, threshold: 4 }],
  leakyRelu: (m) => [{ x: m.spaced(), negativeSlope: 0.25 }],
  elu: (m) => [{ x: m.spaced(), alpha: 2 }],
  nanToNum: (m) => [{ x: m.float([2, 3]), nan: 0, posinf: 9, neginf: -9 }],
  atan2: (m) => withNumberAndTensor(m, m.float([2, 1], POSITIVE), m.float([3], POSITIVE)),
  takeAlong: (m) => [
    {
      x: m.float([2, 3]),
      dim: 1,
      index: m.indices([
        [2, 0],
        [1, 2],
      ]),
    },
  ],
  ...each('scatter scatterAdd', (m) => [scattering(m)]),
  scatterReduce: (m) => ['prod', 'amax'].map((reduce) => ({ ...scattering(m), reduce })),
  indexSelect: (m) => [{ x: m.float([2, 3]), dim: 1, index: m.ints([4], 3) }],
  flip: (m) => [{ x: m.float([2, 3]), dims: [-1] }],
  prod: (m) => [{ x: m.float([2, 3]), dim: 1 }],
  recurrence: (m) => [
    { x: m.float([2, 3]), dim: 1, start: 1, reverse: true, terms: m.float([2, 3]) },
  ],
  slice: (m) => [{ x: m.float([2, 6]), dim: 1, start: 1, length: 2, step: 3 }],
  diagonal: (m) => [{ x: m.float([2, 3]), offset: 1 }],
  unfold: (m) => [{ x: m.float([2, 6]), dim: 1, size: 2, step: 1, dilation: 2 }],
  sumWindows: (m) => [{ x: m.float([2, 3, 2]), dim: 1, step: 1, dilation: 2, length: 5 }],
  sumProducts: (m) => [{ x: m.float([2, 2, 3]), y: m.float([2, 3]), dims: [2], dtype: m.dtype }],
  dequantize: (m) =>
    ['int4', 'float8_e4m3'].map((weights) => ({ ...quantized(m, weights), dtype: m.dtype })),
  rotatePairs: (m) => [
    {
      x: m.float([2, 3, 2, 5]),
      cos: m.single([3, 2]),
      sin: m.single([3, 2]),
      layout: 'bshd',
      interleaved: false,
    },
    {
      x: m.float([3, 2, 4]),
      cos: m.single([3, 2]),
      sin: m.single([3, 2]),
      layout: 'thd',
      interleaved: true,
      backwards: true,
    },
    {
      x: m.float([2, 1, 3, 2]),
      cos: m.single([2, 1, 1]),
      sin: m.single([2, 1, 1]),
      layout: 'bhsd',
      interleaved: true,
    },
  ],
  quantizedLinear: (m) => [
    { x: m.float([2, 16]), ...quantized(m, 'int4'), bias: m.float([3]) },
    { x: m.float([16]), ...quantized(m, 'float8_e4m3') },
  ],
  matmul: (m) => [
    { x: m.float([2, 3]), y: m.float([3, 4]) },
    { x: m.float([2, 1, 2, 3]), y: m.float([2, 3, 2]) },
  ],
  linear: (m) => [
    { x: m.float([2, 2, 3]), weight: m.float([4, 3]), bias: m.float([4]) },
    { x: m.float([3]), weight: m.float([2, 3]) },
  ],
  groupedMatmul: (m) => [
    {
      x: m.float([5, 3]),
      weights: m.float([2, 3, 4]),
      offsets: m.indices([1, 4]),
      bias: m.float([2, 4]),
    },
  ],
  groupedOuterSum: (m) => [
    { x: m.float([5, 3]), y: m.float([5, 2]), offsets: m.indices([1, 1, 4]) },
  ],
  ...each('layerNorm rmsNorm', (m) => [
    { x: m.float([2, 5]), weight: m.float([5]), bias: m.float([5]), eps: 0.1 },
    { x: m.float([2, 5]), eps: 0.1 },
  ]),
  crossEntropy: (m) => [{ logits: m.float([5, 3]), targets: m.ints([5], 3), ignoreIndex: 1 }],
  dropout: (m) => [{ x: m.float([3, 4]), state: m.ints([4], 99), p: 0.4 }],
  ...each('allReduce allGather', (m) => [
    { x: m.float([2, 3]), ranks: [0] },
    { x: m.float([2, 3]), ranks: [0], replicated: true },
  ]),
  sendRecv: (m) => [{ x: m.float([2, 3]), ranks: [0], to: 0, from: 0 }],
  ...each('reduceScatter allToAll', (m) => [{ x: m.float([1, 2, 3]), ranks: [0] }]),
};

/** The rest are statistics that only the op's own backward pass reads. */
export const DIFFERENTIABLE_OUTPUTS = { layerNorm: 1, rmsNorm: 1, crossEntropy: 1 };

export const WITHOUT_DERIVATIVE = {
  ...each('eq ne lt le gt ge and or', (m) => withNumberAndTensor(m, m.float([2, 1]), m.float([3]))),
  ...each('copy_ add_ sub_ mul_ div_', (m) => [{ x: m.dense([2, 3]), y: m.float([3]) }]),
  ...each('rand randn', (m) => [{ state: m.ints([4], 99), shape: [2, 3], dtype: m.dtype }]),
  randint: (m) => [{ state: m.ints([4], 99), low: -2, high: 5, shape: [2, 3] }],
  dropoutMask: (m) => [
    { state: m.ints([4], 99), p: 0.4, shape: [2, 3], first: 3, strides: [6, 1] },
  ],
  ...each('allReduceStart allReduceWait', (m) => [{ x: m.dense([2, 3]), ranks: [0] }]),
  collectiveWait: (m) => [{ x: m.dense([2, 3]), source: m.dense([3]), ranks: [0] }],
  nextRandomState: (m) => [{ generator: m.ints([4], 99) }],
  ...each('bitwiseAnd bitwiseOr bitwiseXor bitwiseLeftShift bitwiseRightShift', (m) => [
    { x: m.ints([2, 3], 99), y: m.ints([3], 9) },
  ]),
  scatter_: (m) => [scattering(m)],
  fromEnd: (m) => [{ index: m.ints([5], 6).sub(3), size: 3 }],
  checkedBelow: (m) => [{ x: m.ints([5], 3), limit: 3 }],
  oneHot: (m) => [{ x: m.ints([5], 3), numClasses: 3 }],
  searchsorted: (m) => [{ sorted: m.of([-1, 0, 1]), values: m.float([2, 3]), right: true }],
  countsByChunk: (m) => [{ keys: m.ints([130], 3), values: 3 }],
  placesByChunk: (m) => [{ keys: m.ints([130], 3), ends: m.ints([3, 2], 99) }],
  mergeRuns: (m) => [
    { keys: m.float([2, 3]), indices: m.ints([2, 3], 9), dim: 1, width: 1, descending: false },
  ],
  cummaxIndices: (m) => [{ x: m.float([2, 3]), dim: 1 }],
  linspace: ({ device }) => [{ start: 1, end: 2, steps: 3, device }],
  sampleRows: (m) => [
    {
      logits: m.float([2, 7]),
      settings: ft.tensor(
        [
          [0, 0, 1, 0, 0],
          [1, 3, 0.9, 0.1, 0.4],
        ],
        { device: m.device },
      ),
    },
  ],
  randomBits: (m) => [{ seed: m.ints([2, 1], 99), offset: 3, index: m.ints([3], 99) }],
  argmax: (m) => [{ x: m.float([2, 3]), dim: 0 }],
  empty: ({ dtype, device }) => [{ shape: [2, 0, 3], dtype, device }],
  full: ({ dtype, device }) => [{ shape: [2, 3], value: 2, dtype, device }],
  arange: ({ dtype, device }) => [{ start: 1, end: 6, step: 2, dtype, device }],
  normBackward: (m) => [
    {
      grad: m.float([2, 5]),
      x: m.dense([2, 5]),
      weight: m.dense([5]),
      rstd: m.single([2]),
      mean: m.single([2]),
      weightDtype: m.dtype,
    },
  ],
  crossEntropyBackward: (m) => [
    {
      grad: m.single([2]),
      logits: m.dense([2, 3]),
      targets: m.ints([2], 3),
      lse: m.single([2]),
      residuals: m.single([2]),
      ignoreIndex: -100,
    },
  ],
  addProduct: (m) =>
    [m.dense([2, 4]), m.single([2, 4])].map((total) => ({
      total,
      x: m.float([2, 3]),
      y: m.float([3, 4]),
    })),
  crossEntropyInPlace: (m) => [
    { logits: m.dense([2, 3]), targets: m.ints([2], 3), grad: m.single([2]), ignoreIndex: -100 },
  ],
  markOutside: (m) => [{ x: m.spaced(), least: 0, end: 2 }],
  unmarked: (m) => [{ x: m.ints([2, 3], 5), dtype: 'int32' }],
  checkedDraw: (m) => [{ classes: m.ints([2, 3], 5), valid: m.ints([2, 1], 5).ge(0) }],
  sumSquares: (m) =>
    [false, true].map((root) => ({ tensors: [m.float([2, 3]), m.float([4])], root })),
  scaleAll: (m) => [{ tensors: [m.dense([2, 3])], factor: m.single([]) }],
  adamStep: (m) => [
    {
      weights: [m.dense([3])],
      grads: [m.float([3])],
      means: [m.single([3])],
      squares: [m.single([3])],
      masters: [],
      steps: [m.ints([], 3)],
      lr: m.single([]),
      beta1: 0.9,
      beta2: 0.99,
      eps: 1e-8,
      weightDecay: 0,
      decoupled: false,
    },
  ],
};

function attentionProblems(m) {
  const qkv = (queries, keys) => ({
    q: m.float([...queries, 8]),
    k: m.float([...keys, 8]),
    v: m.float([...keys, 8]),
  });
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device: m.device });
  return [
    qkv([2, 3, 2], [2, 4, 1]),
    {
      ...qkv([5, 2], [5, 2]),
      layout: 'thd',
      cuSeqlensQ: ints([0, 2, 5]),
      cuSeqlensKv: ints([0, 3, 5]),
    },
    {
      ...qkv([1, 2, 4], [1, 2, 3]),
      ...{ layout: 'bhsd', causal: true, softcap: 3, dropout: 0.25 },
      ...{ bias: m.float([4, 3]), sinks: m.float([2]) },
    },
  ];
}

/** Attention's derivative has tests of its own. */
const ATTENTION = {
  attentionForward: attentionProblems,
  attentionBlocks({ device, ints }) {
    const reach = ints([5], 7);
    const mask = traceMask((b, h, qIdx, kvIdx) => kvIdx.le(reach.at(qIdx)), reach.device);
    const extent = { batch: 1, heads: 1, qLen: 5, kvLen: 7, blockSize: [2, 3], device };
    return [{ maskMod: mask.expression, maskTensors: mask.tensors, ...extent }];
  },
  attentionCacheAppend: (m) => [
    { fresh: m.float([2, 1, 2, 8]), cache: m.dense([2, 4, 2, 8]), lengths: m.ints([2], 3) },
  ],
  attentionListKeys: (m) => [
    {
      indices: m.ints([2, 3, 2, 5], 9),
      firsts: m.ints([2, 3], 3),
      ends: m.ints([2, 3], 12),
      keys: 9,
    },
  ],
  attentionBackward: (m) =>
    attentionProblems(m).map((problem) => {
      const [out, lse, rngState] = ft.ops.attentionForward(problem);
      const grads = { dOut: m.float(out.shape), dLse: m.single(lse.shape) };
      return { ...problem, out, lse, rngState, ...grads, biasGrad: 'bias' in problem };
    }),
};

/** What the fuzzers start from. They make their own attention calls. */
const blocksOf = (x, form) => ft.noGrad(() => ft.ops.float8Blocks(x, form)).slice(0, 2);

/** Rounding makes these flat, so their derivative has tests of its own. */
export const IN_FLOAT8 = {
  float8Blocks: (m) => [
    { x: m.float([3, 130]), byRow: 'squares', byColumn: 'lines' },
    { x: m.float([17, 8]), byColumn: 'squares' },
  ],
  float8Product(m) {
    const lines = blocksOf(m.float([3, 130]), 'lines');
    const operands = {
      lines,
      squares: blocksOf(m.float([16, 130]), 'squares'),
      m: 3,
      n: 16,
      k: 130,
    };
    return [operands, { ...operands, transposed: true }];
  },
  float8Linear(m) {
    const [x, weight] = [m.float([16, 20]), m.float([16, 20])];
    const blocks = {
      xRows: blocksOf(x, 'lines'),
      xColumns: blocksOf(x.transpose(0, 1), 'squares'),
      weightRows: blocksOf(weight, 'squares'),
      weightColumns: blocksOf(weight.transpose(0, 1), 'squares'),
    };
    return [{ x, weight, bias: m.float([16]).to('bfloat16'), ...blocks }];
  },
};

export const EXAMPLES = { ...DIFFERENTIABLE, ...WITHOUT_DERIVATIVE };

export const ALL_EXAMPLES = { ...EXAMPLES, ...ATTENTION, ...IN_FLOAT8 };

/** Fresh arguments for an op: one object for each of its examples. */
export function examplesOf(name, device, { dtype = 'float32', layout = 'dense' } = {}) {
  return ALL_EXAMPLES[name](makers(device, dtype, layout));
}

export const tensorsIn = (value) =>
  value instanceof ft.Tensor
    ? [value]
    : typeof value === 'object'
      ? Object.values(value).flatMap(tensorsIn)
      : [];
