// LoRA: the weights are frozen, and each projection of a Llama learns a change of low rank.
import * as ft from 'flashtrace';

class Adapted extends ft.nn.Module {
  constructor(base, rank, alpha) {
    super();
    const options = { bias: false, device: base.weight.device };
    this.base = base;
    this.scale = alpha / rank;
    this.down = new ft.nn.Linear(base.inFeatures, rank, options);
    this.up = new ft.nn.Linear(rank, base.outFeatures, options);
    ft.nn.init.zeros_(this.up.weight);
  }

  forward(x) {
    return this.base.forward(x).add(this.up.forward(this.down.forward(x).mul(this.scale)));
  }

  merged() {
    const { base, up, down, scale } = this;
    ft.scope(() =>
      ft.noGrad(
        () => void base.weight.copy_(base.weight.add(up.weight.matmul(down.weight).mul(scale))),
      ),
    );
    return base;
  }
}

function replaceProjections(llama, replace) {
  for (const group of llama.model.layers.flatMap(({ self_attn, mlp }) => [self_attn, mlp]))
    for (const name of Object.keys(group)) group[name] = replace(group[name]);
}

/** The adapters are float32, so run a 16-bit model under autocast. */
export function addLora(llama, rank, alpha = 2 * rank) {
  for (const parameter of llama.parameters()) parameter.requiresGrad = false;
  replaceProjections(llama, (linear) => new Adapted(linear, rank, alpha));
}

/** Adds each change to its weight, which leaves an ordinary Llama. */
export function mergeLora(llama) {
  replaceProjections(llama, (adapted) => adapted.merged());
}
