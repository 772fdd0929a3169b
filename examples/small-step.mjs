// A training step of self-attention (forward, backward and Adam) as one graph.
//   node examples/small-step.mjs [device]
import * as ft from 'flashtrace';

const device = process.argv[2] ?? ft.bestDevice();
const [shape, heads] = device === 'cpu' ? [[2, 32, 64], 2] : [[8, 256, 1024], 8];

class SelfAttention extends ft.nn.Module {
  constructor(width) {
    super();
    this.query = new ft.nn.Linear(width, width);
    this.key = new ft.nn.Linear(width, width);
    this.value = new ft.nn.Linear(width, width);
  }

  forward(x) {
    const [batch, length] = x.shape;
    const [q, k, v] = [this.query, this.key, this.value].map((layer) =>
      layer.forward(x).view([batch, length, heads, -1]),
    );
    return ft.attention(q, k, v).reshape(x.shape);
  }
}

ft.manualSeed(0);
const model = new SelfAttention(shape[2]).to(device);
const optimizer = new ft.optim.Adam(model.parameters(), { lr: 1e-3 });

const step = ft.compile(
  (x, target) => {
    optimizer.zeroGrad();
    const loss = ft.autocast('bfloat16', () => ft.mseLoss(model.forward(x), target));
    loss.backward();
    optimizer.step();
    return loss;
  },
  { fullgraph: true },
);

const x = ft.randn(shape, { device });
const target = x.mul(0.5).add(0.25);

console.log(ft.explain(step)(x, target));
for (let i = 1; i <= 50; i++) {
  const loss = step(x, target);
  if (i % 10 === 0) console.log(`step ${i}: loss ${loss.item().toFixed(4)}`);
}
console.log(step.stats);
