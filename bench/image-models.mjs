// The image models' training steps that bench/steps.mjs times. bench/step_models.py has the same
// models in PyTorch.
import * as ft from 'flashtrace';
import { Block, Sublayers, trainingStep } from './models.mjs';

const { Conv2d, Embedding, LayerNorm, Linear, Module, Parameter, Sequential, SiLU } = ft.nn;

const BASE = { batch: 256, classes: 1000, layers: 12, heads: 12, width: 768 };

/** ViT-B/16 on ImageNet's pictures. */
export const VIT = { ...BASE, channels: 3, side: 224, patch: 16 };

/** DiT-B/2 on the latents of pictures of 256 × 256. */
export const DIT = { ...BASE, channels: 4, side: 32, patch: 2 };

const TIME_FEATURES = 256;

/** A token for each patch of an image, with a learned position. */
class Patches extends Module {
  constructor({ channels, side, patch, width }, options) {
    super();
    this.project = new Conv2d(channels, width, patch, { ...options, stride: patch });
    this.positions = new Parameter(ft.randn([(side / patch) ** 2, width], options).mul(0.02));
  }

  forward(images) {
    return this.project.forward(images).flatten(2).transpose(1, 2).add(this.positions);
  }
}

export class Vit extends Module {
  constructor(sizes, options) {
    super();
    const block = () => new Block(sizes, options);
    this.patches = new Patches(sizes, options);
    this.first = new Parameter(ft.randn([1, 1, sizes.width], options).mul(0.02));
    this.blocks = new Sequential(...Array.from({ length: sizes.layers }, block));
    this.norm = new LayerNorm(sizes.width, options);
    this.head = new Linear(sizes.width, sizes.classes, options);
  }

  /** The classification loss, from the class token. */
  forward(images, labels) {
    const first = this.first.expand([images.shape[0], ...this.first.shape.slice(1)]);
    const x = this.blocks.forward(ft.cat([first, this.patches.forward(images)], 1));
    return ft.crossEntropy(this.head.forward(this.norm.forward(x.select(1, 0))), labels);
  }
}

const modulated = (x, shift, scale) => ft.layerNorm(x).mul(scale.add(1)).add(shift);

class ConditionedBlock extends Sublayers {
  constructor(sizes, options) {
    super(sizes, options);
    this.modulation = new Linear(sizes.width, 6 * sizes.width, options);
  }

  forward(x, condition) {
    const parts = this.modulation.forward(condition).chunk(6, -1);
    x = x.add(this.attend(modulated(x, parts[0], parts[1])).mul(parts[2]));
    return x.add(this.mlp(modulated(x, parts[3], parts[4])).mul(parts[5]));
  }
}

export class Dit extends Module {
  constructor(sizes, options) {
    super();
    const { width } = sizes;
    this.patch = sizes.patch;
    this.patches = new Patches(sizes, options);
    this.times = new Sequential(
      new Linear(TIME_FEATURES, width, options),
      new SiLU(),
      new Linear(width, width, options),
    );
    this.labels = new Embedding(sizes.classes, width, options);
    this.blocks = Array.from({ length: sizes.layers }, () => new ConditionedBlock(sizes, options));
    this.modulation = new Linear(width, 2 * width, options);
    this.head = new Linear(width, sizes.channels * sizes.patch ** 2, options);
  }

  conditionOf(times, labels) {
    const half = TIME_FEATURES / 2;
    const powers = ft
      .arange(half, { device: times.device, dtype: 'float32' })
      .mul(-Math.log(1e4) / half);
    const angles = times.unsqueeze(1).mul(1000).mul(powers.exp());
    const time = this.times.forward(ft.cat([angles.cos(), angles.sin()], 1));
    return ft.silu(time.add(this.labels.forward(labels))).unsqueeze(1);
  }

  /** The flow-matching loss, at `times` of the way from the images to the noise. */
  forward(images, labels, noise, times) {
    const [batch, channels, side] = images.shape;
    const velocity = noise.sub(images);
    const condition = this.conditionOf(times, labels);
    let x = this.patches.forward(images.add(velocity.mul(times.view([batch, 1, 1, 1]))));
    for (const block of this.blocks) x = block.forward(x, condition);
    const predicted = this.head
      .forward(modulated(x, ...this.modulation.forward(condition).chunk(2, -1)))
      .view([batch, side / this.patch, -1, this.patch, this.patch, channels])
      .permute([0, 5, 1, 3, 2, 4]);
    return ft.mseLoss(predicted.reshape(images.shape), velocity);
  }
}

function labelledImages({ batch, channels, side, classes }, device) {
  return [
    ft.randn([batch, channels, side, side], { device }),
    ft.randint(0, classes, [batch], { device }),
  ];
}

const stepOf = (model) => trainingStep(model, 1e-4, (...batch) => model.forward(...batch));

/** Each of these gives a step, and the arguments to call it with. */
export function vitStep(device, sizes) {
  return [stepOf(new Vit(sizes, { device })), labelledImages(sizes, device)];
}

export function ditStep(device, sizes) {
  const [images, labels] = labelledImages(sizes, device);
  const batch = [images, labels, ft.randnLike(images), ft.rand([sizes.batch], { device })];
  return [stepOf(new Dit(sizes, { device })), batch];
}
