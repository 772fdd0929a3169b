// One compiled step, with the batch and the parameters split over however many ranks there are.
//   mpirun -n 4 node examples/sharded.mjs
import * as ft from 'flashtrace';

const { rank, size, device } = ft.distributed.init();
const mesh = ft.mesh({ data: size });

ft.manualSeed(0);
const layers = [new ft.nn.Linear(64, 256), new ft.nn.GELU(), new ft.nn.Linear(256, 64)];
const model = ft.distributed.fullyShard(new ft.nn.Sequential(...layers).to(device), mesh, 'data');
const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 1e-2 });

const step = ft.compile((batch) => {
  const x = ft.markSharding(batch, mesh, ['data', null]);
  optimizer.zeroGrad();
  const loss = ft.mseLoss(model.forward(x), x.sin());
  loss.backward();
  optimizer.step();
  return loss;
});

for (let i = 1; i <= 50; i++) {
  const loss = step(ft.randn([64, 64], { device })).item();
  if (rank === 0 && i % 10 === 0) console.log(`step ${i}: loss ${loss.toFixed(4)}`);
}
