// @ts-check
// A small vision transformer that learns which row of a noisy image is the bright one.
//   node examples/vit.mjs [device]
import * as ft from 'flashtrace';

const device = /** @type {ft.Device} */ (process.argv[2] ?? ft.bestDevice());
const [BATCH, SIDE, PATCH, WIDTH, HEADS, STEPS] = [32, 8, 4, 32, 2, 60];

class Block extends ft.nn.Module {
  norms = [new ft.nn.LayerNorm(WIDTH), new ft.nn.LayerNorm(WIDTH)];
  attention = new ft.nn.MultiheadAttention(WIDTH, HEADS, { batchFirst: true });
  mlp = new ft.nn.Sequential(
    new ft.nn.Linear(WIDTH, 4 * WIDTH),
    new ft.nn.GELU(),
    new ft.nn.Linear(4 * WIDTH, WIDTH),
  );

  /** @param {ft.Tensor} x */
  forward(x) {
    x = x.add(this.attention.forward(this.norms[0].forward(x)));
    return x.add(this.mlp.forward(this.norms[1].forward(x)));
  }
}

class Vit extends ft.nn.Module {
  patches = new ft.nn.Conv2d(1, WIDTH, PATCH, { stride: PATCH });
  classToken = new ft.nn.Parameter(ft.zeros([1, 1, WIDTH]));
  positions = new ft.nn.Parameter(ft.randn([1 + (SIDE / PATCH) ** 2, WIDTH]).mul(0.5));
  blocks = new ft.nn.Sequential(new Block(), new Block(), new ft.nn.LayerNorm(WIDTH));
  head = new ft.nn.Linear(WIDTH, SIDE);

  /** @param {ft.Tensor} images */
  forward(images) {
    const patches = this.patches.forward(images).flatten(2).transpose(1, 2);
    const tokens = ft.cat([this.classToken.expand([images.shape[0], 1, WIDTH]), patches], 1);
    return this.head.forward(this.blocks.forward(tokens.add(this.positions)).select(1, 0));
  }
}

ft.manualSeed(0);
const model = new Vit().to(device);
const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.005 });

const step = ft.compile(
  () => {
    const labels = ft.randint(0, SIDE, [BATCH], { device });
    const noise = ft.randn([BATCH, 1, SIDE, SIDE], { device }).mul(0.3);
    const images = noise.add(ft.oneHot(labels, SIDE).view([BATCH, 1, SIDE, 1]));
    const loss = ft.crossEntropy(model.forward(images), labels);
    optimizer.zeroGrad();
    loss.backward();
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
