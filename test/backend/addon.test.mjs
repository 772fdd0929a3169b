// The addon checks all that it is given, since a mistake in lib/ must not corrupt memory.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addonOf } from '../support/addon.mjs';
import { launchEveryElementwiseStep } from '../support/bodies.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { EXAMPLES, examplesOf, IN_FLOAT8 } from '../support/examples.mjs';
import { seeded } from '../../selftest/random.mjs';
import { wrongValues } from '../support/wrong-values.mjs';

const ODD_NUMBERS = [
  -1,
  0,
  1,
  2,
  3,
  4,
  5,
  7,
  8,
  9,
  64,
  0.5,
  NaN,
  Infinity,
  2 ** 31,
  2 ** 53,
  2 ** 64,
];
const BYTES = 256;

/** The CPU's addon reads these arguments and then refuses. A GPU's would hand them to its libraries. */
const FOR_THE_VENDOR = {
  compile: [[[{ name: 'a.cu', text: '' }]], 'sm_90'],
  loadKernels: [0, new Uint8Array(8), ['entry']],
};

/** The words of a launch of each kernel, as the ops write them. */
function recordLaunches(device) {
  const addon = addonOf(device);
  const examples = Object.keys({ ...EXAMPLES, ...IN_FLOAT8 }).flatMap((name) =>
    examplesOf(name, device).map((args) => [name, args]),
  );
  const q = ft.ones([1, 2, 2, 8], { device, dtype: 'float16', requiresGrad: true });
  const { launch } = addon;
  const launches = [];
  addon.launch = (ordinal, words, storages) => (
    launches.push(words),
    launch(ordinal, words, storages)
  );
  try {
    for (const [name, args] of examples) ft.ops[name](args);
    ft.attention(q, q, q).sum().backward();
    const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
    const tokens = q.select(0, 0);
    const probabilities = { returnAttnProbs: true, maxSeqlenQ: 2, maxSeqlenK: 2, dropoutP: 0.5 };
    ft.flashAttnVarlenFunc(tokens, tokens, tokens, ints([0, 2]), ints([0, 2]), probabilities)[0]
      .sum()
      .backward();
    const cache = ft.zeros([2, 2, 2, 8], { device, dtype: 'float16' });
    ft.flashAttnWithKvcache(q, cache, cache, {
      k: q,
      v: q,
      cacheSeqlens: 1,
      blockTable: ints([[1, 0]]),
    });
    ft.attention(cache, cache, cache, { keyIndices: ints([1, -1]).expand([2, 2, 2]) });
    const row = cache.narrow(0, 0, 1).clone();
    cache.scatter_(0, ints([1]).expand(row.shape), row);
    const table = ft.ones([2, 2], { device, requiresGrad: true });
    const scoreMod = (score, b, h, qIdx, kvIdx) => score.mul(table.at(h, qIdx.sub(kvIdx).abs()));
    const maskMod = (b, h, qIdx, kvIdx) => qIdx.add(h).ge(kvIdx.remainder(11));
    // On a GPU these name generated code, as `Generated` does.
    if (device === 'cpu') ft.attention(q, q, q, { scoreMod, maskMod }).sum().backward();
    if (device === 'cpu') launchEveryElementwiseStep();
  } finally {
    addon.launch = launch;
  }
  return launches;
}

/** The kernel of each launch in one call's words. */
function kernelsIn(words) {
  const kernels = [];
  for (let at = 0; at < words.length; at += 2 + words[at + 1]) kernels.push(words[at]);
  return kernels;
}

/** Whether `call` was refused, which it must be in the library's own terms. */
function refused(call) {
  try {
    call();
    return false;
  } catch (error) {
    assert.ok(error instanceof ft.FlashtraceError, error.stack);
    assert.notEqual(error.code, 'DEVICE_ERROR', error.message);
    return true;
  }
}

