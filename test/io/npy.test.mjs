import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { failure } from '../support/errors.mjs';
import { fixture } from '../support/fixtures.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { assertSame } from '../support/numbers.mjs';

const { files, refused } = fixture('npy');
const bytesOf = (name) => Buffer.from(files[name]?.bytes ?? refused[name], 'base64');

onEachDevice("NumPy's files", (device) => {
  const pathOf = scratchFolder();

  it('load with their values', async () => {
    for (const [name, { values }] of Object.entries(files))
      assert.deepEqual((await ft.loadNpy(bytesOf(name), { device })).toArray(), values, name);
  });

  it('are written as NumPy writes them, from any strides', async () => {
    const path = pathOf('array.npy');
    for (const name of ['<f4', '<f2', '<i4', '|b1', 'scalar', 'vector', 'empty']) {
      const tensor = await ft.loadNpy(bytesOf(name), { device });
      await ft.saveNpy(path, ft.stack([tensor, tensor], -1).select(-1, 1));
      assert.deepEqual(readFileSync(path), bytesOf(name), name);
    }
    await ft.saveNpy(path, await ft.loadNpy(bytesOf('<f8'), { device, dtype: 'bfloat16' }));
    assertSame(await ft.loadNpy(path), await ft.loadNpy(bytesOf('<f4')));
  });
});

describe('a bad .npy file', () => {
  it('is refused, with the reason', async () => {
    const good = bytesOf('<f4');
    const edited = (from, to) => Buffer.from(good.toString('latin1').replace(from, to), 'latin1');
    for (const [bytes, pattern] of [
      [bytesOf('large'), /holds 1099511627776, which does not fit int32$/],
      [bytesOf('complex'), /dtype '<c8'/],
      [bytesOf('object'), /dtype '\|O'/],
      [bytesOf('structure'), /a structure/],
      [edited('(2, 3, 2)', '(9999999)'), /has 48 bytes of data/],
      [edited('(2, 3, 2)', '(2,-3, 2)'), /header that is not valid/],
      [Buffer.from('PK\x03\x04'), /npz/],
    ])
      await assert.rejects(ft.loadNpy(bytes), failure('BAD_FILE', pattern));
    for (let length = 0; length < good.length; length++)
      await assert.rejects(ft.loadNpy(good.subarray(0, length)), { code: 'BAD_FILE' });
    await assert.rejects(ft.load(good), failure('BAD_FILE', /loadNpy/));
  });
});

describe('a file', () => {
  const pathOf = scratchFolder();

  it('may be given by URL, or by its bytes', async () => {
    const [url, x] = [pathToFileURL(pathOf('a #1.safetensors')), ft.arange(3)];
    await ft.saveCheckpoint(url, { part: { x } }, { data: 7 });
    assert.equal((await ft.readCheckpoint(url)).data, 7);
    assert.equal((await ft.loadCheckpoint(url.href, {})).data, 7);
    await ft.save(url, { x });
    const bytes = readFileSync(url);
    const misaligned = Buffer.concat([Buffer.alloc(1), bytes]).subarray(1);
    for (const source of [url, url.href, misaligned, new Uint8Array(bytes).buffer])
      assertSame((await ft.load(source)).x, x);
    await assert.rejects(
      ft.load(bytes.subarray(0, -1)),
      failure('BAD_FILE', /buffer is truncated/),
    );
    await assert.rejects(ft.load(new URL('data:,')), failure('INVALID_ARGUMENT', /local file/));
  });
});
