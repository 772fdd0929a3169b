// Whatever the arguments, a public call gives a result or a FlashtraceError.
import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { EXAMPLES, examplesOf, tensorsIn } from '../support/examples.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { DTYPES } from '../support/numbers.mjs';
import { seeded } from '../../selftest/random.mjs';

const ROUNDS = Number(process.env.FLASHTRACE_FUZZ_ROUNDS ?? 150);

const OPTIONS =
  `dtype device requiresGrad shape keepdim dim p training weight bias eps reduction ignoreIndex
  retainGraph gradOutputs positions interleaved layout replacement lr betas momentum weightDecay strict
  assign a b std gain causal window scale fullgraph persistent seed offsets isCausal`.split(/\s+/);

/** Values of every kind. Sizes are small, or too large for any memory, so nothing takes long. */
function arbitrary(random, device) {
  const size = () => random.pick([0, 1, 1, 2, 2, 2, 3, 8]);
  const shape = () => Array.from({ length: random.pick([0, 1, 1, 2, 2, 3, 4]) }, size);
  const number = () =>
    random.pick([
      0,
      0,
      1,
      1,
      -1,
      -1,
      2,
      3,
      -2,
      0.5,
      -0,
      NaN,
      Infinity,
      2 ** 45,
      -(2 ** 31),
      2 ** 53,
      1e300,
    ]);
  const tensor = () => {
    const dtype = random.pick([...DTYPES, 'float32', 'float32', 'int32', 'uint8']);
    const requiresGrad = dtype.includes('float') && random.next() < 0.3;
    const kind = random.int(0, 20);
    const sizes =
      kind === 0
        ? random.pick([
            [2 ** 45, 0],
            [0, 2 ** 45],
            [2 ** 45, 0, 2],
          ])
        : shape();
    const made = ft.ones(sizes, { dtype, requiresGrad, device: kind === 1 ? 'meta' : device });
    if (kind === 2) made.dispose();
    if (kind === 3) return made.expand([2, ...sizes]);
    return kind === 4 && made.ndim > 1 ? made.transpose(0, -1) : made;
  };
  const word = () =>
    random.pick([
      ...DTYPES,
      device,
      'cpu',
      'meta',
      'cuda:9999',
      'hip',
      'none',
      'bhsd',
      '',
      '1',
      '__proto__',
    ]);
  const oddity = () => {
    const cycle = [];
    cycle.push(cycle);
    return random.pick([
      undefined,
      null,
      true,
      false,
      1n,
      Symbol('odd'),
      () => 1,
      async () => 1,
      cycle,
      new Array(2),
      Object.create(null),
      new Map(),
      new Set([1]),
      new Date(0),
      new Float32Array(2),
      new DataView(new ArrayBuffer(2)),
      Promise.resolve(),
      { length: 2 },
      new ft.nn.ReLU(),
    ]);
  };
  const list = (item) => () => Array.from({ length: random.int(0, 4) }, item);
  const simple = () => random.pick([tensor, number, shape, word, oddity, () => true])();
  const options = () =>
    Object.fromEntries(list(() => [random.pick(OPTIONS), simple()])().slice(0, 2));
  const any = () =>
    random.pick([
      tensor,
      tensor,
      tensor,
      tensor,
      number,
      number,
      number,
      shape,
      word,
      oddity,
      options,
      list(tensor),
      list(number),
      list(simple),
    ])();
  return { tensor, any, args: () => Array.from({ length: random.int(0, 5) }, any) };
}

const isClass = (value) => String(value).startsWith('class');
const methodsOf = (object) =>
  Object.entries(Object.getOwnPropertyDescriptors(object))
    .filter(([name, { value }]) => typeof value === 'function' && name !== 'constructor')
    .map(([name]) => name);

/** Methods that lib/ marks as internal, which the types do not show. */
const INTERNAL = [
  'point',
  'peekGrad',
  'replaceGrad',
  'storeGrad',
  'source',
  'setOrigin',
  'expectUsable',
  'summary',
];

