import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { runInNewContext } from 'node:vm';
import { ROOT } from '../support/process.mjs';

/** Loads a built file as a bundle does: with the bundle's globals, and with no `require` of Node's. */
function loadInlined(path, globals) {
  const require = (name) => {
    assert.ok(name.startsWith('.'), `${name} was loaded before the check`);
    const target = join(dirname(path), name, name.endsWith('..') ? 'index' : '');
    return loadInlined(`${target}.js`, globals);
  };
  runInNewContext(readFileSync(path, 'utf8'), { ...globals, exports: {}, require });
}

describe('a bundle that contains the package', () => {
  const formats = { CommonJS: { __filename: '/app/out/app.cjs' }, 'an ES module': {} };

  for (const entry of ['index.js', 'models/index.js', 'serve/index.js'])
    for (const [format, globals] of Object.entries(formats))
      it(`is told by ${entry} to mark it as external, as ${format}`, () => {
        assert.throws(() => loadInlined(join(ROOT, 'dist', entry), globals), {
          code: 'MISSING_ADDON',
          message: /^flashtrace cannot be bundled.*--external:flashtrace/,
        });
      });
});
