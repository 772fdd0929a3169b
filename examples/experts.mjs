// @ts-check
// A top-2 mixture of experts that learns a table of products. The experts' shares of the tokens stay on
// the device, so the step is one graph, and no token is dropped.
//   node examples/experts.mjs [device]
import * as ft from 'flashtrace';

const device = /** @type {ft.Device} */ (process.argv[2] ?? ft.bestDevice());
const [BATCH, WIDTH, INNER, EXPERTS, MODULUS, STEPS] = [128, 32, 16, 8, 7, 60];

class Mixture extends ft.nn.Module {
  router = new ft.nn.Linear(WIDTH, EXPERTS, { bias: false });
  up = new ft.nn.Parameter(ft.randn([EXPERTS, WIDTH, INNER]).div(Math.sqrt(WIDTH)));
  down = new ft.nn.Parameter(ft.randn([EXPERTS, INNER, WIDTH]).div(Math.sqrt(INNER)));

  /**
   * Gives the result, and a loss that is least when the experts are used evenly.
   * @param {ft.Tensor} x
   */
  forward(x) {
    const chances = this.router.forward(x).softmax();
    const { values, indices } = chances.topk(2);
    const routing = { indices, weights: values.div(values.sum(-1, { keepdim: true })) };
    /** @type {ft.Expert} */
    const expert = (rows, up, down) => ft.silu(rows.matmul(up)).matmul(down);
    const mixed = ft.mixExperts(x, routing, [this.up, this.down], expert, {
      grouped: (rows, offsets) =>
        ft.groupedMatmul(ft.silu(ft.groupedMatmul(rows, this.up, offsets)), this.down, offsets),
    });
    const shares = ft.oneHot(indices, EXPERTS).to('float32').mean([0, 1]);
    return { mixed, imbalance: shares.mul(chances.mean(0)).sum().mul(EXPERTS) };
  }
}

class Model extends ft.nn.Module {
  digits = new ft.nn.Embedding(MODULUS, WIDTH / 2);
  mixture = new Mixture();
  head = new ft.nn.Linear(WIDTH, MODULUS);

  /** @param {ft.Tensor} pairs */
  forward(pairs) {
    const x = this.digits.forward(pairs).flatten(1);
    const { mixed, imbalance } = this.mixture.forward(x);
    return { logits: this.head.forward(x.add(mixed)), imbalance };
  }
}

ft.manualSeed(0);
const model = new Model().to(device);
const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.01 });

const step = ft.compile(
  () => {
    const pairs = ft.randint(0, MODULUS, [BATCH, 2], { device });
    const { logits, imbalance } = model.forward(pairs);
    const loss = ft.crossEntropy(logits, pairs.prod(1).remainder(MODULUS));
    optimizer.zeroGrad();
    loss.add(imbalance.mul(0.01)).backward();
    optimizer.step();
    return loss;
  },
  { fullgraph: true },
);

for (let i = 0; i <= STEPS; i++) {
  const loss = step();
  if (i % 10 === 0) console.log(`step ${i}: loss ${loss.item().toFixed(4)}`);
}
console.log(step.stats);