onEachDevice('arbitrary arguments', (device) => {
  // Any word can be a path to save to.
  const [pathOf, home] = [scratchFolder(), process.cwd()];
  beforeEach(() => process.chdir(pathOf()));
  afterEach(() => process.chdir(home));
  let state;
  before(() => (state = ft.getRngState()));
  after(() => {
    ft.setDeterministic(false);
    ft.setRngState(state);
  });

  /** `prepare` gives a call's arguments, and the call. What succeeds is also printed and differentiated. */
  async function fuzz(names, prepare) {
    const strays = new Map();
    const attempt = async (name, args, call) => {
      try {
        return await call();
      } catch (error) {
        if (error instanceof ft.FlashtraceError && error.code !== 'DEVICE_ERROR') return undefined;
        strays.set(
          `${name}: ${error.message}`,
          inspect(args, { breakLength: Infinity, brief: true }),
        );
        return undefined;
      }
    };
    for (const [seed, name] of names.entries()) {
      const random = seeded(seed);
      const values = arbitrary(random, device);
      for (let round = 0; round < ROUNDS; round++) {
        const [args, call] = prepare(name, values, random);
        const result = await attempt(name, args, () => call(...args));
        for (const tensor of [result].flat().slice(0, 2)) {
          if (!(tensor instanceof ft.Tensor)) continue;
          await attempt(
            `after ${name}`,
            args,
            () => tensor.requiresGrad && tensor.sum().backward(),
          );
        }
      }
      await attempt(name, [], () => ft.synchronize());
    }
    assert.deepEqual([...strays], []);
    assert.equal(ft.ones([2], { device }).sum().item(), 2);
  }

  it('to functions and constructors', () => {
    const members = { ...ft, ...ft.nn, ...ft.nn.init, ...ft.optim };
    const names = Object.keys(members).filter(
      (name) => typeof members[name] === 'function' && name !== 'FlashtraceError',
    );
    return fuzz(names, (name, { args }) => [
      args(),
      (...given) =>
        isClass(members[name]) ? new members[name](...given) : members[name](...given),
    ]);
  });

  it("to tensors' methods", () => {
    const names = methodsOf(ft.Tensor.prototype).filter((name) => !INTERNAL.includes(name));
    return fuzz(names, (name, { tensor, args }) => [
      [tensor(), ...args().slice(0, 3)],
      (self, ...given) => self[name](...given),
    ]);
  });

  it('to the methods of modules, optimizers and compiled functions', () => {
    const placement = { device };
    const optimizer = () => new ft.optim.Adam(new ft.nn.Linear(2, 2, placement).parameters());
    const calls = {
      ...Object.fromEntries(
        methodsOf(ft.nn.Module.prototype).map((name) => [
          name,
          (...given) => new ft.nn.Linear(2, 2, placement)[name](...given),
        ]),
      ),
      ...Object.fromEntries(
        ['Linear', 'Embedding', 'MultiheadAttention'].map((name) => [
          name,
          (...given) => new ft.nn[name](8, 1, placement).forward(...given),
        ]),
      ),
      LayerNorm: (...given) => new ft.nn.LayerNorm(2, placement).forward(...given),
      optimizerState: (given) =>
        optimizer().loadStateDict({ ...optimizer().stateDict(), '1.expAvg': given }),
      lr: (given) => void (optimizer().lr = given),
      setGrad: (given) => void (ft.ones([2], placement).grad = given),
      setRequiresGrad: (given) => void (ft.ones([2], placement).requiresGrad = given),
      compiled: ft.compile((...given) =>
        given.map((value) => (value instanceof ft.Tensor ? value.mul(2) : value)),
      ),
    };
    return fuzz(Object.keys(calls), (name, { args }) => [args(), calls[name]]);
  });

  it('to registered ops, in place of one or all of the right ones', () => {
    return fuzz(Object.keys(ft.ops), (name, { any, args, tensor }, random) => {
      if (!(name in EXAMPLES) || random.next() < 0.2) return [args(), ft.ops[name]];
      const example = random.pick(examplesOf(name, device));
      const key = random.pick(Object.keys(ft.ops[name].schema));
      const isTensor = tensorsIn(example[key]).length > 0 && random.next() < 0.7;
      const wrong = !isTensor ? any() : Array.isArray(example[key]) ? [tensor()] : tensor();
      return [[{ ...example, [key]: wrong }], ft.ops[name]];
    });
  });
});
