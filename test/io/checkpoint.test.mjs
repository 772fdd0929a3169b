import assert from 'node:assert/strict';
import { once } from 'node:events';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { failure } from '../support/errors.mjs';
import { fixturePath } from '../support/fixtures.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { contentsOf } from './support.mjs';

const snapshot = (parts) => [
  ft.getRngState(),
  ...Object.values(parts).map((part) => contentsOf(part.stateDict())),
];

function training(
  seed,
  { device = 'cpu', dtype = 'float32', width = 8, Optimizer = ft.optim.AdamW, options } = {},
) {
  ft.manualSeed(seed);
  const layer = () => new ft.nn.Linear(width, width, { device, dtype });
  const model = new ft.nn.Sequential(layer(), new ft.nn.Dropout(0.2), layer());
  const optimizer = new Optimizer(model.parameters(), { lr: 0.01 * seed, ...options });
  const scaler = new ft.optim.GradScaler({ growthInterval: 2 });
  const step = ft.compile(() => {
    const x = ft.randn([2, 4, 1, width], { device, dtype });
    const y = model.forward(x);
    optimizer.zeroGrad();
    scaler.scale(ft.mseLoss(ft.attention(y, y, y, { causal: true }), x)).backward();
    scaler.step(optimizer);
    scaler.update();
  });
  const run = (steps) => Array.from({ length: steps }, () => step());
  return { parts: { model, optimizer, scaler }, run };
}

onEachDevice('a training checkpoint', (device) => {
  const at = scratchFolder();
  before(() => ft.setDeterministic(true));
  after(() => ft.setDeterministic(false));

  for (const [title, config] of [
    ['AdamW', {}],
    ['AdamW with master weights', { dtype: 'bfloat16' }],
    ['SGD with momentum', { Optimizer: ft.optim.SGD, options: { momentum: 0.9 } }],
  ]) {
    it(`resumes ${title} bit for bit, in a step that has been compiled already`, async () => {
      const unbroken = training(1, { device, ...config });
      unbroken.run(3);
      await ft.saveCheckpoint(at('file'), unbroken.parts, { data: { step: 3, order: [2, 0, 1] } });
      unbroken.run(4);
      const expected = snapshot(unbroken.parts);

      const resumed = training(2, { device, ...config });
      resumed.run(1);
      const { data } = await ft.loadCheckpoint(at('file'), resumed.parts);
      assert.deepEqual(data, { step: 3, order: [2, 0, 1] });
      resumed.run(4);
      assert.deepEqual(snapshot(resumed.parts), expected);
    });
  }

  it('opens from format 1', async () => {
    const path = fixturePath('checkpoints/v1.safetensors');
    const model = new ft.nn.Linear(2, 1, { device, dtype: 'bfloat16' });
    const optimizer = new ft.optim.AdamW(model.parameters());
    const scaler = new ft.optim.GradScaler();
    assert.deepEqual(await ft.loadCheckpoint(path, { model, optimizer, scaler }), {
      data: { step: 1 },
    });
    // One step of Adam, with lr 0.25 and no eps or decay, from weights [1, 2] and gradients [4, -8].
    assert.deepEqual(model.weight.toArray(), [[0.75, 2.25]]);
    const state = optimizer.stateDict();
    assert.deepEqual(
      ['lr', '0.step', '0.expAvg', '0.expAvgSq', '0.masterWeight'].map((name) =>
        state[name].toArray(),
      ),
      [0.25, 1, [[2, -4]], [[4, 16]], [[0.75, 2.25]]],
    );
    assert.equal(scaler.getScale(), 128);
    assert.deepEqual([ft.getRngState().seed, ft.getRngState().offsets.cpu], [7, 2]);
    assert.equal((await ft.readCheckpoint(path)).version, 1);
  });

  it('opens from format 2', async () => {
    const path = fixturePath('checkpoints/v2.safetensors');
    const model = new (class extends ft.nn.Module {
      b = new ft.nn.Parameter(ft.zeros([1], { device }));
      a = new ft.nn.Parameter(ft.zeros([1], { device }));
    })();
    const optimizer = new ft.optim.SGD(model.parameters(), { momentum: 0.5 });
    assert.deepEqual(await ft.loadCheckpoint(path, { model, optimizer }), { data: { step: 1 } });
    // From a = 1 and b = 2, with lr 0.25: a step on gradients of 4 and -8, and then 1 and 2 pending.
    assert.deepEqual([model.a.item(), model.b.item()], [0, 4]);
    optimizer.step();
    assert.deepEqual([model.a.item(), model.b.item()], [-0.75, 4.5]);
    assert.deepEqual([ft.getRngState().seed, (await ft.readCheckpoint(path)).version], [7, 2]);
  });

  it('resumes amid an accumulation, and stores no gradient that a step has used', async () => {
    const make = () => {
      const { model, optimizer } = training(1, { device }).parts;
      const add = (x) =>
        model
          .forward(ft.full([1, 8], x, { device }))
          .sum()
          .backward();
      return { parts: { model, optimizer }, add, optimizer };
    };
    const [unbroken, resumed] = [make(), make()];
    unbroken.add(1);
    await ft.saveCheckpoint(at('amid'), unbroken.parts);
    const finish = ({ add, optimizer, parts }) => (add(2), optimizer.step(), snapshot(parts));
    const expected = finish(unbroken);
    resumed.add(5);
    await ft.loadCheckpoint(at('amid'), resumed.parts);
    assert.deepEqual(finish(resumed), expected);

    await ft.saveCheckpoint(at('after'), unbroken.parts);
    await ft.loadCheckpoint(at('after'), resumed.parts);
    assert.ok(resumed.optimizer.parameters.every(({ grad }) => grad === null));
  });

  it('puts every part back when one throws', async () => {
    const own = (value) => ({
      value: ft.full([2], value, { device }),
      stateDict() {
        return { value: this.value };
      },
      loadStateDict({ value }) {
        this.value = value.to(device);
      },
    });
    const saved = training(1, { device });
    saved.run(1);
    await ft.saveCheckpoint(at('file'), { ...saved.parts, own: own(1), faulty: own(1) });
    const { parts, run } = training(2, { device });
    run(2);
    const faulty = own(2);
    faulty.loadStateDict = ({ value }) => {
      if (faulty.value.copy_(value).sum().item() === 2) throw new RangeError('not this one');
    };
    const all = { ...parts, own: own(2), faulty };
    const before = snapshot(all);
    await assert.rejects(ft.loadCheckpoint(at('file'), all), RangeError);
    assert.deepEqual([snapshot(all), parts.optimizer.lr], [before, 0.02]);
    await ft.loadCheckpoint(at('file'), { own: all.own });
    assert.deepEqual(all.own.value.toArray(), [1, 1]);
  });
});

