import assert from 'node:assert/strict';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { scratchFolder } from '../support/folder.mjs';
import { ROOT } from '../support/process.mjs';
import { printedBy, programsIn, samplesIn, shownIn } from '../support/samples.mjs';

const pagesIn = (folder) => readdirSync(join(ROOT, folder)).filter((name) => name.endsWith('.md'));

/** The pages whose samples need a model or a launcher, and so have tests elsewhere, with their counts. */
const TESTED_ELSEWHERE = {
  'distributed.md': 2,
  'fine-tuning.md': 1,
  'generation.md': 1,
  'pretrained.md': 1,
  'serving.md': 1,
};

describe("the guides' programs", () => {
  const at = scratchFolder();
  const run = (program) => printedBy(`process.chdir(${JSON.stringify(at())});\n${program}`);

  /** What a page promises in its prose, beyond the comments in its code. */
  const promises = {
    'attention.md'(printed) {
      assert.match(printed, /^float8: bfloat16 true$/m);
    },
    'checkpoints.md'(printed, [program]) {
      assert.match(printed, /^went on from step 0$/m);
      assert.match(run(program), /^went on from step 20$/m);
    },
    'install.md'(printed) {
      assert.match(printed, /^cpu works$/m);
    },
    'profiling.md'(printed) {
      assert.match(printed, /^name .*^\[forward\] /ms);
      assert.ok(existsSync(at('trace.json')));
    },
    'tutorial.md'(printed) {
      const losses = Array.from(printed.matchAll(/loss (.*)/g), ([, loss]) => Number(loss));
      assert.ok(losses[0] > 2 && losses.at(-1) < 0.1, printed);
      assert.ok(existsSync(at('sorter.safetensors')));
    },
  };
  /** Runs after a page's last program, and sees its variables. */
  const endings = {
    'attention.md': `
      const exact = ft.attention(...inputs, { causal: true });
      const error = ft.mseLoss(out, exact).div(exact.pow(2).mean()).sqrt().item();
      console.log('float8:', out.dtype, error < 2 ** -4);`,
  };

  for (const page of pagesIn('docs')) {
    const programs = programsIn(page);
    if (programs.length === 0 || page in TESTED_ELSEWHERE) continue;

    it(`print what ${page} shows`, () => {
      const ended = programs.with(-1, programs.at(-1) + (endings[page] ?? ''));
      const printed = ended.map(run).join('');
      const shown = programs.flatMap(shownIn);
      assert.ok(shown.length > 0 || page in promises, 'the page shows no output to check');
      const lines = printed.split('\n');
      for (const line of shown) {
        assert.ok(lines.includes(line), `expected ${line} next, in:\n${printed}`);
        lines.splice(0, lines.indexOf(line) + 1);
      }
      promises[page]?.(printed, programs);
    });
  }
});

describe("the docs' fragments", () => {
  const fragment = (page, word) => samplesIn(page).find((sample) => sample.includes(word));
  /** The value of `result`, after the lines of `program`. */
  const valueOf = (result, ...program) =>
    JSON.parse(
      printedBy(`
        import * as ft from 'flashtrace';
        ft.manualSeed(1);
        ${program.join('\n')}
        console.log(JSON.stringify(${result}));`),
    );
  const rounded = (tensor) => `Array.from(${tensor}.dataSync(), (x) => Number(x.toFixed(4)))`;

  it('split projections by heads', () => {
    const [before, after] = valueOf(
      `[${rounded('before')}, ${rounded('project()')}]`,
      'const mesh = ft.mesh({ model: 1 });',
      'const [query, key, value, output] = [0, 1, 2, 3].map(() => new ft.nn.Linear(4, 4));',
      'const project = () => output.forward(query.forward(ft.ones([1, 4])));',
      'const before = project();',
      fragment('distributed.md', 'output.weight'),
    );
    assert.deepEqual(after, before);
  });
});

describe('the docs', () => {
  const paths = ['.', 'docs', 'docs/contributing'].flatMap((folder) =>
    pagesIn(folder).map((page) => join(ROOT, folder, page)),
  );
  const prose = (path) => readFileSync(path, 'utf8').replace(/^```.*?^```/gms, '');

  it('have no sample but those that a test runs', () => {
    // Give a new sample on one of these pages a test, and then count it.
    const counts = Object.keys(TESTED_ELSEWHERE).map((page) => [page, samplesIn(page).length]);
    assert.deepEqual(Object.fromEntries(counts), TESTED_ELSEWHERE);
  });

  it('name only source files that exist', () => {
    const named = paths
      .filter((path) => !path.endsWith('CHANGELOG.md'))
      .flatMap((path) => prose(path).match(/(?<=`)(lib|native|test)\/[\w./-]+(?=`)/g) ?? []);
    assert.ok(named.length > 0);
    assert.deepEqual(
      named.filter((name) => !existsSync(join(ROOT, name))),
      [],
    );
  });

  it('link only to files and headings that exist', () => {
    const anchorsIn = (path) =>
      Array.from(prose(path).matchAll(/^#+ (.*)/gm), ([, heading]) =>
        heading
          .toLowerCase()
          .replace(/[^\w -]/g, '')
          .replaceAll(' ', '-'),
      );
    const broken = paths.flatMap((path) =>
      Array.from(prose(path).matchAll(/\]\((?!https:)([^)#]*)(?:#([^)]*))?\)/g))
        .filter(([, file, anchor]) => {
          const target = file ? join(dirname(path), file) : path;
          return !existsSync(target) || (anchor && !anchorsIn(target).includes(anchor));
        })
        .map(([link]) => `${path}: ${link}`),
    );
    assert.deepEqual(broken, []);
  });
});
