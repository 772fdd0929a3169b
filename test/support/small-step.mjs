import * as ft from 'flashtrace';

/** Self-attention with no output projection, written with the usual views and transposes. */
export class SelfAttention extends ft.nn.Module {
  constructor(width, heads) {
    super();
    this.heads = heads;
    this.query = new ft.nn.Linear(width, width);
    this.key = new ft.nn.Linear(width, width);
    this.value = new ft.nn.Linear(width, width);
  }

  forward(x) {
    const [batch, length, width] = x.shape;
    const [q, k, v] = [this.query, this.key, this.value].map((layer) =>
      layer.forward(x).view([batch, length, this.heads, -1]).transpose(1, 2),
    );
    return ft
      .attention(q, k, v, { layout: 'bhsd' })
      .transpose(1, 2)
      .contiguous()
      .view([batch, length, width]);
  }
}

/** A model, its optimizer, a batch and an eager training step. Each call starts from the same weights. */
export function smallStep(device, dtype) {
  const [shape, heads] = device === 'cpu' ? [[2, 12, 32], 2] : [[8, 256, 1024], 8];
  ft.manualSeed(0);
  const model = new SelfAttention(shape[2], heads).to(device);
  const optimizer = new ft.optim.Adam(model.parameters(), { lr: 1e-3 });
  const step = (x, target) => {
    optimizer.zeroGrad();
    const loss = ft.autocast(dtype, () => ft.mseLoss(model.forward(x), target));
    loss.backward();
    optimizer.step();
    return loss;
  };
  const batch = (length = shape[1]) => {
    const x = ft.randn(shape.with(1, length), { device }).add(8 / shape[2]);
    return [x, x.mul(0.5).add(0.25)];
  };
  return { model, optimizer, step, batch };
}
