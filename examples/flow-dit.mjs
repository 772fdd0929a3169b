// @ts-check
// A diffusion transformer that learns the mean velocity of a flow between two times, so that it samples
// in one step. Its target comes from its own derivative along the flow, which is a jvp.
//   node examples/flow-dit.mjs [device]
import * as ft from 'flashtrace';

const device = /** @type {ft.Device} */ (process.argv[2] ?? ft.bestDevice());
const [BATCH, PATCHES, CHANNELS, WIDTH, HEADS, STEPS] = [16, 4, 4, 32, 2, 40];

class Block extends ft.nn.Module {
  modulation = new ft.nn.Linear(WIDTH, 6 * WIDTH);
  attention = new ft.nn.MultiheadAttention(WIDTH, HEADS, { batchFirst: true });
  mlp = new ft.nn.Sequential(
    new ft.nn.Linear(WIDTH, 2 * WIDTH),
    new ft.nn.GELU(),
    new ft.nn.Linear(2 * WIDTH, WIDTH),
  );

  /** @type {(x: ft.Tensor, condition: ft.Tensor) => ft.Tensor} */
  forward(x, condition) {
    const [shift, scale, gate, ...second] = this.modulation.forward(condition).split(WIDTH, -1);
    const h = ft.layerNorm(x).mul(scale.add(1)).add(shift);
    x = x.add(this.attention.forward(h).mul(gate));
    return x.add(
      this.mlp.forward(ft.layerNorm(x).mul(second[1].add(1)).add(second[0])).mul(second[2]),
    );
  }
}

class Dit extends ft.nn.Module {
  patches = new ft.nn.Linear(CHANNELS, WIDTH);
  positions = new ft.nn.Parameter(ft.randn([PATCHES, WIDTH]));
  times = new ft.nn.Sequential(new ft.nn.Linear(2, WIDTH), new ft.nn.SiLU());
  blocks = [new Block(), new Block()];
  head = new ft.nn.Linear(WIDTH, CHANNELS);

  /** @type {(z: ft.Tensor, from: ft.Tensor, to: ft.Tensor) => ft.Tensor} */
  forward(z, from, to) {
    const condition = this.times.forward(ft.cat([from, from.sub(to)], -1));
    let x = this.patches.forward(z).add(this.positions);
    for (const block of this.blocks) x = block.forward(x, condition);
    return this.head.forward(x);
  }
}

ft.manualSeed(0);
const model = new Dit().to(device);
const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 5e-3 });
// The data, at time 0, is one picture. Time 1 is noise.
const picture = ft.randn([PATCHES, CHANNELS], { device });
const drawNoise = () => ft.randn([BATCH, PATCHES, CHANNELS], { device });
const [one, zero] = [1, 0].map((time) => ft.full([BATCH, 1, 1], time, { device }));

const step = ft.compile(
  () => {
    const [a, b] = ft.rand([2, BATCH, 1, 1], { device }).unbind();
    const [from, to] = [a.maximum(b), a.minimum(b)];
    const velocity = drawNoise().sub(picture);
    const z = picture.add(velocity.mul(from));
    const [mean, change] = ft.jvp(
      (z, from) => model.forward(z, from, to),
      [z, from],
      [velocity, one],
    );
    const loss = ft.mseLoss(mean, velocity.sub(change.mul(from.sub(to))).detach());
    optimizer.zeroGrad();
    loss.backward();
    optimizer.step();
  },
  { fullgraph: true },
);

for (let i = 0; i <= STEPS; i++) {
  step();
  if (i % 10 !== 0) continue;
  const noise = drawNoise();
  const samples = ft.noGrad(() => noise.sub(model.forward(noise, one, zero)));
  const loss = ft.mseLoss(samples, picture.expand(samples.shape));
  console.log(`step ${i}: one-step samples have loss ${loss.item().toFixed(4)}`);
}
console.log(step.stats);
