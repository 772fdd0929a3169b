import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';

const x = ft.ones([2, 3]);
const ids = ft.zeros([2], { dtype: 'int32' });
const leaf = ft.ones([2], { requiresGrad: true });
const fake = ft.ones([2, 3], { device: 'meta' });
const huge = ft.ones([1]).expand([2 ** 29]);
const gone = ft.ones([2, 3]);
gone.dispose();

// Each mistake, and the words of its message that name the argument.
const MISTAKES = {
  INVALID_ARGUMENT: [
    [() => ft.tensor([[1, 2], [3]]), /tensor: data\[1\] must be an array of 2/],
    [() => ft.tensor([1, '2']), /data\[1\] must be a number/],
    [() => ft.zeros(3), /zeros: shape must be an array/],
    [() => ft.randn([2, -1]), /randn: shape/],
    [() => ft.ones([1], { dtype: 'float64' }), /dtype must be 'float32'/],
    [() => ft.ones([1], { device: 'gpu' }), /device must be 'cpu'/],
    [() => ft.ones([1], { requires_grad: true }), /requiresGrad, but got 'requires_grad'/],
    [() => ft.arange(0, 1, 0), /step/],
    [() => ft.randint(3, 3, [1]), /high/],
    [() => ft.manualSeed(0.5), /seed/],
    [() => ft.setRngState({ seed: 1 }), /state/],
    [() => new ft.Tensor([1]), /use ft\.tensor/],
    [() => x + 1, /Use add, sub/],
    [() => x < 1, /lt, le/],
    [() => x.add([1]), /add: y must be a tensor or a number/],
    [() => x.sum(2), /sum: dim must be a dim from -2 to 1/],
    [() => x.sum([0, -2]), /dim must be distinct/],
    [() => x.sum(0, true), /options must be an object/],
    [() => x.view(3, 2), /view: argument 2 must be left out.*a shape is one array/],
    [() => x.permute([0, 0]), /permute: dims/],
    [() => x.select(2, 0), /select: dim/],
    [() => x.select(0, 'a'), /select: index/],
    [() => x.topk(4), /topk: k/],
    [() => x.clamp(), /min or max/],
    [() => x.to('double'), /to: the target/],
    [() => x.expand([2, 2, 3]).add_(1), /not expanded/],
    [() => x.multinomial(4), /numSamples/],
    [() => ids.pow(-1), /pow: y/],
    [() => ids.remainder(0), /remainder: y/],
    [() => huge.toArray(), /use dataSync/],
    [() => huge.unbind(), /unbind: the number of parts/],
    [() => huge.split(2), /split: the number of parts/],
    [() => (leaf.grad = x), /grad: the value/],
    [() => ft.cat([]), /cat: tensors/],
    [() => ft.stack([]), /stack: tensors/],
    [() => ft.stack([x], 3), /stack: dim/],
    [() => ft.dropout(x, { p: 1.5 }), /dropout: p/],
    [() => ft.gelu(x, { approximate: true }), /approximate/],
    [() => ft.mseLoss(x, x, { reduction: 'avg' }), /reduction/],
    [() => ft.autocast('int32', () => x), /autocast: dtype/],
    [() => ft.scope(x), /scope: fn/],
    [() => ft.compile({}), /compile: fn/],
    [() => ft.ops.add({ x, y: 1, alpha: 2 }), /alpha/],
    [() => new ft.nn.Linear(0, 1), /inFeatures/],
    [() => new ft.nn.MultiheadAttention(10, 3), /numHeads/],
    [() => new ft.nn.Sequential(ft.gelu), /layer 0/],
    [() => new ft.optim.Adam([]), /Adam: parameters/],
    [() => new ft.optim.Adam([leaf.neg()]), /parameters\[0\] must be a contiguous leaf/],
    [() => new ft.optim.AdamW([leaf], { betas: [0.9, 1] }), /AdamW: betas/],
    [() => new ft.optim.SGD([leaf], { nesterov: true }), /momentum/],
    [() => (new ft.optim.SGD([leaf]).lr = NaN), /SGD: lr/],
    [() => ft.optim.clipGradNorm([leaf]), /maxNorm/],
  ],
  SHAPE_MISMATCH: [
    [() => ft.tensor([1, 2], { shape: [3] }), /tensor: shape/],
    [() => ft.zeros([2 ** 30, 2 ** 30]), /2\^50 elements/],
    [() => x.add(leaf), /\[2, 3\] and \[2\] do not broadcast/],
    [() => leaf.detach().add_(ft.ones([2, 2])), /add_: y/],
    [() => x.matmul(x), /matmul: y/],
    [() => x.reshape([4, -1]), /reshape: shape/],
    [() => x.expand([4, 3]), /expand: shape/],
    [() => x.narrow(1, 2, 2), /start, length/],
    [() => x.split([1, 1], 1), /split: sizes/],
    [() => x.item(), /single element/],
    [() => x.at(0, 0, 0), /number of indices/],
    [() => leaf.neg().backward(), /use sum\(\)/],
    [() => leaf.neg().backward(x), /the gradient/],
    [() => ft.cat([x, x.transpose(0, 1)]), /tensors\[1\]/],
    [() => ft.linear(x, x, x), /linear: bias/],
    [() => ft.layerNorm(x, 2), /layerNorm: x/],
    [() => ft.crossEntropy(x.transpose(0, 1), ids), /targets.*last dim/],
    [() => ft.mseLoss(x, x.select(0, 0)), /mseLoss: y/],
    [() => ft.rotary(x, x, x), /rotary: x/],
    [() => ft.ops.geluBackward({ grad: leaf, x }), /geluBackward: grad/],
  ],
  DTYPE_MISMATCH: [
    [() => x.matmul(x.transpose(0, 1).to('float16')), /matmul: y must be float32/],
    [() => ids.mean(), /mean: x must be floating/],
    [() => ids.softmax(), /softmax: x/],
    [() => ft.where(x, x, x), /condition must be bool/],
    [() => ft.embedding(leaf, x), /ids must be int32/],
    [() => ft.crossEntropy(x, leaf), /targets must be int32/],
    [() => ft.randn([1], { dtype: 'int32' }), /randn: dtype/],
    [() => new ft.nn.Linear(1, 1).to('int32'), /dtype/],
  ],
  DEVICE_MISMATCH: [
    [() => x.add(fake), /add: y must be on cpu/],
    [() => ft.embedding(ids, fake), /ids must be on meta/],
  ],
  INDEX_OUT_OF_RANGE: [
    [() => x.at(0, 3), /indices\[1\]/],
    [() => x.select(0, 2), /select: index/],
  ],
  DISPOSED: [
    [() => x.add(gone), /add: y .* disposed/],
    [() => ft.cat([x, gone]), /tensors\[1\]/],
    [() => ft.stack([x, gone]), /stack: tensors\[1\]/],
    [() => gone.toArray(), /toArray/],
    [() => ft.compile((value) => value.neg())(gone), /neg: x .* disposed/],
  ],
  NOT_SUPPORTED: [
    [() => ft.attention(...Array(3).fill(x.view([1, 2, 1, 3])), { descale: {} }), /descale/],
  ],
};

for (const [code, mistakes] of Object.entries(MISTAKES)) {
  describe(code, () => {
    for (const [mistake, pattern] of mistakes)
      it(String(mistake).replace(/\s+/g, ' ').replace('() => ', ''), () =>
        assertFails(mistake, code, pattern),
      );
  });
}
