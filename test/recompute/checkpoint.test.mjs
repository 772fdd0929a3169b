import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { inChild } from '../support/process.mjs';
import { sampler } from '../support/tensors.mjs';

const direct = (fn, ...args) => fn(...args);
const whole = (fn) => ft.compile(fn, { fullgraph: true });

/** Ways to get the gradients of `forward(x)`, each a function of x. */
const MODES = {
  eagerly: (forward, leaves) => (x) => ft.grad(forward(x), leaves),
  'after a scope has freed its inputs': (forward, leaves) => (x) =>
    ft.grad(
      ft.scope(() => forward(x)),
      leaves,
    ),
  'twice over a retained graph': (forward, leaves) => (x) => {
    const loss = forward(x);
    return [true, false].flatMap((retainGraph) => ft.grad(loss, leaves, { retainGraph }));
  },
  'by backward in one graph': (forward, leaves) =>
    whole((x) => {
      for (const leaf of leaves) leaf.grad = null;
      forward(x).backward();
      return leaves.map(({ grad }) => grad);
    }),
  'through a compiled forward pass': (forward, leaves) => {
    const compiled = whole(forward);
    return (x) => ft.grad(compiled(x), leaves);
  },
};

onEachDevice('checkpoint', (device) => {
  const sample = sampler(device);
  beforeEach(() => ft.setDeterministic(true));
  afterEach(() => ft.setDeterministic(false));

  /** Functions of `checkpoint` and two weights, which give a loss for each x. */
  const MODELS = {
    'blocks with dropout and attention under autocast': (checkpoint, weight, gain) => (x) => {
      const shift = gain.sin();
      const block = (h, { p }) => {
        const q = ft.linear(h.add(shift), weight).view([1, 4, 1, 8]);
        const mixed = ft.attention(q, q, q, { dropout: p }).view([4, 8]);
        return ft.dropout(mixed, { p }).add(h).add(x);
      };
      const first = ft.autocast('bfloat16', () => checkpoint(block, x.mul(gain), { p: 0.25 }));
      return ft
        .dropout(checkpoint(block, first, { p: 0.5 }))
        .mul(shift)
        .sum();
    },
    'three nested calls with several results': (checkpoint, weight, gain) => (x) => {
      const level = (depth, h) => {
        const own = ft.dropout(h.matmul(weight).tanh());
        const [inner] = depth > 0 ? checkpoint(level, depth - 1, own.mul(gain)) : [own];
        return [inner.mul(own).exp(), { own, again: own, h, best: own.argmax(-1) }];
      };
      const [out, { own }] = checkpoint(level, 2, x);
      return out.add(own).sum();
    },
    'a compiled function inside it': (checkpoint, weight, gain) => {
      const block = whole((h) => ft.dropout(h.matmul(weight).tanh()).mul(gain));
      return (x) => checkpoint((h) => block(block(h)).sin(), x).sum();
    },
  };

  for (const [model, build] of Object.entries(MODELS))
    for (const [mode, differentiate] of Object.entries(MODES))
      it(`of ${model} gives the same bits and draws ${mode}`, () => {
        const leaves = [[8, 8], [8]].map((shape) =>
          sample(shape, { low: -1, high: 1, requiresGrad: true }),
        );
        const inputs = [sample([4, 8]), sample([4, 8]), sample([4, 8])];
        const [expected, actual] = [direct, ft.checkpoint].map((checkpoint) => {
          const gradients = differentiate(build(checkpoint, ...leaves), leaves);
          ft.manualSeed(5);
          return [...inputs.flatMap((x) => gradients(x)), ft.rand([4], { device })];
        });
        actual.forEach((tensor, i) => assertSame(tensor, expected[i], `result ${i}`));
      });

  it('gives the same gradients where fn breaks the graph', () => {
    const weight = sample([8, 8], { requiresGrad: true });
    const x = sample([4, 8]);
    const block = (h) => ft.dropout(h.matmul(weight)).mul(h.max().item()).tanh();
    const gradient = (checkpoint) => (x) =>
      ft.grad(checkpoint(block, checkpoint(block, x)).sum(), weight)[0];
    const [expected, actual] = [gradient(direct), ft.compile(gradient(ft.checkpoint))].map(
      (run) => {
        ft.manualSeed(5);
        return [run(x), run(x)];
      },
    );
    actual.forEach((tensor, i) => assertSame(tensor, expected[i]));
  });

  // In a new process, where no earlier garbage can be collected meanwhile.
  function peakBytes(ft, device, compiled, checkpointed) {
    const weight = ft.randn([32, 32], { device, requiresGrad: true });
    // On a GPU, enough to dwarf the matrix library's workspace.
    const x = ft.randn([device === 'cpu' ? 4096 : 131072, 32], { device });
    const block = (h) => {
      for (let layer = 0; layer < 6; layer++) h = ft.layerNorm(h.matmul(weight));
      return h;
    };
    const body = (h) => {
      for (let i = 0; i < 8; i++)
        h = ft.scope(() => (checkpointed ? ft.checkpoint(block, h) : block(h)));
      return ft.grad(h.sum(), weight);
    };
    (compiled ? ft.compile(body, { fullgraph: true }) : body)(x);
    return ft.memoryStats(device).peakBytes;
  }

  for (const compiled of [false, true])
    it(`takes under half the memory ${compiled ? 'in one graph' : 'eagerly'}`, () => {
      const [plain, checkpointed] = [false, true].map((on) =>
        inChild(peakBytes, [device, compiled, on]),
      );
      assert.ok(checkpointed < plain / 2, `${checkpointed} of ${plain} bytes`);
    });

  it('leaves no memory behind', () => {
    const weight = sample([8, 8], { requiresGrad: true });
    const block = (h) => ft.dropout(h.matmul(weight)).tanh();
    const forward = () => ft.checkpoint((h) => ft.checkpoint(block, h.exp()), sample([4, 8])).sum();
    const round = () =>
      ft.scope(() => {
        ft.grad(forward(), weight);
        forward();
        ft.checkpoint((h) => ft.dropout(h), sample([4]));
        assert.throws(() => ft.checkpoint(block, sample([3])));
      });
    round();
    const before = ft.memoryStats(device).allocatedBytes;
    round();
    assert.ok(ft.memoryStats(device).allocatedBytes <= before);
  });
});

