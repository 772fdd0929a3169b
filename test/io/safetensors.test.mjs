import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { createCipheriv } from 'node:crypto';
import fs from 'node:fs';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { failure } from '../support/errors.mjs';
import { fixture, fixturePath } from '../support/fixtures.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { inChild } from '../support/process.mjs';
import { contentsOf, entry, fileWith } from './support.mjs';

const DTYPES = ['float32', 'float16', 'bfloat16', 'int32', 'bool'];
const FROM_PYTHON = fixturePath('safetensors/dtypes.safetensors');
const numberOf = (text) => Number(text.replace('inf', 'Infinity'));

function loadedDtype(name) {
  if (name.includes('int')) return 'int32';
  return name.includes('float8') ? 'bfloat16' : name.replace('torch.', '').replace('64', '32');
}

/** What `contentsOf` should give for tensors that make-safetensors.py has summarised. */
function expectedFrom(summaries) {
  const held = (dtype, value) => (dtype === 'torch.float64' ? Math.fround(value) : value);
  return Object.fromEntries(
    Object.entries(summaries).map(([name, { dtype, shape, values }]) => [
      name,
      [loadedDtype(dtype), shape, values.map((text) => held(dtype, numberOf(text)))],
    ]),
  );
}

onEachDevice('safetensors', (device) => {
  const at = scratchFolder();

  it('loads each type that the Python library wrote', async () => {
    const state = await ft.load(FROM_PYTHON, { device });
    assert.deepEqual(contentsOf(state), expectedFrom(fixture('safetensors/dtypes')));
    assert.ok(Object.values(state).every((tensor) => tensor.device === device));
  });

  it('writes what the Python library reads', async function () {
    const python = process.env.FLASHTRACE_PYTHON;
    if (!python) this.skip();
    const state = await ft.load(FROM_PYTHON, { device });
    await ft.save(at('ours'), state);
    const read = execFileSync(python, [fixturePath('make-safetensors.py'), at('ours')]);
    assert.deepEqual(expectedFrom(JSON.parse(read)), contentsOf(state));
  });

  it('writes the bytes that the format asks for, each tensor aligned', async () => {
    const [b, w] = [ft.tensor([true], { device }), ft.tensor([1, -2], { device })];
    await ft.save(at('file'), { b, w }, { metadata: { by: 'me' } });
    const sum = (bytes) => {
      const gmac = createCipheriv('aes-128-gcm', Buffer.alloc(16), Buffer.alloc(12));
      gmac.setAAD(Buffer.from(bytes)).final();
      return gmac.getAuthTag().toString('hex', 0, 8);
    };
    const ofTensors = ['01', '0000803f000000c0']
      .map((hex) => sum(Buffer.from(hex, 'hex')))
      .join('');
    const ofHeader = sum(
      `[[["by","me"],["flashtrace.checksum.gmac.tensors","${ofTensors}"]],[["b","BOOL",[1]],["w","F32",[2]]]]`,
    );
    const header = {
      __metadata__: {
        by: 'me',
        'flashtrace.checksum.gmac.tensors': ofTensors,
        'flashtrace.checksum.gmac.header': ofHeader,
      },
      w: entry('F32', [2], 0, 8),
      b: entry('BOOL', [1], 8, 9),
    };
    const text = JSON.stringify(header);
    const expected = fileWith(
      text.padEnd(Math.ceil(text.length / 8) * 8),
      Buffer.from('0000803f000000c001', 'hex'),
    );
    assert.deepEqual(fs.readFileSync(at('file')), expected);
  });

  it('casts only floating tensors, and reads only headers for the meta device', async () => {
    const { float64, int8 } = await ft.load(FROM_PYTHON, { device, dtype: 'bfloat16' });
    assert.deepEqual(
      [float64.dtype, float64.dataSync()[1], int8.dtype],
      ['bfloat16', -2.5, 'int32'],
    );
    const { float16 } = await ft.load(FROM_PYTHON, { device: 'meta' });
    assert.deepEqual([float16.device, float16.shape], ['meta', [2, 3]]);
  });

  it('gives back what was saved, whole or sharded, whatever the names and strides', async () => {
    ft.manualSeed(1);
    const tensors = fc
      .tuple(fc.array(fc.nat(4), { maxLength: 3 }), fc.constantFrom(...DTYPES), fc.nat(2))
      .map(([shape, dtype, layout]) => {
        const both = ft.randint(0, 99, [2, ...shape], { device }).to(dtype);
        return [
          both.select(0, 1),
          both.transpose(0, -1),
          both.unsqueeze(0).expand([2, ...both.shape]),
        ][layout];
      });
    const names = fc.oneof(
      fc.fullUnicodeString(),
      fc.constantFrom('__proto__', 'constructor', '0'),
    );
    const states = fc.array(fc.tuple(names, tensors), { maxLength: 5 }).map(Object.fromEntries);
    await fc.assert(
      fc.asyncProperty(states, fc.option(fc.integer({ min: 1, max: 99 })), async (state, limit) => {
        const path = at(limit ? 'model.safetensors.index.json' : 'whole');
        await ft.save(path, state, { maxShardBytes: limit ?? undefined });
        assert.deepEqual(contentsOf(await ft.load(path, { device })), contentsOf(state));
      }),
      { seed: 1, numRuns: 40 },
    );
  });

  it('keeps a tensor in order over many chunks, converted or not', async () => {
    const count = 5_000_001;
    const wide = new BigInt64Array(count).map((_, i) => BigInt(i));
    fs.writeFileSync(
      at('wide'),
      fileWith({ x: entry('I64', [count], 0, 8 * count) }, Buffer.from(wide.buffer)),
    );
    await ft.save(at('narrow'), await ft.load(at('wide'), { device }));
    const { x } = await ft.load(at('narrow'), { device });
    assert.equal(x.ne(ft.arange(count, { device })).to('int32').sum().item(), 0);
  });

  it('saves a tensor that is disposed of meanwhile, and then frees it', async () => {
    const x = ft.ones([1 << 20], { device });
    const saving = ft.save(at('file'), { x });
    x.dispose();
    const before = ft.memoryStats(device).allocatedBytes;
    await saving;
    assert.ok(ft.memoryStats(device).allocatedBytes <= before - (4 << 20));
    assert.equal((await ft.load(at('file'))).x.sum().item(), 1 << 20);
  });

  for (const name of ['file', 'file.json']) {
    it(`leaves ${name} as it was when a tensor changes during the save`, async () => {
      const state = { a: ft.ones([4], { device }), b: ft.ones([4], { device }) };
      const options = { maxShardBytes: name === 'file' ? undefined : 16 };
      await ft.save(at(name), state, options);
      const [files, before] = [fs.readdirSync(at()), contentsOf(state)];
      state.a.fill_(2);
      const saving = ft.save(at(name), state, options);
      ft.compile(() => void state.b.add_(1))();
      await assert.rejects(saving, failure('INVALID_ARGUMENT', /'b' changed while.*Await save/));
      assert.deepEqual(fs.readdirSync(at()), files);
      assert.deepEqual(contentsOf(await ft.load(at(name))), before);
    });
  }
});

