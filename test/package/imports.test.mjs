import assert from 'node:assert/strict';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { isBuiltin } from 'node:module';
import { dirname, join } from 'node:path';
import { Linter } from 'eslint';
import ts from 'typescript';
import tseslint from 'typescript-eslint';
import { layers } from '../../scripts/support/layers.mjs';
import { ROOT } from '../support/process.mjs';

const filesIn = (folder, pattern) =>
  readdirSync(join(ROOT, folder), { recursive: true })
    .filter((name) => pattern.test(name))
    .map((name) => join(folder, name));

function importsOf(file) {
  const { importedFiles } = ts.preProcessFile(readFileSync(join(ROOT, file), 'utf8'), true, true);
  return importedFiles.map(({ fileName }) => fileName);
}

/** For each file under `folder`, the files that it imports. */
function importGraph(folder, extension) {
  const resolved = (file, path) => {
    const stem = join(dirname(file), path).replace(/\.js$/, '');
    return [stem, join(stem, 'index')]
      .map((each) => `${each}.${extension}`)
      .filter((each) => existsSync(join(ROOT, each)))
      .slice(0, 1);
  };
  const files = filesIn(folder, new RegExp(`\\.${extension}$`));
  const local = (file) => importsOf(file).filter((path) => path.startsWith('.'));
  return new Map(files.map((file) => [file, local(file).flatMap((path) => resolved(file, path))]));
}

/** The files of some cycle, if there is one. */
function findCycle(graph) {
  const finished = new Set();
  const visit = (file, path) => {
    if (path.includes(file)) return [...path.slice(path.indexOf(file)), file];
    if (finished.has(file)) return undefined;
    for (const next of graph.get(file) ?? []) {
      const cycle = visit(next, [...path, file]);
      if (cycle) return cycle;
    }
    finished.add(file);
    return undefined;
  };
  for (const file of graph.keys()) {
    const cycle = visit(file, []);
    if (cycle) return cycle;
  }
  return undefined;
}

describe('imports', () => {
  it('have no cycle at run time', () => {
    const graph = importGraph('dist', 'js');
    assert.ok(graph.get('dist/core/scope.js').includes('dist/core/tensor.js'));
    assert.equal(findCycle(graph)?.join(' → '), undefined);

    graph.get('dist/core/lifetime.js').push('dist/core/scope.js');
    assert.ok(findCycle(graph).includes('dist/core/lifetime.js'));
  });

  it('have no cycle of types', () => {
    const graph = importGraph('lib', 'ts');
    assert.ok(graph.get('lib/core/recorders.ts').includes('lib/core/tensor.ts'));
    assert.equal(findCycle(graph)?.join(' → '), undefined);
  });

  it('in the shipped code name no test and no dev dependency', () => {
    const { files, dependencies } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));
    assert.deepEqual(
      files.filter((path) => path.startsWith('test')),
      [],
    );
    const isShipped = (file, path) =>
      path.startsWith('.')
        ? files.includes(join(dirname(file), path).split('/')[0])
        : isBuiltin(path) ||
          ['flashtrace', ...Object.keys(dependencies)].includes(/^(@.*?\/)?[^/]*/.exec(path)[0]);
    for (const folder of ['dist', 'selftest', 'bench', 'examples'])
      for (const file of filesIn(folder, /\.m?js$/))
        for (const path of importsOf(file)) assert.ok(isShipped(file, path), `${file}: ${path}`);
  });
});

describe('the lint rule for layers', () => {
  const config = {
    files: ['**/*.ts'],
    languageOptions: { parser: tseslint.parser },
    plugins: { flashtrace: { rules: { layers } } },
    rules: { 'flashtrace/layers': 'error' },
  };
  const lint = (file, code) =>
    new Linter({ cwd: ROOT })
      .verify(code, config, join(ROOT, 'lib', file))
      .map(({ message }) => message)
      .join();

  it('refuses a later layer in every form of import, at any depth', () => {
    for (const code of [
      "import { Module } from '../../nn/module';",
      "import type { Module } from '../../nn';",
      "export type { Module } from '../../nn';",
      "export * from '../../nn';",
      "type M = import('../../nn').Module;",
      "void import('../../nn/index.js');",
      "declare module '../../nn/module' {}",
      "import * as ft from '../..';",
    ])
      assert.match(lint('ops/layout/x.ts', code), /which is a later layer$/, code);
    assert.equal(lint('ops/layout/x.ts', "import type { Tensor } from '../../core/tensor';"), '');
  });

  it('keeps models on the public API, and refuses a folder that has no place', () => {
    assert.match(lint('models/a/b/x.ts', "import '../../../core/tensor';"), /may use only/);
    assert.equal(lint('models/a/b/x.ts', "import '../../..';"), '');
    assert.match(lint('other/x.ts', ''), /^Add other to LAYERS/);
  });
});
