// Training runs, each written once. With no mesh, one is the single process that the ranks must match.
import * as ft from 'flashtrace';

const STEPS = 10;
const [BATCH, LENGTH, WIDTH, HEADS, KV_HEADS, VOCABULARY] = [4, 8, 32, 8, 4, 21];

class Block extends ft.nn.Module {
  norm = new ft.nn.LayerNorm(WIDTH);
  query = new ft.nn.Linear(WIDTH, WIDTH);
  key = new ft.nn.Linear(WIDTH, (WIDTH * KV_HEADS) / HEADS, { bias: false });
  value = new ft.nn.Linear(WIDTH, (WIDTH * KV_HEADS) / HEADS);
  mix = new ft.nn.Linear(WIDTH, WIDTH);
  up = new ft.nn.Linear(WIDTH, 2 * WIDTH);
  down = new ft.nn.Linear(2 * WIDTH, WIDTH);
  sinks = new ft.nn.Parameter(ft.randn([HEADS]));

  forward(x) {
    const normed = this.norm.forward(x);
    const [q, k, v] = [this.query, this.key, this.value].map((layer) =>
      layer.forward(normed).view([BATCH, LENGTH, -1, WIDTH / HEADS]),
    );
    const attended = ft.attention(q, k, v, { causal: true, dropout: 0.1, sinks: this.sinks });
    x = x.add(ft.dropout(this.mix.forward(attended.reshape(x.shape)), { p: 0.1 }));
    const mlp = (input) =>
      this.down.forward(ft.dropout(ft.gelu(this.up.forward(input)), { p: 0.2 }));
    return x.add(ft.checkpoint(mlp, x));
  }
}

class Transformer extends ft.nn.Module {
  tokens = new ft.nn.Embedding(VOCABULARY, WIDTH);
  positions = new ft.nn.Parameter(ft.randn([LENGTH, WIDTH]));
  blocks = [new Block(), new Block()];

  forward(ids) {
    const embedded = this.tokens.forward(ids).add(this.positions);
    const x = this.blocks.reduce((input, block) => block.forward(input), embedded);
    return ft.linear(ft.rmsNorm(x), this.tokens.weight.mul(0.2));
  }
}

function splitHeads({ query, key, value, up, mix, down }, mesh, axis) {
  for (const { weight, bias } of [query, key, value, up]) {
    ft.markSharding(weight, mesh, [axis, null]);
    if (bias) ft.markSharding(bias, mesh, [axis]);
  }
  for (const { weight } of [mix, down]) ft.markSharding(weight, mesh, [null, axis]);
}

export function transformer(device, mesh, { batch = null, sequence = null, heads, stored } = {}) {
  const model = new Transformer().to(device);
  if (mesh && heads) for (const block of model.blocks) splitHeads(block, mesh, heads);
  if (mesh && stored) ft.distributed.fullyShard(model, mesh, stored);
  const draw = () => {
    const [ids, targets] = [0, 1].map(() => ft.randint(0, VOCABULARY, [BATCH, LENGTH], { device }));
    // The ranks then count different numbers of targets.
    const inputs = [ids, ft.where(targets.lt(4), -100, targets)];
    return inputs.map((x) => (mesh ? ft.markSharding(x, mesh, [batch, sequence]) : x));
  };
  const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 1e-2, eps: 1e-4 });
  const lossOf = (ids, targets) => ft.crossEntropy(model.forward(ids), targets);
  return { model, optimizer, draw, lossOf, clip: 0.5 };
}

class Projections extends ft.nn.Module {
  layers = [0, 1, 2].map(() => new ft.nn.Linear(WIDTH, WIDTH));

  forward(x) {
    return this.layers.map((layer) => layer.forward(x).view([BATCH, LENGTH, 2, -1]));
  }
}

function smallStep(device, mesh) {
  const model = new Projections().to(device);
  ft.setGlobalMesh(mesh ?? null);
  const options = mesh && { partitionSpec: ['data', null, null, null] };
  return {
    model,
    // The keys' bias has no gradient but rounding, which the default eps would make into whole steps.
    optimizer: new ft.optim.Adam(model.parameters(), { lr: 1e-2, eps: 1e-4 }),
    draw: () => [0, 1].map(() => ft.randn([BATCH, LENGTH, WIDTH], { device })),
    lossOf: (x, target) =>
      ft.mseLoss(ft.attention(...model.forward(x), options).reshape(x.shape), target),
  };
}

function splash(device, mesh) {
  const model = new Projections().to(device);
  const batch = ['data', 'fsdp'];
  if (mesh) ft.distributed.fullyShard(model, mesh, 'fsdp');
  const config = new ft.SplashAttentionConfig(
    mesh && {
      mesh,
      qkvPartitionSpec: [batch, null, null, null],
      segmentIdsPartitionSpec: [batch, null],
    },
  );
  return {
    model,
    optimizer: new ft.optim.SGD(model.parameters(), { lr: 0.1, momentum: 0.9, weightDecay: 0.01 }),
    draw() {
      const x = ft.randn([BATCH, LENGTH, WIDTH], { device });
      const segmentIds = ft.rand([BATCH, LENGTH], { device }).lt(0.3).cumsum(1);
      return [mesh ? ft.markSharding(x, mesh, [batch, null, null]) : x, segmentIds];
    },
    lossOf(x, segmentIds) {
      const [q, k, v] = model.forward(x).map((part) => part.transpose(1, 2));
      const out = ft.splashAttention(q, k, v, config, { segmentIds });
      return ft.mseLoss(out.transpose(1, 2).reshape(x.shape), x);
    },
  };
}

