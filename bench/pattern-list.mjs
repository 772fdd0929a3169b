// Memory-bound pieces of the models in examples/, as a user would write them. bench/pattern_peers.py
// has the same in PyTorch.
import * as ft from 'flashtrace';

const KEEP = { keepdim: true };
const swiglu = (gate, up) => ft.silu(gate).mul(up);
const picked = (x, ids) => x.gather(-1, ids.unsqueeze(-1)).squeeze(-1);
const logprobs = (logits, ids) => picked(logits.to('float32').logSoftmax(), ids);

function rotated(x, cos, sin) {
  const [a, b] = x.chunk(2, -1);
  return ft.cat([a.mul(cos).sub(b.mul(sin)), a.mul(sin).add(b.mul(cos))], -1);
}

function handWrittenNorm(x, gain) {
  const wide = x.to('float32');
  return wide.mul(wide.square().mean(-1, KEEP).add(1e-6).rsqrt()).to(x.dtype).mul(gain);
}

function entropy(logits) {
  const logs = logits.to('float32').logSoftmax();
  return logs.exp().mul(logs).sum(-1).neg();
}

function clippedObjective(now, before, advantage) {
  const ratio = now.sub(before).exp();
  return ratio.mul(advantage).minimum(ratio.clamp(0.8, 1.2).mul(advantage)).mean();
}

/**
 * Each pattern's function and inputs, where an input is a shape, `{ shape }` for one that takes no
 * gradient, or `{ shape, below }` for indices.
 * `rows` by `width` are activations, and `few` by `vocabulary` are logits.
 */
export function patternsOf({ batch, length, heads, width, few, vocabulary }) {
  const [rows, half] = [batch * length, width / heads / 2];
  const [x, wide, gain] = [[rows, width], [rows, 4 * width], [width]];
  const [tokens, perImage] = [
    [batch, length, width],
    [batch, 1, width],
  ];
  const [byHead, angles] = [[batch, length, heads, 2 * half], { shape: [length, 1, half] }];
  const fixed = { shape: x };
  const [logits, ids] = [[few, vocabulary], { shape: [few], below: vocabulary }];
  return {
    residualNorm: [
      (a, b, weight) => ft.rmsNorm(a.add(b), undefined, { weight, eps: 1e-6 }),
      x,
      x,
      gain,
    ],
    handWrittenNorm: [handWrittenNorm, x, gain],
    swiglu: [swiglu, wide, wide],
    packedSwiglu: [(both) => swiglu(...both.chunk(2, -1)), wide],
    squaredRelu: [(a) => ft.relu(a).square(), wide],
    biasGelu: [(a, bias) => ft.gelu(a.add(bias), { approximate: 'tanh' }), wide, [4 * width]],
    rotary: [rotated, byHead, angles, angles],
    headNormalize: [(q) => ft.normalize(q, { dim: -1 }), byHead],
    modulatedNorm: [
      (a, scale, shift) => ft.layerNorm(a).mul(scale.add(1)).add(shift),
      tokens,
      perImage,
      perImage,
    ],
    gatedResidual: [(a, gate, b) => a.add(gate.mul(b)), tokens, perImage, tokens],
    flowLoss: [
      (v, data, noise) => v.sub(data.sub(noise)).to('float32').square().mean(),
      x,
      fixed,
      fixed,
    ],
    meanPooling: [(a) => ft.layerNorm(a).mean(1), tokens],
    router: [(scores) => scores.to('float32').softmax().topk(2).values, [8 * rows, 32]],
    dispatch: [(a, order) => a.indexSelect(0, order), x, { shape: [2 * rows], below: rows }],
    combine: [(y, weights) => y.mul(weights).sum(1), [rows, 2, width], [rows, 2, 1]],
    clippedObjective: [clippedObjective, x, fixed, { shape: [rows, 1] }],
    crossEntropy: [(a, targets) => ft.crossEntropy(a, targets, { reduction: 'none' }), logits, ids],
    logprobs: [logprobs, logits, ids],
    cappedLogprobs: [(a, targets) => logprobs(a.div(30).tanh().mul(30), targets), logits, ids],
    entropy: [entropy, logits],
  };
}

export function inputsOf(specs, dtype, device) {
  return specs.map((spec) =>
    spec.below
      ? ft.randint(0, spec.below, spec.shape, { device })
      : ft.randn(spec.shape ?? spec, { dtype, device, requiresGrad: !spec.shape }),
  );
}

/** Gives the result, and the floating inputs' gradients from `dOut`. */
export const bothPasses = (fn, inputs, dOut) => () => {
  const out = fn(...inputs);
  const leaves = inputs.filter(({ requiresGrad }) => requiresGrad);
  return [out.detach(), ...ft.grad(out, leaves, { gradOutputs: dOut })];
};

/**
 * In a model the two passes are too far apart to fuse. So one tiny kernel comes between them, which
 * reads the result and writes `dOut`.
 */
export const heldApart =
  (fn, dOut) =>
  (...inputs) => {
    const out = fn(...inputs);
    const [last, first] = [out.detach(), dOut].map((tensor) => tensor.view([-1]).narrow(0, 0, 1));
    first.add_(last.mul(0));
    return out;
  };