onEachDevice('the addon', (device) => {
  const owner = {};
  afterEach(() => refused(() => ft.synchronize(device)));

  it('runs or refuses launches with a word changed, and stays within their storages', () => {
    const addon = addonOf(device);
    // The first runs whatever code it is given, and the second needs NCCL. Only compiled functions
    // launch the others.
    const spared = ['Generated', 'Collective', 'FusedMatmul', 'FusedNorm'];
    if (device !== 'cpu') spared.push('ClassifyBlocks', 'Interpreted');
    if (!device.startsWith('cuda')) spared.push('StoreRow');
    const launches = recordLaunches(device).filter(
      (words) => !kernelsIn(words).includes(addon.kernels.indexOf('Generated')),
    );
    const eager = addon.kernels.filter((name) => !spared.includes(name));
    assert.equal(new Set(launches.flatMap(kernelsIn)).size, eager.length);
    // Each storage has a neighbour that no launch is given.
    const ids = Array.from({ length: 32 }, () => addon.allocate(0, owner, BYTES));
    for (const id of ids) addon.write(0, id, 0, new Uint8Array(BYTES));
    const storages = Float64Array.from(ids.filter((_, i) => i % 2));
    const random = seeded(1);
    const outcomes = Array.from({ length: 8000 }, () => {
      const words = random.pick(launches).slice();
      words[random.int(0, words.length)] = random.pick(ODD_NUMBERS);
      return refused(() => addon.launch(0, words, storages));
    });
    assert.equal(new Set(outcomes).size, 2);
    refused(() => addon.synchronize(0));
    ids.forEach((id, i) => {
      const bytes = new Uint8Array(BYTES);
      if (i % 2 === 0) addon.read(0, id, 0, bytes);
      assert.deepEqual(bytes, new Uint8Array(BYTES));
      addon.release(id);
    });
  });

  it('runs or refuses any arguments to any export', async () => {
    const addon = addonOf(device);
    const random = seeded(2);
    const wrong = wrongValues();
    const pending = [];
    let refusals = 0;
    for (const name of Object.keys(addon).filter((key) => typeof addon[key] === 'function')) {
      // With a function, this one would replace the collector for every later test.
      const callable = name === 'setCollector' ? [] : [() => 1];
      for (let round = 0; round < 300; round++) {
        const storage = addon.allocate(0, owner, 64);
        const program = addon.createProgram(0, owner, new Float64Array(), Float64Array.of(64, 0));
        // Only these two may be freed, since another number could name a tensor in use.
        const small = name.startsWith('release') || name === 'write' ? [0] : [0, 1, 64];
        const numbers = [
          ...small,
          storage,
          program,
          -1,
          0.5,
          NaN,
          Infinity,
          2 ** 53,
          2 ** 64,
        ].filter(
          (value) =>
            value !== (name === 'releaseProgram' ? storage : program) || name === 'runProgram',
        );
        const words = () =>
          Float64Array.from({ length: random.int(0, 5) }, () => random.pick(numbers));
        const any = () => random.pick([...numbers, ...callable, ...wrong, words()]);
        const plausible = {
          allocate: [0, owner, 64],
          release: [storage],
          releaseProgram: [program],
          read: [0, storage, 0, new Uint8Array(64)],
          write: [0, storage, 0, new Uint8Array(64)],
          readLater: [0, storage],
          launch: [0, words(), words()],
          createProgram: [0, owner, words(), words()],
          runProgram: [
            0,
            program,
            Float64Array.of(random.pick([0, storage]), random.pick(numbers)),
            [owner],
          ],
          ...(device === 'cpu' && FOR_THE_VENDOR),
        }[name] ?? [0, ...Array.from({ length: device === 'cpu' ? 5 : 0 }, any)];
        const args = plausible.map((value) => (random.next() < 0.4 ? any() : value));
        refusals += refused(() => pending.push(addon[name](...args)));
        addon.release(storage);
        addon.releaseProgram(program);
      }
    }
    await Promise.all(pending);
    addon.takeMarks(0);
    assert.ok(refusals > 1000);
    assert.equal(ft.ones([3], { device }).sum().item(), 3);
  });
});
