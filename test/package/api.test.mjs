import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { publicNames, REPORT } from './api.mjs';

describe('the public API', () => {
  it('has lost no name of test/package/api.txt', () => {
    const names = new Set(publicNames());
    const promised = readFileSync(REPORT, 'utf8').trim().split('\n');
    assert.ok(promised.includes('Tensor#matmul'));
    assert.deepEqual(
      promised.filter((name) => !names.has(name)),
      [],
    );
  });
});