describe('a training checkpoint', () => {
  const at = scratchFolder();

  it('takes plain state dicts, gives them back unapplied, and is an ordinary safetensors file', async () => {
    const model = { 'a.b': ft.tensor([1, 2]) };
    const saved = ft.getRngState();
    await ft.saveCheckpoint(at('file'), { model, none: {} });
    ft.manualSeed(99);
    const { states, ...rest } = await ft.readCheckpoint(at('file'));
    assert.deepEqual(rest, { version: 2, rngState: saved, data: null });
    assert.deepEqual([contentsOf(states.model), states.none], [contentsOf(model), {}]);
    assert.equal(ft.getRngState().seed, 99);
    assert.deepEqual(Object.keys(await ft.load(at('file'))), ['model.a.b']);
  });

  it('opens from format 1 for a model with layers that the format left out', async () => {
    const { Linear, Module } = ft.nn;
    const model = Object.assign(new (class extends Module {})(), {
      extra: new Set([new Linear(1, 1, { bias: false })]),
      weight: new Linear(2, 1, { dtype: 'bfloat16' }).weight,
      bias: new Linear(2, 1, { dtype: 'bfloat16' }).bias,
    });
    const [{ weight }] = model.extra;
    const before = weight.item();
    const optimizer = new ft.optim.AdamW([weight, model.weight, model.bias]);
    const warned = once(process, 'warning');
    await ft.loadCheckpoint(fixturePath('checkpoints/v1.safetensors'), { model, optimizer });
    assert.match((await warned)[0].message, /such as extra\.0\.weight/);
    const state = optimizer.stateDict();
    assert.deepEqual(
      [weight.item(), model.weight.toArray(), state['0.step'].item(), state['1.expAvg'].toArray()],
      [before, [[0.75, 2.25]], 0, [[2, -4]]],
    );
  });

  it("refuses a module's private layer that the optimizer has, unless a part holds it", async () => {
    const head = new ft.nn.Linear(1, 1);
    const model = new (class extends ft.nn.Module {
      first = new ft.nn.Linear(1, 1);
      forward(x) {
        return head.forward(this.first.forward(x));
      }
    })();
    const optimizer = new ft.optim.SGD([...model.parameters(), ...head.parameters()]);
    model
      .forward(ft.ones([1, 1]))
      .sum()
      .backward();
    optimizer.step();
    await assert.rejects(
      ft.saveCheckpoint(at('file'), { model, optimizer }),
      failure('INVALID_ARGUMENT', /saveCheckpoint: the Linear/),
    );
    await ft.saveCheckpoint(at('file'), { model, optimizer, head });
  });

  it('repeats no random draw of a run that was on another device', async () => {
    const model = new ft.nn.Linear(1, 1, { bias: false });
    for (const [devices, expected] of [
      [['cuda:0'], 50],
      [['cpu'], 3],
    ]) {
      const manifest = {
        parts: ['model'],
        devices,
        rng: { seed: 1, offsets: { cpu: 3, 'cuda:0': 50 } },
      };
      const metadata = {
        'flashtrace.checkpoint': '2',
        'flashtrace.manifest': JSON.stringify(manifest),
      };
      await ft.save(at('file'), { 'model.weight': model.weight }, { metadata });
      await ft.loadCheckpoint(at('file'), { model });
      assert.equal(ft.getRngState().offsets.cpu, expected);
    }
  });

  it('restores only the parts that are asked for', async () => {
    const [saved, other] = [training(1).parts, training(2).parts];
    await ft.saveCheckpoint(at('file'), saved);
    await ft.loadCheckpoint(at('file'), { model: other.model });
    assert.deepEqual(contentsOf(other.model.stateDict()), contentsOf(saved.model.stateDict()));
    assert.equal(other.optimizer.lr, 0.02);
  });

  it('changes nothing unless every part fits', async () => {
    await ft.saveCheckpoint(at('file'), training(1).parts);
    const { model } = training(2).parts;
    for (const [extra, code, pattern] of [
      [
        { optimizer: training(2, { width: 4 }).parts.optimizer },
        'SHAPE_MISMATCH',
        /parts\.optimizer.*0\.expAvg/,
      ],
      [
        { optimizer: new ft.optim.SGD(model.parameters()) },
        'INVALID_ARGUMENT',
        /parts\.optimizer.*unexpectedKeys/,
      ],
      [{ ema: model }, 'INVALID_ARGUMENT', /has \(model, optimizer, scaler\), but got 'ema'/],
    ]) {
      const before = snapshot({ model });
      await assert.rejects(
        ft.loadCheckpoint(at('file'), { model, ...extra }),
        failure(code, pattern),
      );
      assert.deepEqual(snapshot({ model }), before);
    }
  });

  it('is told from weights, from a later format and from a damaged one', async () => {
    const marked = (manifest) => ({
      'flashtrace.checkpoint': '1',
      'flashtrace.manifest': JSON.stringify(manifest),
    });
    for (const [metadata, pattern] of [
      [{}, /not a training checkpoint\. Read it with load/],
      [{ 'flashtrace.checkpoint': '3' }, /format '3'.*Update flashtrace/],
      [{ 'flashtrace.checkpoint': '1' }, /a manifest that is not JSON/],
      [marked({ parts: ['model'], rng: {} }), /parts or rng is not valid/],
      [marked({ parts: [], rng: ft.getRngState() }), /'model\.x' that is in none/],
    ]) {
      await ft.save(at('file'), { 'model.x': ft.ones([]) }, { metadata });
      await assert.rejects(ft.readCheckpoint(at('file')), failure('BAD_FILE', pattern));
    }
  });

  it('refuses what would not come back as it went in', async () => {
    for (const data of [new Map(), { at: NaN }, { n: 1n }, Int32Array.of(1), { t: ft.ones([]) }])
      await assert.rejects(
        ft.saveCheckpoint(at('file'), {}, { data }),
        failure('INVALID_ARGUMENT', /data must be what JSON keeps/),
      );
    for (const [parts, pattern] of [
      [{ 'a.b': {} }, /no dot/],
      [{ step: 3 }, /parts\.step must be/],
      [new ft.nn.GELU(), /parts must be/],
    ])
      await assert.rejects(
        ft.saveCheckpoint(at('file'), parts),
        failure('INVALID_ARGUMENT', pattern),
      );
  });
});
