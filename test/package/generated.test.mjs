import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { GENERATED } from '../../scripts/support/generated.mjs';

describe('the generated headers', () => {
  for (const [path, text] of Object.entries(GENERATED)) {
    it(`${path} is what \`npm run generate\` writes`, () => {
      assert.equal(readFileSync(new URL(`../../${path}`, import.meta.url), 'utf8'), text);
    });
  }
});
