// Each op on tensors that are split at random, against the same op on whole ones. Every rank checks.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { seeded } from '../../../selftest/random.mjs';
import { assertClose } from '../../support/ranks.mjs';

const CUBE = [4, 4, 8];
const QKV = [4, 4, 4, 4];
const ids = (x, count) => x.abs().mul(100).to('int32').remainder(count);

/** The shapes of the inputs, and a function of them. */
export const CASES = {
  broadcast: [[CUBE, [4, 1], [8]], (x, y, z) => x.mul(y).sub(z).tanh()],
  where: [[CUBE, [8]], (x, y) => ft.where(x.gt(0), ft.relu(x), y).clamp(-1, 1)],
  'in place': [[CUBE, CUBE], (x, y) => x.clone().mul_(y).add_(1)],
  sum: [[CUBE], (x) => x.sum([0, 2], { keepdim: true })],
  mean: [[CUBE], (x) => x.mean().add(x.mean(-2))],
  counts: [[CUBE], (x) => x.mul(ids(x, 8).sum([0, 2], { keepdim: true }))],
  max: [[CUBE], (x) => x.max(1)],
  lines: [[CUBE], (x) => x.softmax(1).cumsum(1).topk(2, { dim: 1 }).values],
  views: [
    [CUBE],
    (x) => x.transpose(0, 1).reshape([4, 4, 4, 2]).unsqueeze(1).expand([4, 3, -1, 4, 2]),
  ],
  merge: [[CUBE], (x) => x.flatten(0, 1)],
  parts: [[CUBE, CUBE], (x, y) => ft.cat([x.split(3, -1)[1], y.narrow(2, 1, 2)], 2)],
  matmul: [[CUBE, [4, 8, 4]], (x, y) => x.matmul(y)],
  'matmul by a matrix': [[CUBE, [8, 4]], (x, y) => x.matmul(y)],
  linear: [[CUBE, [4, 8], [4]], ft.linear],
  layerNorm: [[CUBE, [8], [8]], (x, weight, bias) => ft.layerNorm(x, 8, { weight, bias })],
  embedding: [
    [
      [4, 4],
      [8, 4],
    ],
    (x, table) => ft.embedding(ids(x, 8), table),
  ],
  crossEntropy: [[CUBE, [4, 4]], (x, y) => ft.crossEntropy(x, ids(y, 8), { ignoreIndex: 3 })],
  dropout: [[[4, 12, 4]], (x) => ft.dropout(x, { p: 0.4 })],
  rotary: [[QKV], (x) => ft.rotary(x, ft.rand([4, 2]), ft.rand([4, 2]))],
  attention: [
    [QKV, QKV, [4, 1, 1], [4, 4]],
    (q, kv, bias, s) => {
      const segments = ids(s, 2);
      const { out, lse } = ft.attentionWithLse(q, kv, kv, {
        ...{ bias, dropout: 0.3, window: [2, 1], alibiSlopes: ft.rand([4, 4]) },
        segmentIds: { q: segments, kv: segments },
      });
      return out.add(lse.transpose(1, 2).unsqueeze(-1));
    },
  ],
  'a checkpoint of attention': [
    [QKV, QKV],
    (...qk) => ft.checkpoint((q, kv) => ft.attention(q, kv, kv, { dropout: 0.3 }), ...qk),
  ],
  'a graph break': [
    [CUBE, [4, 8]],
    (x, weight) => ft.linear(x, weight).mul(x.sum().item() > 0 ? 2 : 3),
  ],
  'attention that rounds lse': [
    [QKV, QKV],
    (q, kv) => ft.attention(q, kv, kv, { bias: ft.full([4], -1e9) }),
  ],
  products: [[CUBE], (x) => x.cumprod(1).prod(1)],
  windows: [[CUBE], (x) => x.unfold(2, 3, 2).diagonal(0, 2, 3)],
  slices: [[CUBE, [4]], (x, y) => x.indexAdd(1, ids(y, 4), x.indexSelect(1, ids(y.add(1), 4)))],
  searches: [
    [CUBE, CUBE],
    (x, y) => y.mul(ft.oneHot(ft.searchsorted(x.sort().values, y), 9).narrow(3, 2, 3).sum(3)),
  ],
  experts: [
    [[8, 4], [8, 4], QKV.slice(1), [4, 4]],
    (x, logits, ...stacked) => {
      // In some rounds only half of the experts get tokens, so some ranks have nothing to do.
      const { values: weights, indices } = logits.topk(2);
      const routing = { weights, indices: indices.remainder(logits.sum().item() > 0 ? 2 : 4) };
      return ft.mixExperts(x, routing, stacked, (...args) => ft.linear(...args).tanh());
    },
  ],
  'one key head': [[QKV, [4, 4, 1, 4]], (q, kv) => ft.attention(q, kv, kv, { causal: true })],
};

function specFor(random, shape) {
  const spec = shape.map(() => []);
  for (const axis of random.pick([
    ['a', 'b'],
    ['b', 'a'],
  ])) {
    const dim = random.int(0, 2 * shape.length);
    if (shape[dim] > 1) spec[dim].push(axis);
  }
  return spec;
}

