// The check parses the text that runs, however that reached Node, and names the line that was written.
import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ts from 'typescript';
import { scratchFolder } from '../support/folder.mjs';
import { ROOT, runNode } from '../support/process.mjs';

const LIBRARY = JSON.stringify(join(ROOT, 'dist/index.js'));

/** It prints a message for each of lines 4, 5 and 6, and then a result. */
const PROGRAM = `const ft = require(${LIBRARY});
const x = ft.ones([1, 2, 1, 8]);
const attempts = [
  () => ft.compile((y) => (y.gt(1) ? y : y.neg()))(x),
  () => ft.attention(x, x, x, { scoreMod: (s, b, h, q, k) => (q === k ? s.neg() : s) }),
  () => ft.attention(x, x, x, { scoreMod: (s, b, h) => s.add([1, 2][h]) }),
  () => ft.compile((y, bias) => (bias ? y.add(bias) : y).sum())(x, x).item(),
];
for (const attempt of attempts) {
  try {
    console.log(attempt());
  } catch (error) {
    console.log(error.message);
  }
}
`;

/** With types on three lines before it, which its JavaScript lacks. */
const TYPED = `interface Unused {\n  é: number;\n}\n${PROGRAM.replace('(y)', '(y: any)')}`;

const transpiled = (options) =>
  ts.transpileModule(TYPED, {
    fileName: 'main.ts',
    compilerOptions: { target: 'es2020', ...options },
  });

function assertPlaces(args, file, first = 4) {
  const { stdout, stderr } = runNode(args);
  const found = stdout.replace(
    /^(?:\w+ )?at (?:.*\/)?(.+:\d+):\d+: a tensor is (\w+ \w+).*$/gm,
    '$1 $2',
  );
  assert.deepEqual(
    found.trim().split('\n'),
    [
      `${file}:${first} the condition`,
      `${file}:${first + 1} compared by`,
      `${file}:${first + 2} the index`,
      '32',
    ],
    stdout + stderr,
  );
}

describe('a tensor as a condition', () => {
  const path = scratchFolder();
  const write = (name, text) => (writeFileSync(path(name), text), path(name));

  it('is found in CommonJS with a byte order mark, a hashbang and CRLF', () => {
    const text = `#!/usr/bin/env node\n${PROGRAM}`.replaceAll('\n', '\r\n');
    const main = `require(${JSON.stringify(write('a.cjs', text))})`;
    assertPlaces(['-e', main], 'a.cjs', 5);
    assertPlaces([write('b.cjs', `\ufeff${PROGRAM}`)], 'b.cjs');
  });

  it('is found under node -e', () => assertPlaces(['-e', PROGRAM], '[eval]'));

  it('is found in a worker thread', () => {
    const worker = JSON.stringify(write('worker.cjs', PROGRAM));
    assertPlaces(['-e', `new worker_threads.Worker(${worker})`], 'worker.cjs');
  });

  it("is placed by a compiler's source map", () => {
    const { outputText, sourceMapText } = transpiled({ sourceMap: true });
    write('main.js.map', sourceMapText);
    assertPlaces(['--enable-source-maps', write('main.js', outputText)], 'main.ts', 7);
  });

  it('is found in what a loader made of the file', () => {
    const code = JSON.stringify(transpiled({ inlineSourceMap: true }).outputText);
    const hook = `require.extensions['.ts'] = (module, file) => module._compile(${code}, file)`;
    assertPlaces(['--require', write('hook.cjs', hook), write('main.ts', TYPED)], 'main.ts', 7);
  });

  it("leaves a test runner's coverage whole, and pauses nowhere", () => {
    const covered = `const session = new (require('inspector').Session)();
      session.connect();
      session.post('Profiler.enable');
      session.post('Profiler.startPreciseCoverage', { callCount: true, detailed: true });
      const half = vm.runInThisContext('(a) => (a ? 1 : 2)', { filename: 'half' });
      half(true);
      const ft = require(${LIBRARY});
      ft.compile((x) => x.neg())(ft.ones([1]));
      debugger;
      session.post('Profiler.takePreciseCoverage', (_, { result }) =>
        console.log(result.find(({ url }) => url === 'half').functions.at(-1).isBlockCoverage));`;
    const { stdout, stderr } = runNode(['-e', covered]);
    assert.deepEqual({ stdout, stderr }, { stdout: 'true\n', stderr: '' });
  });

  it('is not looked for in a file that has changed since it was loaded', () => {
    const sound = `const ft = require(${LIBRARY});
      const f = (x) => (x.gt(0).item() ? 1 : 2);
      const [fs, text] = [require('fs'), '.item' + '()'];
      fs.writeFileSync(__filename, fs.readFileSync(__filename, 'utf8').replace(text, ''));
      console.log(ft.compile(f)(ft.ones([1])));`;
    const { stdout, stderr } = runNode([write('main.cjs', sound)]);
    assert.equal(stdout, '1\n', stderr);
  });
});
