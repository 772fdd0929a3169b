// The source that a GPU would compile for a mod, which needs no GPU to check.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { sourcesOf } from '../../dist/attention/mods/kernels.js';
import { CLASSIFIER, select } from '../../dist/attention/mods/selection.js';
import { moddedProblem } from '../../dist/attention/mods/problem.js';
import { modulesOf, withCompiler } from '../support/fusion.mjs';

function problemOf({ keys = 256, queries = keys, stride = 2, ...rest }) {
  const k = ft.zeros([1, keys, 2, 8], { dtype: 'float16' });
  const table = ft.zeros([2, keys], { dtype: 'bfloat16', requiresGrad: true });
  const mods = {
    scoreMod: (score, b, h, qIdx, kvIdx) => score.mul(table.at(h, kvIdx)),
    maskMod: (b, h, qIdx, kvIdx) => qIdx.floorDiv(stride).ge(kvIdx),
  };
  return { ...moddedProblem({ q: k.narrow(1, 0, queries), k, v: k }, mods), ...rest };
}

function sourcesFor(options, backward) {
  const problem = problemOf(options);
  return sourcesOf(select(problem, backward), problem);
}

describe("a mod's source", () => {
  it('holds none of its numbers or sizes', () => {
    const [first, second] = [{}, { keys: 300, stride: 7 }].map((sizes) =>
      sourcesFor({ ...sizes, path: 'sm90' }, true),
    );
    assert.deepEqual(first, second);
  });

  it('wraps only an index that can be negative', () => {
    const [k, table] = [ft.zeros([1, 8, 1, 8]), ft.zeros([8])];
    const isWrapped = (index) => {
      const scoreMod = (score, b, h, qIdx, kvIdx) => score.add(table.at(index(qIdx.sub(kvIdx))));
      const problem = { ...moddedProblem({ q: k, k, v: k }, { scoreMod }), path: 'portable-sm80' };
      return !/load<.*uint32_t\(/.test(sourcesOf(select(problem, false), problem)[0].text);
    };
    assert.deepEqual([(x) => x, (x) => x.abs(), (x) => x.abs().neg()].map(isWrapped), [
      true,
      false,
      true,
    ]);
  });
});

withCompiler("a mod's source, with NVRTC", () => {
  for (const [family, architecture, sources] of [
    ['Hopper', 'sm_90', () => sourcesFor({ path: 'sm90' }, false)],
    ['portable', 'sm_75', () => sourcesFor({ path: 'portable-sm75', deterministic: true }, true)],
    ['decoding', 'sm_80', () => sourcesFor({ path: 'portable-sm80', queries: 1 }, false)],
    ['block mask', 'sm_86', () => sourcesOf(CLASSIFIER, problemOf({}))],
  ]) {
    it(`compiles into a ${family} kernel for ${architecture}`, () => {
      const [{ image }] = modulesOf(sources(), { backend: 'cuda', architecture });
      assert.equal(Buffer.from(image).toString('latin1', 1, 4), 'ELF');
    });
  }
});
