// Random programs that read and write JavaScript's state, within and between their calls.
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { seeded } from '../../selftest/random.mjs';
import { sampler } from '../support/tensors.mjs';
import { assertLikeEager, deterministically, warningsOf } from './support.mjs';

const SHAPE = [2, 2];
const CALLS = 9;

/** Each gives the next value from the latest `x`, an earlier `y`, the state and a small number. */
const STATEMENTS = [
  (x, y) => x.mul(y).tanh(),
  (x, y, state) => state.layer.forward(x),
  (x, y, state) => x.mul(state.gain),
  (x, y, state, n) => x.add((state.count += n) / 8),
  (x, y, state, n) => (state.count++ % (n + 1) ? x.sin() : y.sub(x)),
  (x, y, state) => x.add(state.carried),
  (x, y, state) => ((state.carried = y.detach()), x),
  (x, y, state, n) => (state.count++ % (n + 1) || state.log.push(y), x.neg()),
  (x, y, state, n) => x.add(state.log.at(-n)?.detach() ?? 1),
  (x, y, state, n) => {
    if (!state.moments.has(n)) state.moments.set(n, ft.zerosLike(x));
    return x.add(state.moments.get(n).mul_(0.5).add_(y.detach()).clone());
  },
  (x, y, state) => x.add(ft.tensor(state.data, { shape: SHAPE, device: x.device })),
  (x, y, state, n) => ((state.data[n] += 0.25), state.dropout.forward(x)),
  (x, y, state, n) => (state.dropout.train(state.count % (n + 1) === 0), y),
  (x, y, state) => ft.checkpoint(() => ft.dropout(x.mul(state.gain).mul(y)).sin()),
  (x, y, state) => ((state.gain = -state.gain / 2 + 1), x),
  (x, y, state, n) => (n % 2 ? ft.noGrad(() => x.exp().sin()) : ft.scope(() => x.sin().mul(y))),
];

const BREAKS = [
  (x, y) => (x.sum().item() > 0 ? x.neg() : y),
  (x, y, state) => ((state.gain = Math.tanh(y.max().item())), x),
];

const ENDINGS = [
  () => {},
  (loss) => loss.backward(),
  (loss, { optimizer, count }) => {
    loss.backward();
    optimizer.lr = 0.1 / (1 + count);
    if (count % 2) (optimizer.step(), optimizer.zeroGrad());
  },
];

const BETWEEN = [
  () => {},
  () => {},
  (state) => (state.gain += 0.5),
  (state) => (state.count += 1),
  (state, sample) => (state.carried = sample(SHAPE)),
  (state, sample) => (state.layer.bias = new ft.nn.Parameter(sample([2]))),
  (state) => state.moments.clear(),
  (state) => state.data.reverse(),
];

function observe(seed, statements, device, wrap) {
  const [random, sample] = [seeded(seed), sampler(device, seed)];
  const program = Array.from({ length: random.int(2, 9) }, () => ({
    statement: random.pick(statements),
    back: random.int(0, 100),
    n: random.int(1, 4),
  }));
  const [ending, isPassed] = [random.pick(ENDINGS), random.pick([true, false])];
  const layer = new ft.nn.Linear(2, 2, { device });
  const outer = {
    ...{ count: 0, gain: 1.5, log: [], moments: new Map(), data: Float32Array.of(1, 2, 3, 4) },
    ...{ carried: sample(SHAPE), layer, dropout: new ft.nn.Dropout(0.5) },
    optimizer: new ft.optim.SGD([layer.weight], { lr: 0.1, momentum: 0.5 }),
  };
  const call = wrap((x, state = outer) => {
    const values = [x];
    for (const { statement, back, n } of program)
      values.push(statement(values.at(-1), values[back % values.length], state, n));
    const loss = values.at(-1).mul(x).sum();
    ending(loss, state);
    return loss;
  });
  const seen = Array.from({ length: CALLS }, () => {
    const x = sample(SHAPE, { requiresGrad: true });
    const loss = isPassed ? call(x, outer) : call(x);
    if (ending === ENDINGS[0]) loss.backward();
    random.pick(BETWEEN)(outer, sample);
    return [loss, x.grad, layer.parameters().map(({ grad }) => grad?.clone())];
  });
  const { count, gain, log, moments, data, carried, dropout, optimizer } = outer;
  const plain = [count, gain, [...data], dropout.training, optimizer.lr, ft.getRngState()];
  return [seen, plain, log, [...moments], carried, layer.parameters()];
}

onEachDevice('random programs with JavaScript state', (device) => {
  deterministically();

  for (const [title, statements] of Object.entries({
    'in one graph': STATEMENTS,
    'across breaks': [...STATEMENTS, ...BREAKS, ...BREAKS],
  })) {
    it(`give eager mode's results, gradients and state ${title}`, () => {
      for (let seed = 1; seed <= 60; seed++) {
        const label = `seed ${seed}`;
        warningsOf(() => assertLikeEager((wrap) => observe(seed, statements, device, wrap), label));
      }
    });
  }
});