describe('safetensors files', () => {
  const at = scratchFolder();
  const pair = () => ({ a: ft.ones([4]), b: ft.zeros([4]) });

  it('are read past 4 GiB, without reading what is left out', async () => {
    const gap = 5 * 2 ** 30;
    const header = fileWith({
      gap: entry('U8', [gap], 0, gap),
      x: entry('I32', [1], gap, gap + 4),
    });
    fs.writeFileSync(at('large'), header);
    fs.truncateSync(at('large'), header.length + gap);
    fs.appendFileSync(at('large'), Int32Array.of(42));
    const state = await ft.load(at('large'), { filter: (name) => name !== 'gap' });
    assert.deepEqual(contentsOf(state), { x: ['int32', [1], [42]] });
  });

  it('stream a tensor of more than 4 GiB both ways', function () {
    if (!process.env.FLASHTRACE_LARGE_FILES) this.skip();
    const [last, peakKib] = inChild(
      async (ft, path) => {
        const x = ft.zeros([2 ** 30 + 8]);
        x.narrow(0, 2 ** 30, 8)
          .fill_(3)
          .dispose();
        await ft.save(path, { x });
        x.dispose();
        const loaded = await ft.load(path);
        return [loaded.x.narrow(0, 2 ** 30 - 1, 2).toArray(), process.resourceUsage().maxRSS];
      },
      [at('large')],
    );
    assert.deepEqual(last, [0, 3]);
    assert.ok(peakKib < 4.5 * 2 ** 20, `${peakKib} KiB`);
  });

  for (const [name, pattern] of [
    ['wide', /'wide' of type I64 that holds 1099511627776, which does not fit int32/],
    ['huge', /'huge' of type F64 that holds 1e\+300, which does not fit float32/],
    ['complex', /'complex' of type 'C64', and only .* load/],
    ['deep', /'deep' of shape .* past 8 dims/],
  ]) {
    it(`name the tensor "${name}", which cannot load, and give the rest`, async () => {
      const only = (...names) =>
        ft.load(fixturePath('safetensors/unloadable.safetensors'), {
          filter: (key) => names.includes(key),
        });
      await assert.rejects(only('fine', name), failure('BAD_FILE', pattern));
      assert.deepEqual(Object.keys(await only('fine')), ['fine']);
    });
  }

  it("are sharded in Hugging Face's layout, and replaced as one", async () => {
    const index = at('model.safetensors.index.json');
    await ft.save(index, pair(), { maxShardBytes: 16 });
    assert.deepEqual(JSON.parse(fs.readFileSync(index)), {
      metadata: { total_size: 32 },
      weight_map: { a: 'model-00001-of-00002.safetensors', b: 'model-00002-of-00002.safetensors' },
    });
    const next = { ...pair(), a: ft.full([4], 5) };
    await ft.save(index, next, { maxShardBytes: 16 });
    assert.equal(fs.readdirSync(at()).length, 3);
    assert.deepEqual(contentsOf(await ft.load(at())), contentsOf(next));
  });

  it('name what is wrong with an index', async () => {
    await ft.save(at('shard'), pair());
    for (const [index, pattern] of [
      [{ weight_map: { c: 'shard' } }, /shard lacks the tensor 'c'/],
      [{ weight_map: { a: 'absent' } }, /absent cannot be read \(ENOENT/],
      [{ weight_map: { a: '../shard' } }, /not a file beside it/],
      [{ model_type: 'llama' }, /needs a weight_map/],
    ]) {
      fs.writeFileSync(at('index.json'), JSON.stringify(index));
      await assert.rejects(ft.load(at('index.json')), failure('BAD_FILE', pattern));
    }
    await assert.rejects(ft.save(at('index.json'), pair()), failure('BAD_FILE', /not an index/));
    fs.writeFileSync(at('index.json'), '\uFEFF{\r\n"weight_map": { "a": "shard" }\r\n}');
    assert.deepEqual(Object.keys(await ft.load(at('index.json'))), ['a']);
  });

  it('are written through a link, and keep their permissions', async () => {
    fs.writeFileSync(at('real'), '', { mode: 0o600 });
    fs.symlinkSync(at('real'), at('link'));
    await ft.save(at('link'), pair());
    assert.deepEqual(contentsOf(await ft.load(at('real'))), contentsOf(pair()));
    assert.equal(fs.statSync(at('real')).mode & 0o777, 0o600);
  });

  it('refuse bad arguments and paths by name', async () => {
    for (const [attempt, code, pattern] of [
      [() => ft.save(pair(), at('file')), 'INVALID_ARGUMENT', /path must be a file's path/],
      [() => ft.save(at('file'), new ft.nn.Linear(1, 1)), 'INVALID_ARGUMENT', /stateDict/],
      [() => ft.save(at('file'), { x: 1 }), 'INVALID_ARGUMENT', /x must be a tensor/],
      [() => ft.save(at('file'), { __metadata__: ft.ones([]) }), 'INVALID_ARGUMENT', /each name/],
      [
        () => ft.save(at('file'), { x: ft.ones([], { device: 'meta' }) }),
        'DEVICE_MISMATCH',
        /x must/,
      ],
      [() => ft.save(at('file'), {}, { metadata: { n: 1 } }), 'INVALID_ARGUMENT', /of strings/],
      [
        () => ft.save(at('file'), {}, { metadata: { n: ' '.repeat(2 ** 24) } }),
        'INVALID_ARGUMENT',
        /at most/,
      ],
      [() => ft.save(at('file'), {}, { maxShardBytes: 9 }), 'INVALID_ARGUMENT', /an index/],
      [() => ft.save(at('no', 'file'), {}), 'BAD_FILE', /file cannot be written \(ENOENT/],
      [() => ft.save(at(), {}), 'BAD_FILE', /not a regular file/],
      [() => ft.load(at('file')), 'BAD_FILE', /file cannot be read \(ENOENT/],
      [() => ft.load(at()), 'BAD_FILE', /a folder with neither/],
      [() => ft.load(FROM_PYTHON, { dtype: 'int32' }), 'INVALID_ARGUMENT', /dtype must be/],
    ])
      await assert.rejects(attempt, failure(code, pattern));
    assert.deepEqual(fs.readdirSync(at()), []);
  });
});
