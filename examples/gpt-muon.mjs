// @ts-check
// A small GPT that learns to count in strides: Muon for its blocks' matrices, and AdamW for the rest.
//   node examples/gpt-muon.mjs [device]
import * as ft from 'flashtrace';

const device = /** @type {ft.Device} */ (process.argv[2] ?? ft.bestDevice());
const [BATCH, LENGTH, WIDTH, HEADS, VOCABULARY, STEPS] = [16, 12, 32, 2, 11, 60];

class Block extends ft.nn.Module {
  qkv = new ft.nn.Linear(WIDTH, 3 * WIDTH, { bias: false });
  mix = new ft.nn.Linear(WIDTH, WIDTH, { bias: false });
  up = new ft.nn.Linear(WIDTH, 4 * WIDTH, { bias: false });
  down = new ft.nn.Linear(4 * WIDTH, WIDTH, { bias: false });

  /** @param {ft.Tensor} x */
  forward(x) {
    const [q, k, v] = this.qkv.forward(ft.rmsNorm(x)).view([BATCH, LENGTH, 3, HEADS, -1]).unbind(2);
    const attended = ft.attention(ft.rmsNorm(q), ft.rmsNorm(k), v, {
      causal: true,
      window: [1, 0],
    });
    x = x.add(this.mix.forward(attended.reshape(x.shape)));
    return x.add(this.down.forward(ft.relu(this.up.forward(ft.rmsNorm(x))).pow(2)));
  }
}

class Gpt extends ft.nn.Module {
  tokens = new ft.nn.Embedding(VOCABULARY, WIDTH);
  blocks = new ft.nn.Sequential(new Block(), new Block());
  head = new ft.nn.Linear(WIDTH, VOCABULARY);

  /** @param {ft.Tensor} ids */
  forward(ids) {
    return this.head.forward(ft.rmsNorm(this.blocks.forward(this.tokens.forward(ids))));
  }
}

ft.manualSeed(0);
const model = new Gpt().to(device);
const optimizers = [
  new ft.optim.Muon(model.blocks.parameters(), { lr: 0.03, momentum: 0.8 }),
  new ft.optim.AdamW([...model.tokens.parameters(), ...model.head.parameters()], { lr: 0.01 }),
];

const step = ft.compile(
  () => {
    const [start, stride] = ft.randint(0, VOCABULARY, [2, BATCH, 1], { device }).unbind();
    const text = ft
      .arange(LENGTH + 1, { device })
      .mul(stride)
      .add(start)
      .remainder(VOCABULARY);
    const loss = ft.crossEntropy(
      model.forward(text.narrow(1, 0, LENGTH)),
      text.narrow(1, 1, LENGTH),
    );
    for (const optimizer of optimizers) optimizer.zeroGrad();
    loss.backward();
    for (const optimizer of optimizers) optimizer.step();
    return loss;
  },
  { fullgraph: true },
);

for (let i = 0; i <= STEPS; i++) {
  const loss = step();
  if (i % 10 === 0) console.log(`step ${i}: loss ${loss.item().toFixed(4)}`);
}
console.log(step.stats);
