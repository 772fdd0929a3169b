import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const { nn } = ft;

onEachDevice('the layers for images and sound', (device) => {
  it("have PyTorch's parameters, and call their functions with their settings", () => {
    const x = sampler(device)([2, 4, 6, 6]);
    const settings = { stride: 2, padding: 1 };
    const conv = new nn.Conv2d(4, 6, [3, 2], { ...settings, groups: 2, device });
    assert.deepEqual([conv.weight.shape, conv.bias.shape], [[6, 2, 3, 2], [6]]);
    assert.ok(conv.weight.abs().max().item() <= 12 ** -0.5);
    assertSame(conv.forward(x), ft.conv2d(x, conv.weight, conv.bias, { ...settings, groups: 2 }));
    const filter = new nn.Conv1d(4, 4, 3, { bias: false, device });
    assert.deepEqual(Object.keys(filter.stateDict()), ['weight']);
    assertSame(filter.forward(x.flatten(2)), ft.conv1d(x.flatten(2), filter.weight));
    assertSame(
      new nn.GroupNorm(2, 4, { eps: 1, device }).forward(x),
      ft.groupNorm(x, 2, { eps: 1 }),
    );
    assertSame(new nn.MaxPool2d(3, settings).forward(x), ft.maxPool2d(x, 3, settings));
    assertSame(new nn.AvgPool2d(3, settings).forward(x), ft.avgPool2d(x, 3, settings));
    assertSame(new nn.Upsample({ size: 7 }).forward(x), ft.interpolate(x, { size: 7 }));
    assertFails(() => new nn.Conv2d(4, 3, 1, { groups: 2 }), 'INVALID_ARGUMENT', /outChannels/);
  });

  it('learn under autocast, as one graph', () => {
    ft.manualSeed(1);
    const model = new nn.Sequential(
      new nn.Conv2d(1, 4, 2, { stride: 2 }),
      new nn.GroupNorm(2, 4),
      new nn.Conv2d(4, 4, 3, { padding: 'same', groups: 4 }),
      new nn.MaxPool2d(2),
    ).to(device);
    const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.05 });
    const [x, y] = [ft.randn([4, 1, 4, 4], { device }), ft.arange(4, { device })];
    const step = ft.compile(
      () => {
        optimizer.zeroGrad();
        const loss = ft.autocast('bfloat16', () => ft.crossEntropy(model.forward(x).flatten(1), y));
        loss.backward();
        optimizer.step();
        return loss;
      },
      { fullgraph: true },
    );
    const losses = Array.from({ length: 20 }, () => step().item());
    assert.ok(losses.at(-1) < losses[0] / 4, String(losses));
  });
});