class Holder extends ft.nn.Module {
  constructor(data) {
    super();
    this.value = new ft.nn.Parameter(data);
  }
}

/** The result and each gradient, whole. */
function outcomeOf(fn, inputs) {
  ft.manualSeed(7);
  const out = fn(...inputs);
  out.backward(ft.randn(out.shape));
  return [out, ...inputs.map(({ grad }) => grad)].map((x) => [x?.shape, x?.dataSync() ?? []]);
}

/** For each case, in how many rounds some input was split and the op agreed. It refused the others. */
function agreeWithWhole(rounds) {
  const { size } = ft.distributed.init();
  const mesh = ft.mesh({ a: size / 2, b: 2 });
  const random = seeded(size);
  const agreed = {};
  for (const [name, [shapes, fn]] of Object.entries(CASES)) {
    agreed[name] = 0;
    for (let round = 0; round < rounds; round++) {
      ft.manualSeed(round);
      const data = shapes.map((shape) => ft.randn(shape));
      const inputs = data.map((whole) => {
        const holder = new Holder(whole.clone());
        const way = random.int(0, 4);
        if (way < 2) ft.markSharding(holder.value, mesh, specFor(random, whole.shape));
        if (way === 2) ft.distributed.fullyShard(holder, mesh, random.pick(['a', 'b', ['a', 'b']]));
        return holder.value;
      });
      const what = `${name} of ${inputs.join('; ')}`;
      const expected = outcomeOf(
        fn,
        data.map((whole) => new ft.nn.Parameter(whole)),
      );
      try {
        outcomeOf(round % 3 === 0 ? ft.compile(fn) : fn, inputs).forEach(([shape, values], i) => {
          assert.deepEqual(shape, expected[i][0], what);
          assertClose(values, expected[i][1], what);
        });
        if (inputs.some((x) => ft.distributed.partitionSpecOf(x).some(Boolean))) agreed[name]++;
      } catch (error) {
        if (!/has no sharding rule for|must be a multiple of/.test(error.message))
          throw new Error(what, { cause: error });
      }
    }
  }
  return agreed;
}

/** From any split to any other, in every dtype, and with gradients. */
function reshard(rounds) {
  const { size } = ft.distributed.init();
  const mesh = ft.mesh({ a: size / 2, b: 2 });
  const random = seeded(1);
  for (let round = 0; round < rounds; round++) {
    const dtype = random.pick(['float32', 'float16', 'bfloat16', 'int32', 'bool']);
    const whole = ft.randn(CUBE).mul(2).to(dtype);
    whole.requiresGrad = dtype.includes('float');
    const specs = [0, 1, 2].map(() => specFor(random, CUBE));
    const moved = specs.reduce((x, spec) => ft.markSharding(x, mesh, spec), whole);
    assert.deepEqual(moved.dataSync(), whole.dataSync(), JSON.stringify(specs));
    if (!whole.requiresGrad) continue;
    moved.backward(whole.detach());
    assert.deepEqual(whole.grad.dataSync(), whole.dataSync(), JSON.stringify(specs));
  }
}

/** Each collective of `[rank, 10 * rank]` for every part, and its gradient under a weight of `rank + 1`. */
export function collectives(device) {
  const { rank, size } = ft.distributed.init({ device });
  const ranks = [...Array(size).keys()];
  const each = ['allReduce', 'allGather', 'reduceScatter', 'allToAll', 'sendRecv'].map((name) => {
    const values = ranks.map((part) => 10 * rank + part);
    const x = ft.tensor(values, { device, dtype: 'bfloat16', requiresGrad: true });
    const peers = name === 'sendRecv' && { to: 1 - rank, from: 1 - rank };
    const out = ft.ops[name]({ x, ranks, ...peers });
    out.backward(ft.full(out.shape, rank + 1, { device }));
    return [name, [out.toArray(), x.grad.toArray()]];
  });
  return Object.fromEntries(each);
}

function ownShards() {
  const { rank } = ft.distributed.init();
  const mesh = ft.mesh({ a: 2, b: 2 });
  const x = ft.distributed.fromShard(ft.full([1, 2], rank), mesh, [['b', 'a'], null]);
  const shard = ft.distributed.shardOf(ft.markSharding(ft.arange(4), mesh, ['a']));
  const { coordinates } = mesh;
  return {
    coordinates,
    whole: x.sum(1).toArray(),
    shard: shard.toArray(),
    drawn: ft.rand([]).item(),
  };
}