/** The transformer under an optimizer whose update is written in ops, over whole rows and columns. */
function factored(device, mesh, plan) {
  const run = transformer(device, mesh, plan);
  // The keys' bias has no gradient but rounding.
  const optimizer = new ft.optim.Adafactor(run.model.parameters(), { eps: [1e-3, 1e-3] });
  return { ...run, optimizer };
}

/** Three heads, so that the ranks cannot share them out, and documents that are causal within. */
function ring(device, mesh) {
  const model = new ft.nn.Sequential(new ft.nn.Linear(WIDTH, 36), new ft.nn.Linear(12, WIDTH));
  const [project, mix] = model.to(device).modules().slice(1);
  const split = (x) =>
    mesh ? ft.markSharding(x, mesh, [null, 'context', null].slice(0, x.ndim)) : x;
  return {
    model,
    optimizer: new ft.optim.SGD(model.parameters(), { lr: 0.3, momentum: 0.9 }),
    draw: () =>
      [ft.randn([2, 20, WIDTH], { device }), ft.rand([2, 20], { device }).lt(0.15).cumsum(1)].map(
        split,
      ),
    lossOf(x, documents) {
      const maskMod = (b, h, q, k) => documents.at(b, q).eq(documents.at(b, k)).and(q.ge(k));
      const qkv = project.forward(x).view([2, 20, 9, 4]).split(3, 2);
      return ft.mseLoss(mix.forward(ft.attention(...qkv, { maskMod }).flatten(2)), x);
    },
  };
}

class Mixture extends ft.nn.Module {
  router = new ft.nn.Linear(WIDTH, 8);
  up = new ft.nn.Parameter(ft.randn([8, 16, WIDTH]).mul(0.2));
  down = new ft.nn.Parameter(ft.randn([8, WIDTH, 16]).mul(0.2));

  forward(x) {
    const { values: weights, indices } = this.router.forward(x).softmax().topk(2);
    const expert = (rows, up, down) => ft.linear(ft.gelu(ft.linear(rows, up)), down);
    return ft.mixExperts(x, { indices, weights }, [this.up, this.down], expert);
  }
}

function experts(device, mesh, { tokens }) {
  const model = new Mixture().to(device);
  for (const stacked of mesh ? [model.up, model.down] : [])
    ft.markSharding(stacked, mesh, ['expert', null, null]);
  const split = (x) => (mesh ? ft.markSharding(x, mesh, [tokens, null]) : x);
  return {
    model,
    optimizer: new ft.optim.SGD(model.parameters(), { lr: 0.3, momentum: 0.9 }),
    draw: () => [split(ft.randn([12, WIDTH], { device }))],
    lossOf: (x) => ft.mseLoss(model.forward(x), x),
    readsToHost: true,
  };
}

const line = (axis) => (size) => ({ [axis]: size });
const grid = (outer, inner) => (size) => ({
  [outer]: Math.ceil(size / 2),
  [inner]: Math.min(size, 2),
});

/** For each, the mesh's axes, the model and how it is split. */
export const RUNS = {
  'the small step with a partitionSpec': [line('data'), smallStep],
  'splashAttention over data and fsdp': [grid('data', 'fsdp'), splash],
  batch: [line('data'), transformer, { batch: 'data' }],
  fullyShard: [line('fsdp'), transformer, { batch: 'fsdp', stored: 'fsdp' }],
  heads: [line('model'), transformer, { heads: 'model' }],
  sequence: [line('context'), transformer, { sequence: 'context' }],
  'a ring with a document mask': [line('context'), ring],
  'experts whose tokens travel': [line('expert'), experts, { tokens: 'expert' }],
  'experts that sum their results': [grid('data', 'expert'), experts, { tokens: 'data' }],
  'batch and heads': [grid('data', 'model'), transformer, { batch: 'data', heads: 'model' }],
  'sequence and heads': [
    grid('context', 'model'),
    transformer,
    { sequence: 'context', heads: 'model' },
  ],
  'Adafactor with fullyShard': [line('fsdp'), factored, { batch: 'fsdp', stored: 'fsdp' }],
  'fullyShard and heads': [
    grid('fsdp', 'model'),
    transformer,
    { batch: 'fsdp', stored: 'fsdp', heads: 'model' },
  ],
};

export function stepOf({ model, optimizer, lossOf, clip }) {
  return (...batch) => {
    optimizer.zeroGrad();
    const loss = lossOf(...batch);
    loss.backward();
    if (clip) ft.optim.clipGradNorm(model.parameters(), clip);
    optimizer.step();
    return loss;
  };
}

export function weightsOf(model) {
  return model.parameters().flatMap((parameter) => [...parameter.dataSync()]);
}

export function train(name, device, { size, compiled }) {
  const [axesFor, build, plan] = RUNS[name];
  ft.manualSeed(1);
  const run = build(device, size && ft.mesh(axesFor(size)), plan);
  const fullgraph = !run.readsToHost;
  const step = compiled ? ft.compile(stepOf(run), { fullgraph }) : stepOf(run);
  const losses = Array.from({ length: STEPS }, () => step(...run.draw()).item());
  const clipped = run.clip
    ? run.model.parameters().flatMap(({ grad }) => [...grad.dataSync()])
    : [];
  return {
    losses,
    weights: weightsOf(run.model),
    clipped,
    stats: fullgraph ? step.stats : undefined,
  };
}

/** The buckets are small, so that there are several. */
export function trainAll(options, names = Object.keys(RUNS)) {
  const { size, device, engine } = ft.distributed.init({ ...options, bucketBytes: 8192 });
  const both = (name) => [false, true].map((compiled) => train(name, device, { size, compiled }));
  return { engine, runs: Object.fromEntries(names.map((name) => [name, both(name)])) };
}
