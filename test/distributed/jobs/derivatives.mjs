import * as ft from 'flashtrace';

/** Two steps of Muon on a hooked gradient: whole, and then split along each dim. */
export function hookedMuon() {
  const { size } = ft.distributed.init({ device: 'cpu' });
  const mesh = ft.mesh({ axis: size });
  return [undefined, ['axis', null], [null, 'axis']].map((spec) => {
    ft.manualSeed(1);
    const [weight, slope] = [new ft.nn.Parameter(ft.randn([4, 6])), ft.randn([4, 6])];
    if (spec) ft.markSharding(weight, mesh, spec);
    const optimizer = new ft.optim.Muon([weight], { lr: 0.1 });
    weight.registerHook((grad) => grad.sub(grad.mean()));
    const lossOf = () => {
      const product = weight.mul(slope);
      product.registerHook((grad) => grad.mul(slope));
      return product.pow(2).sum();
    };
    for (let step = 0; step < 2; step++) {
      optimizer.zeroGrad();
      lossOf().backward();
      optimizer.step();
    }
    let refusal;
    try {
      ft.grad(lossOf(), weight, { createGraph: true });
    } catch (error) {
      refusal = error.code;
    }
    return { weights: [...weight.dataSync()], refusal };
  });
}

/** A layer's result and gradients in float8: whole, and then with its tokens or its weight split. */
export function float8Layer() {
  const { size } = ft.distributed.init({ device: 'cpu' });
  const mesh = ft.mesh({ axis: size });
  const [byRow, byColumn] = [
    ['axis', null],
    [null, 'axis'],
  ];
  return [[], [byRow], [undefined, byRow], [byColumn, byColumn], [byRow, 'stored']].map((specs) => {
    ft.manualSeed(1);
    const layer = new ft.nn.Linear(256, 256, { dtype: 'bfloat16' });
    const leaves = [new ft.nn.Parameter(ft.randn([256, 256])), layer.weight];
    specs.forEach((spec, i) => Array.isArray(spec) && ft.markSharding(leaves[i], mesh, spec));
    if (specs.includes('stored')) ft.distributed.fullyShard(layer, mesh, 'axis');
    const out = ft.autocast('float8_e4m3', () => layer.forward(leaves[0]));
    const grads = ft.grad(out.mul(ft.randn([256, 256])).sum(), leaves);
    return [out, ...grads].map((x) => [...x.dataSync().subarray(0, 1024)]);
  });
}
