import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { training } from '../../examples/padded-keys.mjs';
import { assertLikeEager, deterministically } from '../compile/support.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { ROOT, runNode } from '../support/process.mjs';

function outputOf(name, device) {
  const { status, stdout, stderr } = runNode([join('examples', name), device]);
  assert.deepEqual({ status, stderr }, { status: 0, stderr: '' });
  return stdout;
}

function assertTrains(output, share = 0.9) {
  const losses = [...output.matchAll(/loss (\S+)/g)].map(([, loss]) => Number(loss));
  assert.ok(losses.at(-1) < share * losses[0], `the losses were ${losses}`);
}

onEachDevice('examples/small-step.mjs', (device) => {
  it('trains in one graph', () => {
    const output = outputOf('small-step.mjs', device);
    assert.match(output, /^1 graph, 0 breaks/);
    assert.match(output, /\{ calls: 50, traces: 1, compiles: 1 \}/);
    assertTrains(output);
  });
});

for (const name of ['gpt-muon.mjs', 'experts.mjs', 'vit.mjs', 'flow-dit.mjs']) {
  onEachDevice(`examples/${name}`, (device) => {
    it('learns, in one trace with fullgraph', () => {
      const output = outputOf(name, device);
      assert.match(output, /, traces: 1,/);
      assertTrains(output, 0.3);
    });
  });
}

onEachDevice('examples/grpo.mjs', (device) => {
  it('raises the reward', () => {
    const lines = [...outputOf('grpo.mjs', device).matchAll(/reward (\S+),.* by (\S+)/g)];
    assert.ok(lines[0][1] < 0.25 && lines.at(-1)[1] > 0.75, lines.join('\n'));
    for (const [, , gap] of lines) assert.ok(gap <= (device === 'cpu' ? 0 : 1e-3), gap);
  });
});

onEachDevice('examples/padded-keys.mjs', (device) => {
  deterministically();

  it('trains in both forms', () => {
    const [whole, broken] = outputOf('padded-keys.mjs', device).split('With lengths.toArray():');
    assert.match(whole, /^1 graph, 0 breaks[^]*\{ calls: 20, traces: 1, compiles: 1 \}/m);
    assert.match(broken, /^2 graphs, 1 break,[^]*\{ calls: 20, traces: 1, compiles: 2 \}/m);
    for (const output of [whole, broken]) assertTrains(output);
  });

  it('breaks once, at the line of toArray()', () => {
    const file = join(ROOT, 'examples', 'padded-keys.mjs');
    const lines = readFileSync(file, 'utf8').split('\n');
    const { step, batch } = training(device, { readsLengths: true });
    const { breakReasons } = ft.explain(step)(...batch());
    assert.deepEqual(
      breakReasons.map((found) => [found.file, found.line]),
      [[file, lines.findIndex((line) => line.includes('? lengths.toArray()')) + 1]],
    );
  });

  for (const readsLengths of [false, true]) {
    const form = readsLengths ? 'on the host' : 'in a tensor';

    it(`equals eager with the lengths ${form}, and compiles nothing after the first call`, () => {
      assertLikeEager((wrap) => {
        const { layer, step, batch } = training(device, { readsLengths });
        const run = wrap(step);
        const compiles = new Set();
        const losses = [0, 1, 2, 3].map(() => {
          const loss = ft.scope(() => run(...batch()));
          compiles.add(run.stats?.compiles);
          return loss;
        });
        assert.equal(compiles.size, 1);
        return [losses, layer.parameters()];
      });
    });

    it(`gives eager's gradients as a compiled module, with the lengths ${form}`, () => {
      assertLikeEager((wrap) => {
        const { layer, batch } = training(device, { readsLengths });
        const module = wrap(layer);
        return [0, 1].map(() => ft.grad(module.forward(...batch()).sum(), layer.parameters()));
      });
    });
  }
});