/** The code and the message of each refusal. */
function refusals() {
  const mesh = ft.mesh({ data: 2, model: 2 });
  const split = (shape, ...spec) => ft.markSharding(ft.zeros(shape), mesh, spec);
  const attend = (heads, kvHeads, partitionSpec, dropout) => {
    const kv = ft.zeros([2, 8, kvHeads, 4]);
    ft.setGlobalMesh(mesh);
    return ft.attention(ft.zeros([2, 8, heads, 4]), kv, kv, { partitionSpec, dropout });
  };
  const { value } = ft.distributed.fullyShard(new Holder(ft.zeros([4])), mesh, 'data');
  const attempts = {
    mesh: () => ft.mesh({ data: 3 }),
    indivisible: () => split([3, 2], 'data', null),
    softmax: () => split([2, 2], null, 'model').softmax(),
    clash: () => split([2, 2], 'data', null).add(split([2, 2], null, 'data')),
    meshes: () =>
      split([4], 'data').add(ft.markSharding(ft.zeros([4]), ft.mesh({ all: 4 }), ['all'])),
    shapes: () => split([4], 'data').add(ft.zeros([2])),
    sequence: () => attend(4, 2, [null, ['data', 'model'], null, null], 0.1),
    groups: () => attend(6, 3, [null, null, 'model', null]),
    overflow: () =>
      split([2], 'data')
        .to('int32')
        .add(2 ** 30)
        .sum(),
    write: () => ft.noGrad(() => value.narrow(0, 0, 1).zero_()),
  };
  const caught = Object.entries(attempts).map(([name, attempt]) => {
    try {
      return [name, String(attempt())];
    } catch ({ code, message }) {
      return [name, `${code} ${message}`];
    }
  });
  return Object.fromEntries(caught);
}

/** What a training loop does beyond plain steps. Gives the weights, and the gradient of an input. */
function loop(mesh) {
  ft.manualSeed(3);
  const start = new ft.nn.Linear(8, 4).stateDict();
  const model = new ft.nn.Linear(8, 4, { device: 'meta' });
  if (mesh) ft.markSharding(model.weight, mesh, [null, 'b']);
  model.loadStateDict(start, { assign: true });
  ft.manualSeed(4);
  const optimizer = new ft.optim.Adam(model.parameters(), { lr: 0.1 });
  const scaler = new ft.optim.GradScaler();
  const draw = () => {
    const x = ft.randn([4, 8], { requiresGrad: true });
    return mesh ? ft.markSharding(x, mesh, ['a', null]) : x;
  };
  // Only the last rank's part of this gradient overflows, and all must skip that step.
  const poison = ft.tensor([0, 0, 0, 0, 0, 0, 0, Infinity]);
  for (let step = 0; step < 4; step++) {
    optimizer.zeroGrad();
    for (const x of [draw(), draw()]) scaler.scale(model.forward(x).pow(2).mean()).backward();
    if (step === 1) model.weight.grad.add_(poison);
    if (step === 2 && mesh) ft.distributed.fullyShard(model, mesh, 'a');
    scaler.step(optimizer);
    scaler.update();
  }
  const x = draw();
  const results = [model.weight, model.bias, ...ft.grad(model.forward(x).sin().sum(), x)];
  return {
    values: results.flatMap((result) => [...result.dataSync()]),
    specs: [...results, optimizer.stateDict()['0.expAvg']].map(ft.distributed.partitionSpecOf),
  };
}

/** The ops of a step with a bucket for each layer, and the error of a step under autocast. */
function layered() {
  const mesh = ft.mesh({ data: 4 });
  ft.manualSeed(5);
  const layers = [0, 1, 2].map(() => new ft.nn.Linear(32, 32, { bias: false }));
  const model = new ft.nn.Sequential(...layers);
  const whole = ft.randn([8, 32]);
  const x = ft.markSharding(whole, mesh, ['data', null]);
  const gradientOn = (input) => ft.grad(model.forward(input).pow(2).sum(), model.parameters());
  const [ops] = ft.explain(gradientOn)(x).opsPerGraph;

  const exact = gradientOn(whole);
  const errorOn = (input) => {
    const errors = ft
      .autocast('bfloat16', () => gradientOn(input))
      .map((grad, i) => grad.sub(exact[i]).pow(2).sum().item());
    return Math.sqrt(errors.reduce((sum, error) => sum + error));
  };
  const alone = errorOn(whole);
  ft.distributed.fullyShard(model, mesh, 'data');
  // The names that a run queues, in order.
  const queued = () => ft.explain(gradientOn)(x).kernelsPerGraph[0];
  const prefetched = [queued(), ft.autocast('bfloat16', queued)];
  // Only some ranks compile, and the casts of two layers' weights have to be recomputed.
  const recomputed = (input) => {
    const hidden = ft.checkpoint((y) => layers[1].forward(layers[0].forward(y)), input);
    return ft.grad(layers[2].forward(hidden).pow(2).sum(), model.parameters());
  };
  const mixed = [gradientOn, mesh.coordinates.data % 2 ? recomputed : ft.compile(recomputed)].map(
    (fn) => ft.autocast('bfloat16', () => fn(x)).flatMap((grad) => [...grad.dataSync()]),
  );
  return { ops, prefetched, mixed, errors: { alone, sharded: errorOn(x) } };
}

export function all(rounds) {
  ft.distributed.init({ device: 'cpu', bucketBytes: 4096 });
  reshard(rounds);
  return {
    loops: [loop(), loop(ft.mesh({ a: 2, b: 2 }))],
    layered: layered(),
    own: ownShards(),
    refusals: refusals(),
    agreed: agreeWithWhole(rounds),
  };
}
