import * as ft from 'flashtrace';

class Model extends ft.nn.Module {
  layer = new ft.nn.Linear(8, 8);

  forward(x: ft.Tensor): ft.Tensor {
    const q = this.layer.forward(x).view([1, -1, 1, 8]);
    return ft.attention(q, q, q, { causal: true }).flatten(0, 2);
  }
}

const model = new Model().to(ft.bestDevice());
const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 3e-4 });
const step = ft.compile((x: ft.Tensor, y: ft.Tensor) => {
  optimizer.zeroGrad();
  const loss = ft.autocast('bfloat16', () => ft.crossEntropy(model.forward(x), y));
  loss.backward();
  optimizer.step();
  return { loss };
});

using x = ft.randn([4, 8]);
optimizer.lr = 1e-4;
export const loss: number = step(x, ft.arange(4)).loss.item();
export const traces: number = step.stats.traces + ft.compile(model).stats.traces;
export const data: ft.HostArray = await ft.scope(async () => x.sum(0).data());

const scaled = ft.defineOp({
  name: 'scaled',
  schema: { x: 'tensor', factor: 'number', bias: 'tensor?' },
  meta: ({ x }) => ({ shape: x.shape, dtype: x.dtype }),
  kernels: {
    cpu: ({ x, factor }, out) => out.copy_(x.mul(factor)),
    cuda: {
      source: '',
      entry: 'scaled',
      launch: ({ x, bias }, out) => ({ grid: x.numel(), block: 1, args: [x, bias ?? null, out] }),
    },
  },
  backward: (grad, { factor }) => ({ x: grad.mul(factor) }),
});
ft.opcheck(scaled, { x, factor: 2 }, { reference: ({ x }) => x.add(x) });
export const kept: ft.Tensor = ft.checkpoint((x, factor) => scaled({ x, factor }), x, 2);
export const rows: ft.ProfileRow[] = ft.profile(() => new ft.optim.GradScaler().update()).rows();

class Pair extends ft.nn.Module {
  forward(x: ft.Tensor, shift: number): { low: ft.Tensor; high: ft.Tensor } {
    return { low: x.sub(shift), high: x.add(shift) };
  }
}

const layers: ft.nn.Module[] = [model, ft.compile(new ft.nn.ReLU())];
export const matrix: number[][] = ft.compile(layers[0]).forward(x).toArray();
export const first: boolean = new ft.nn.Sequential(...layers)
  .forward(x)
  .gt(0)
  .toArray<boolean[][]>()[0][0];
export const high: ft.Tensor = ft.compile(new Pair()).forward(x, 1).high;

class Signum extends ft.optim.Optimizer<{ beta: number }> {
  createState(weight: ft.Tensor) {
    return { mean: ft.zerosLike(weight) };
  }

  update(
    weight: ft.Tensor,
    grad: ft.Tensor,
    { mean }: ft.optim.OptimizerState,
    { lr, beta }: ft.optim.StepSettings<{ beta: number }>,
  ) {
    weight.sub_(mean.mul_(beta).add_(grad).sign().mul(lr));
  }
}

new Signum([{ params: model.parameters(), beta: 0.5 }], {
  lr: 0.1,
  beta: 0.9,
}).paramGroups[0].beta = 0.8;
const scaledBack = ft.customGradient(
  (x: ft.Tensor, _factor: number) => x,
  (grad, [, factor]) => grad.mul(factor),
);
export const tangent: ft.Tensor = ft.jvp((x) => scaledBack(x, 2), [x], [x])[1];
export const loaded: ft.Tensor = await ft.loadNpy(new Uint8Array());

// @ts-expect-error: a module keeps its own forward's types.
ft.compile(new Pair()).forward(x);
// @ts-expect-error: a layer gives a tensor.
new ft.nn.Sequential(new Pair());
// @ts-expect-error: an op's arguments have its schema's types.
scaled({ x, factor: x });
// @ts-expect-error: a compiled function keeps its parameters' types.
step(x);
// @ts-expect-error: there is no such dtype.
x.to('float64');
// @ts-expect-error: a tensor's storage is not public.
void x.storage;
