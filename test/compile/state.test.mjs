// A compiled body reads and writes JavaScript's state just as the eager one does.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { customOp } from '../support/custom-ops.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { seeded } from '../../selftest/random.mjs';
import { assertLikeEager, deterministically } from './support.mjs';

const times = (count, fn) => Array.from({ length: count }, (_, i) => fn(i));

onEachDevice('JavaScript state', (device) => {
  deterministically();

  const constant = (values) => ft.tensor(values, { device });
  const parameter = (values) => new ft.nn.Parameter(constant(values));

  /** Each gives what to compare, from a function that compiles a body or leaves it as it is. */
  const SCENARIOS = {
    'a counter that decides when to step'(wrap) {
      const weight = parameter([1, 2]);
      const optimizer = new ft.optim.Adam([weight], { lr: 0.1 });
      let count = 0;
      const step = wrap((x) => {
        weight.mul(x).pow(2).sum().backward();
        if (++count % 3 === 0) (optimizer.step(), optimizer.zeroGrad());
      });
      times(10, (i) => step(constant([i, 1])));
      return [count, weight, weight.grad];
    },
    'variables that are bound to other tensors, inside and outside'(wrap) {
      let [a, b] = [constant([0]), constant([1])];
      const next = wrap(() => void ([a, b] = [b, a.add(b)]));
      return times(8, (i) => (i === 4 && (b = constant([-5])), next(), b));
    },
    'a layer that is replaced, and one that is made at first use'(wrap) {
      const model = { first: new ft.nn.Linear(2, 2, { device }) };
      const run = wrap((x) => {
        model.second ??= new ft.nn.Linear(2, 1, { device });
        return model.second.forward(model.first.forward(x));
      });
      const outputs = times(5, (i) => {
        if (i === 3) model.first = new ft.nn.Linear(2, 2, { device });
        return run(constant([[i, 1]]));
      });
      return [outputs, ft.grad(ft.cat(outputs).sum(), model.second.weight)];
    },
    'class instances, maps, sets, typed arrays and cycles as arguments'(wrap) {
      class Batch {
        #scale = 1;
        self = this;
        get scale() {
          return this.#scale++;
        }
      }
      const [batch, map, set, data] = [new Batch(), new Map(), new Set(), new Float32Array(2)];
      const run = wrap((given, totals, seen, values) => {
        const x = constant(values).mul(given.self.scale);
        totals.set('sum', totals.get('sum')?.add(x) ?? x);
        seen.add(x.neg());
        values[0] += 1;
        return given;
      });
      const same = times(5, (i) => ((data[1] = i), run(batch, map, set, data) === batch));
      return [same, batch.scale, map.get('sum'), [...set], [...data]];
    },
    'branches and numbers from Math.random'(wrap) {
      const { random } = Math;
      const draws = seeded(3);
      Math.random = () => draws.int(0, 1000) / 1000;
      try {
        const run = wrap((x) => (Math.random() < 0.5 ? x.mul(Math.random()) : x.sin()));
        return times(12, () => run(constant([1, 2])));
      } finally {
        Math.random = random;
      }
    },
    'an optimizer and moments that are made at the first step'(wrap) {
      const [weight, averages] = [parameter([1, 2]), new WeakMap()];
      let optimizer;
      const step = wrap((x) => {
        optimizer ??= new ft.optim.SGD([weight], { lr: 0.1, momentum: 0.9 });
        optimizer.zeroGrad();
        weight.mul(x).sin().sum().backward();
        optimizer.step();
        if (!averages.has(weight)) averages.set(weight, ft.zerosLike(weight));
        averages.get(weight).mul_(0.5).add_(weight.detach());
      });
      times(4, (i) => step(constant([i, 1])));
      return [weight, averages.get(weight)];
    },
    'caches in an argument, in a private field and in an outer variable'(wrap) {
      class Memory {
        #past = constant([0]);
        add = (x) => (this.#past = ft.cat([this.#past, x.neg()]));
        read = () => this.#past;
      }
      const [memory, list, outer] = [new Memory(), [], []];
      const run = wrap((x, cache) => {
        cache.push(x.exp());
        outer.push(x.mul(3).narrow(0, 0, 1));
        return memory.add(x).sum().add(ft.cat(cache).sum());
      });
      return [times(4, (i) => run(constant([i]), list)), list, outer, memory.read()];
    },
    'tensors that only some calls keep, though all run the same ops'(wrap) {
      const kept = [];
      const run = wrap((x, which) => {
        const steps = [x.mul(2)];
        for (let i = 0; i < 3; i++) steps.push(steps[i].sin());
        kept.push(...steps.filter((_, i) => which & (1 << i)));
        return steps[3].sum();
      });
      return [times(40, (i) => run(constant([i, 1]), (7 * i) % 16)), kept];
    },
    'the learning rate, a scheduler, train() and requiresGrad, set in the body'(wrap) {
      const { Dropout, Linear, Sequential } = ft.nn;
      const model = new Sequential(new Linear(4, 4, { device }), new Dropout(0.5));
      const [weight, bias] = model.parameters();
      const [own, scheduled] = [weight, bias].map((each) => new ft.optim.SGD([each], { lr: 1 }));
      const scheduler = new ft.optim.LambdaLR(scheduled, (count) => 0.9 ** count);
      const step = wrap((x, i) => {
        model.train(i % 3 > 0).zeroGrad();
        bias.requiresGrad = i !== 4;
        own.lr = 0.1 / (i + 1);
        model.forward(x).tanh().sum().backward();
        for (const each of [own, scheduled, scheduler]) each.step();
      });
      times(7, (i) => step(constant([[i, 1, 2, 3]]), i));
      return [weight, bias, own.lr, scheduled.lr];
    },
    "the state that a custom op's kernel reads and writes"(wrap) {
      const state = { gain: 0, log: [] };
      const op = customOp({
        kernel: ({ x }, out) => void (state.log.push(x.sum().item()), out.copy_(x.mul(state.gain))),
      });
      const run = wrap((x) => {
        const [first, second] = [1, 2].map((step) => ((state.gain += step), op(x.neg())));
        op(x);
        return first.add(second).mul(state.log.length);
      });
      return [times(3, (i) => run(constant([i, 1]))), state.log];
    },
    'a seed that is set before any draw'(wrap) {
      const draw = wrap((seed) => (ft.manualSeed(seed), ft.rand([4], { device })));
      return [1, 2, 1].map((seed) => draw(seed));
    },
    'a batch that is chosen in the body'(wrap) {
      const data = ft.arange(12, { device });
      let at = 0;
      const next = wrap(() => data.narrow(0, at++, 2).add(data.narrow(0, at++, 2)));
      return times(5, () => next());
    },
    'an argument that is changed in place, with gradients'(wrap) {
      const weight = parameter([2, 3]);
      const scale = wrap((x) => void x.mul_(weight));
      return times(3, (i) => {
        const x = weight.add(i);
        scale(x);
        return ft.grad(x.sum(), weight);
      });
    },
    'the effects of a body that throws'(wrap) {
      const [weight, kept] = [parameter([1]), []];
      const step = wrap(() => {
        kept.push(weight.mul(2));
        kept.at(-1).backward();
        ft.noGrad(() => weight.add_(1));
        throw new RangeError('a mistake');
      });
      times(3, () => assert.throws(step, RangeError));
      return [weight, weight.grad, kept];
    },
    "the numbers that a mod's closure reads"(wrap) {
      const q = ft.randn([1, 8, 1, 16], { device });
      const settings = { gain: 1, reach: 1 };
      const mods = {
        scoreMod: (score) => score.mul(settings.gain),
        maskMod: (b, h, query, key) => query.sub(key).abs().le(settings.reach),
      };
      const attend = wrap(() => ft.attention(q, q, q, mods));
      return times(5, (i) => ((settings[i % 2 ? 'gain' : 'reach'] += 1), attend()));
    },
  };

  for (const [name, scenario] of Object.entries(SCENARIOS)) {
    it(`is as in eager mode, in one graph, for ${name}`, () =>
      assertLikeEager((wrap) => scenario((fn) => wrap(fn, { fullgraph: true }))));

    it(`is as in eager mode, with breaks, for ${name}`, () => {
      const breaking =
        (fn) =>
        (...args) => {
          ft.synchronize();
          const result = fn(...args);
          ft.synchronize();
          return result;
        };
      assertLikeEager((wrap) => scenario((fn) => wrap(breaking(fn))));
    });
  }

  it('gives the same bits from a number that has become an input, in every dtype', () => {
    const BODIES = [
      (x, n) => x.mul(n).add(n).sub(n),
      (x, n) => [x.ge(n), x.eq(n), x.maximum(n), x.clamp(-n, n), ft.where(x.gt(0), x, n)],
      (x, n) => [x.div(n), x.abs().pow(n), x.remainder(n), x.floorDiv(n)],
      (x, n) => [
        x.clone().fill_(n),
        x.clone().mul_(n),
        ft.full([2], n, { dtype: x.dtype, device }),
      ],
    ];
    for (const dtype of ['float32', 'bfloat16', 'float16', 'int32']) {
      const x = ft.tensor([-3, 0.1, 1, 2, 7].map(dtype === 'int32' ? Math.floor : Number), {
        dtype,
        device,
      });
      const numbers = dtype === 'int32' ? [1, 2, 3, 7] : [1, 0.1, 2, 0.5, 1 / 3, 7];
      for (const body of BODIES) {
        assertLikeEager((wrap) => {
          const run = wrap(body);
          const results = numbers.map((n) => run(x, n));
          assert.ok((run.stats?.traces ?? 0) <= 2, `${run.retraceReasons}`);
          return results;
        });
      }
    }
  });

  it('needs few traces for a rate and a loss weight that change at every step', () => {
    assertLikeEager((wrap) => {
      const weight = parameter([1, 2]);
      const optimizer = new ft.optim.Adam([weight]);
      const step = wrap((i) => {
        optimizer.zeroGrad();
        optimizer.lr = 0.1 / (i + 1);
        weight
          .sin()
          .mul(1 + i / 7)
          .sum()
          .backward();
        optimizer.step();
      });
      times(30, (i) => step(i));
      assert.ok((step.stats?.traces ?? 0) <= 3, `${step.retraceReasons}`);
      return weight;
    });
  });
});