describe('checkpoint', () => {
  const leaf = () => ft.ones([2], { requiresGrad: true });

  it('calls fn once, and never in a backward pass', () => {
    let calls = 0;
    const fn = (x) => (calls++, x.exp());
    ft.noGrad(() => ft.checkpoint(fn, leaf()));
    const loss = ft.checkpoint(fn, leaf()).sum();
    loss.backward();
    assert.equal(calls, 2);
    assertFails(() => loss.backward(), 'AUTOGRAD', /retainGraph/);
  });

  for (const [mode, differentiate] of Object.entries(MODES))
    it(`follows the tensors that mods capture ${mode}`, () => {
      const sample = sampler('cpu');
      const [bias, x] = [sample([4], { requiresGrad: true }), sample([1, 4, 1, 8])];
      const [expected, actual] = [direct, ft.checkpoint].map((checkpoint) => {
        const forward = (x) => {
          const [shift, reach] = [bias.sin(), ft.arange(4)];
          const mods = {
            scoreMod: (score, b, h, qIdx, kvIdx) => score.mul(shift.at(kvIdx)),
            maskMod: (b, h, qIdx, kvIdx) => kvIdx.le(reach.at(qIdx)),
          };
          return checkpoint((q) => ft.attention(q, q, q, mods), x).sum();
        };
        const gradients = differentiate(forward, [bias]);
        return [x, x.neg()].flatMap((input) => gradients(input));
      });
      actual.forEach((tensor, i) => assertSame(tensor, expected[i]));
    });

  it("replays a process's very first draw, in a graph too", () => {
    const mismatches = (ft, compiled) => {
      const body = (x) => {
        const y = ft.checkpoint(ft.dropout, x);
        return y.ne(ft.grad(y.sum(), x)[0]).sum();
      };
      const step = compiled ? ft.compile(body) : body;
      const x = ft.ones([64], { requiresGrad: true });
      return [step(x).item(), step(x).item()];
    };
    for (const compiled of [false, true]) assert.deepEqual(inChild(mismatches, [compiled]), [0, 0]);
  });

  it('lets go of its arguments after the backward pass, as plain ops do, while the loss lives on', () => {
    const heldBytes = (ft, checkpointed) => {
      const call = checkpointed ? ft.checkpoint : (fn, x) => fn(x);
      const weight = ft.ones([], { requiresGrad: true });
      const losses = Array.from({ length: 40 }, () => {
        const loss = call((x) => x.mul(weight).sum(), ft.ones([4 << 20]));
        loss.backward();
        return loss;
      });
      return ft.memoryStats().allocatedBytes / losses.length;
    };
    for (const checkpointed of [true, false])
      assert.ok(inChild(heldBytes, [checkpointed]) < 8 << 20);
  });

  it('refuses inputs that change, within fn or before the backward pass', () => {
    const shift = ft.ones([2]);
    assertFails(
      () => ft.checkpoint((x) => x.mul(shift.add_(1)), leaf()),
      'AUTOGRAD',
      /would do so again/,
    );
    const loss = ft.checkpoint((x) => x.add(shift).exp(), leaf()).sum();
    shift.add_(1);
    assertFails(() => loss.backward(), 'AUTOGRAD', /that fn reads, which has since been changed/);
  });

  for (const [mode, differentiate] of Object.entries(MODES))
    it(`is right whatever becomes of what fn read, ${mode}`, () => {
      const weight = ft.tensor([0.3, 0.7], { requiresGrad: true });
      const [expected, actual] = [direct, ft.checkpoint].map((checkpoint) => {
        const forward = (x) => {
          const [state, data] = [{ gain: 2, op: 'sin' }, Float32Array.of(1, 2)];
          for (let i = 0; i < 3; i++) {
            x = checkpoint(() => x.mul(weight).add(ft.tensor(data)).mul(state.gain++)[state.op]());
            [state.op, data[0]] = ['tanh', i];
          }
          return x.sum();
        };
        const gradients = differentiate(forward, [weight]);
        return [1, 2, 3].flatMap((value) => gradients(ft.full([2], value)));
      });
      actual.forEach((tensor, i) => assertSame(tensor, expected[i]));
    });

  it('replays the draws from each seed that fn sets', () => {
    const [expected, actual] = [direct, ft.checkpoint].map((checkpoint) => {
      const x = ft.ones([64], { requiresGrad: true });
      const noisy = (h, seed) => (ft.manualSeed(seed), ft.dropout(h).sin());
      const loss = checkpoint(() => checkpoint(() => noisy(noisy(x, 1), 2)).mul(noisy(x, 3)));
      return ft.grad(loss.sum(), x)[0];
    });
    assertSame(actual, expected);
  });

  it('refuses a gradient that does not pass through its results', () => {
    let aside;
    ft.checkpoint((x) => (aside = ft.keep(x.exp())).neg(), leaf());
    assertFails(() => aside.sum().backward(), 'AUTOGRAD', /not returned from it/);
  });

  it('refuses what is not a synchronous function', () => {
    for (const fn of [leaf(), async () => {}, () => Promise.resolve()])
      assertFails(() => ft.checkpoint(fn), 'INVALID_ARGUMENT', /fn must be a synchronous function/);
  });
});
