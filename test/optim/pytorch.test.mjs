import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { fixture, unpack } from '../support/fixtures.mjs';
import { assertClose } from '../support/numbers.mjs';

const { start, grads, cases } = fixture('optimizers');

onEachDevice("ten steps of PyTorch's optimizers", (device) => {
  for (const { name, options, weights } of cases) {
    it(`${name} ${JSON.stringify(options)}, eager and compiled`, () => {
      for (const wrap of [(fn) => fn, ft.compile]) {
        const weight = unpack(start, { device, requiresGrad: true });
        const optimizer = new ft.optim[name]([weight], options);
        const step = wrap((grad) => {
          optimizer.zeroGrad();
          weight.mul(grad).sum().backward();
          optimizer.step();
          return weight.clone();
        });
        const steps = unpack(grads, { device })
          .unbind()
          .map((grad) => step(grad));
        assertClose(ft.stack(steps), weights.values, { ulps: 10, scale: 1 });
      }
    });
  }
});
