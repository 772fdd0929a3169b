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
