import * as ft from 'flashtrace';

/** Trains on windows of `text`, a tensor of ids, and yields each step's mean loss. */
export async function* fineTune(model, text, { steps, batch, length, accumulate, lr, dtype }) {
  const { device } = text;
  const trained = model
    .train()
    .parameters()
    .filter(({ requiresGrad }) => requiresGrad);
  const optimizer = new ft.optim.AdamW(
    [
      { params: trained.filter(({ ndim }) => ndim > 1) },
      { params: trained.filter(({ ndim }) => ndim === 1), weightDecay: 0 },
    ],
    { lr },
  );
  const schedule = ft.optim.cosineSchedule(steps, { warmupSteps: Math.floor(steps / 10) });
  const scheduler = new ft.optim.LambdaLR(optimizer, schedule);

  const addGradients = ft.compile(
    () => {
      const starts = ft.randint(0, text.shape[0] - length, [batch, 1], { device });
      const places = starts.add(ft.arange(length, { device }));
      const loss = ft.autocast(dtype, () =>
        ft.crossEntropy(model.forward(text.at(places)), text.at(places.add(1))),
      );
      loss.div(accumulate).backward();
      return loss;
    },
    { fullgraph: true },
  );
  const update = ft.compile(() => {
    ft.optim.clipGradNorm(trained, 1);
    optimizer.step();
    optimizer.zeroGrad();
  });

  for (let step = 0; step < steps; step++) {
    const [loss] = await ft.scope(() => {
      const losses = Array.from({ length: accumulate }, () => addGradients());
      update();
      return ft.stack(losses).mean().data();
    });
    scheduler.step();
    yield loss;
  }
}
