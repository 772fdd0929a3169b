import assert from 'node:assert/strict';
import { truncateSync, writeFileSync } from 'node:fs';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { entry, fileWith } from './support.mjs';

const FUZZ = { seed: 9, numRuns: Number(process.env.FLASHTRACE_FUZZ_ROUNDS ?? 400) };
const HEADER = {
  __metadata__: { a: 'b' },
  x: entry('F32', [2, 2], 0, 16),
  y: entry('I8', [4], 16, 20),
};
const DATA = Buffer.alloc(20, 1);
const GOOD = fileWith(HEADER, DATA);
const withY = (y) => fileWith({ ...HEADER, y }, DATA);

describe('a safetensors header', () => {
  const at = scratchFolder();

  function loading(bytes) {
    writeFileSync(at('file'), bytes);
    return ft.load(at('file'));
  }

  /** It may load, if it then holds no more than the file did. Any refusal must name the file. */
  async function survives(bytes) {
    const state = await loading(bytes).catch((error) => failure('BAD_FILE', /file /)(error) && {});
    assert.ok(
      Object.values(state).reduce((sum, t) => sum + t.dataSync().length, 0) <= bytes.length,
    );
  }

  for (const [title, bytes, pattern] of [
    ['a Git LFS pointer', 'version https://git-lfs.github.com/spec/v1\n', /git lfs pull/],
    ['a file of torch.save', 'PK\x03\x04\0\0\b\b\0\0', /torch\.save/],
    ['a web page', '<!doctype html>', /web page/],
    ['text', 'the quick brown fox', /not a safetensors file/],
    ['broken JSON', fileWith('{"x":'), /not JSON/],
    ['an array', fileWith('[]'), /must be a JSON object/],
    [
      'deep nesting',
      fileWith(`{"x":${'['.repeat(1e5)}${']'.repeat(1e5)}}`),
      /'x' that needs a dtype/,
    ],
    ['numbers as metadata', fileWith({ __metadata__: { a: 1 } }), /object of strings/],
    ['a negative size', withY(entry('I8', [-4], 16, 20)), /'y' that needs/],
    ['a shape that its bytes do not fill', withY(entry('I8', [2 ** 40], 16, 20)), /'y' of 4 bytes/],
    ['a terabyte that is not there', withY(entry('I8', [2 ** 40], 16, 16 + 2 ** 40)), /truncated/],
    ['offsets that run backwards', withY(entry('I8', [4], 20, 16)), /backwards/],
    ['an overlap', withY(entry('I8', [8], 12, 20)), /'y' that overlaps/],
    ['a gap', withY(entry('I8', [2], 18, 20)), /'y' that follows a gap/],
    ['bytes after the end', Buffer.concat([GOOD, DATA]), /past its last tensor/],
    ['a vast empty tensor', fileWith({ x: entry('I8', [0, 2 ** 52], 0, 0) }), /2\^50/],
  ])
    it(`is refused for ${title}`, () =>
      assert.rejects(loading(bytes), failure('BAD_FILE', pattern)));

  it('is refused wherever the file is cut', async () => {
    for (let length = 0; length < GOOD.length; length++)
      await assert.rejects(loading(GOOD.subarray(0, length)), failure('BAD_FILE', /truncated/));
  });

  it('may be 16 MiB, and a longer one is refused unread', async () => {
    assert.deepEqual(await loading(fileWith('{}'.padEnd(2 ** 24))), {});
    for (const [name, length] of [
      ['file', 2 ** 24 + 1],
      ['file', 2 ** 36],
      ['index.json', 2 ** 36],
    ]) {
      writeFileSync(at(name), BigUint64Array.of(BigInt(length)));
      truncateSync(at(name), 8 + length);
      await assert.rejects(ft.load(at(name)), failure('BAD_FILE', /limit of 16 MiB/));
    }
  });

  it('survives changed bytes', async () => {
    const edits = fc.array(
      fc.tuple(fc.nat(GOOD.length - 1), fc.oneof(fc.nat(255), fc.integer({ min: 48, max: 57 }))),
      { minLength: 1, maxLength: 3 },
    );
    const edited = (changes) => Object.assign(Buffer.from(GOOD), Object.fromEntries(changes));
    await fc.assert(fc.asyncProperty(edits.map(edited), survives), FUZZ);
  });

  it('survives any value in any field', async () => {
    const sizes = fc.array(
      fc.constantFrom(0, 1, 2, 4, 16, 20, -1, 0.5, 2 ** 32, 2 ** 53 - 1, 1e308),
      { maxLength: 10 },
    );
    const values = fc.oneof(
      fc.jsonValue(),
      sizes,
      fc.constantFrom('BOOL', 'F8_E5M2', 'F4', 'constructor'),
    );
    const files = fc
      .tuple(fc.constantFrom('dtype', 'shape', 'data_offsets', undefined), values)
      .map(([field, value]) => withY(field ? { ...HEADER.y, [field]: value } : value));
    await fc.assert(fc.asyncProperty(files, survives), FUZZ);
  });
});
