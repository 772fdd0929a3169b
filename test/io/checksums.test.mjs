import assert from 'node:assert/strict';
import fs from 'node:fs';
import * as ft from 'flashtrace';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { contentsOf } from './support.mjs';

function flip(path, position, bit) {
  const bytes = fs.readFileSync(path);
  bytes[(position + bytes.length) % bytes.length] ^= 1 << bit;
  fs.writeFileSync(path, bytes);
}

describe('checksums', () => {
  const at = scratchFolder();
  const pair = () => ({ a: ft.ones([2]), b: ft.ones([2]) });

  it('catch a flipped bit in any byte of a checkpoint', async () => {
    const model = { w: ft.ones([2, 1]), n: ft.arange(1) };
    await ft.saveCheckpoint(at('file'), { model }, { data: { step: 10 } });
    for (let position = 0; position < fs.statSync(at('file')).size; position++) {
      flip(at('file'), position, position % 8);
      await assert.rejects(ft.readCheckpoint(at('file')), failure('BAD_FILE', /./), `${position}`);
      flip(at('file'), position, position % 8);
    }
    assert.deepEqual(
      contentsOf((await ft.readCheckpoint(at('file'))).states.model),
      contentsOf(model),
    );
  });

  it('name the damaged tensor, in a file or a shard, and leave the rest readable', async () => {
    for (const [path, file, options] of [
      [at('whole'), at('whole')],
      [at('m.json'), at('m-00002-of-00002.safetensors'), { maxShardBytes: 8 }],
    ]) {
      await ft.save(path, pair(), options);
      flip(file, -1, 7);
      await assert.rejects(ft.load(path), failure('BAD_FILE', /tensor 'b' does not match/));
      assert.deepEqual(Object.keys(await ft.load(path, { filter: (name) => name === 'a' })), ['a']);
      assert.deepEqual((await ft.load(path, { verify: false })).b.toArray(), [1, -1]);
    }
  });
});
