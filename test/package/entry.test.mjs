import assert from 'node:assert/strict';
import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';
import * as ft from 'flashtrace';
import { runNode } from '../support/process.mjs';

const require = createRequire(import.meta.url);

function compilerPath() {
  try {
    return require.resolve('typescript/bin/tsc');
  } catch {
    return undefined;
  }
}

describe('the package', () => {
  it('is one instance by import, default import and require', () => {
    const required = require('flashtrace');
    assert.ok(Object.keys(required).includes('attention'));
    for (const [name, member] of Object.entries(required)) {
      assert.equal(ft[name], member, name);
      assert.equal(ft.default[name], member, name);
    }
  });

  it('has types that take a correct program and refuse mistakes, as ESM and CommonJS', function () {
    const compiler = compilerPath();
    if (!compiler) this.skip();
    const project = fileURLToPath(new URL('consumer', import.meta.url));
    const { status, stdout } = runNode([compiler, '--project', project]);
    assert.deepEqual({ status, stdout }, { status: 0, stdout: '' });
  });

  it('has types that take the examples that are marked for checking', function () {
    const compiler = compilerPath();
    const project = fileURLToPath(new URL('../../examples', import.meta.url));
    if (!compiler) this.skip();
    const { status, stdout } = runNode([compiler, '--project', project]);
    assert.deepEqual({ status, stdout }, { status: 0, stdout: '' });
  });
});
