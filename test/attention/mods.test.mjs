import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { causal } from '../../examples/gallery.mjs';
import { verifyMods } from '../support/attention-mods.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { codeCounts } from '../support/fusion.mjs';
import { assertSame } from '../support/numbers.mjs';

const LENGTH = 40;
const drawQ = (device) => ft.randn([2, LENGTH, 2, 8], { device, dtype: 'float16' });

onEachDevice('a mod', (device) => {
  const attend = (options, q = drawQ(device)) => ft.attention(q, q, q, options).dataSync();

  it('rounds floorDiv and remainder down, by any divisor', () => {
    for (const step of [4, -3]) {
      const maskMod = (b, h, q, k) => k.sub(q).remainder(step).eq(k.sub(q).floorDiv(step).neg());
      verifyMods({ mods: () => ({ maskMod }) }, 'float16', device);
    }
  });

  it('divides exactly on the way to a whole number', () => {
    // In float32, 41 times its reciprocal is less than 1.
    const bucket = (q, k) => q.add(k).div(41).to('int32');
    const mods = ({ table }) => ({
      scoreMod: (score, b, h, q, k) => score.add(table.at(bucket(q, k))),
      maskMod: (b, h, q, k) => bucket(q, k).ne(1),
    });
    verifyMods({ queries: 60, mods, tables: { table: { shape: [3] } } }, 'float16', device);
  });

  for (const [queries, heads, seed] of [
    [1, 4, 0],
    [13, 6, 2],
  ]) {
    it(`decodes ${queries} queries of ${heads} heads, each head with its own gaps`, () => {
      const mods = ({ table }) => ({
        scoreMod: (score, b, h, q, k) => score.add(table.at(h, k.sub(q).abs())),
        maskMod: (b, h, q, k) => k.lt(4).or(k.add(q).ge(h.mul(90).add(600))),
      });
      const sizes = { queries, keys: 1300, heads, kvHeads: 2, dim: 16, kvLengths: [1300, 777] };
      const tables = { table: { shape: [heads, 1300] } };
      verifyMods({ ...sizes, seed, causal: true, sinks: true, mods, tables }, 'bfloat16', device);
    });
  }

  // On a GPU one block lists and sorts up to 32 routes: here, two tiles for each head.
  for (const heads of [16, 17]) {
    it(`gives each of ${heads} heads its own tiles, the longest of them first or last`, () => {
      const maskMod = (b, h, q, k) =>
        q
          .lt(128)
          .eq(h.remainder(2).eq(0))
          .or(k.ge(h.add(128)));
      const sizes = { batch: 1, queries: 150, heads, dim: 8 };
      verifyMods({ ...sizes, mods: () => ({ maskMod }) }, 'float16', device);
    });
  }

  it('may be NaN, and index out of range, at scores that a mask hides', () => {
    const mods = ({ table }) => ({
      scoreMod: (score, b, h, q, k) => score.mul(q.sub(k).add(1).sqrt()).add(table.at(q.sub(k))),
    });
    const tables = { table: { shape: [9], learned: true } };
    verifyMods({ queries: 70, window: [8, 0], mods, tables }, 'float16', device);
  });

  it('gives finite gradients where a large number stands in for -Infinity', () => {
    const q = Object.assign(drawQ(device), { requiresGrad: true });
    const scoreMod = (score, b, h, qIdx, kvIdx) => ft.where(qIdx.gt(kvIdx), score, -1e30);
    ft.attention(q, q, q, { scoreMod }).sum().backward();
    assert.ok(q.grad.dataSync().every(Number.isFinite));
  });

  it('reports an index out of range at a score that counts', () => {
    const short = ft.zeros([LENGTH - 1], { device });
    const rows = ft.zeros([2, LENGTH - 1], { device });
    const message = /scoreMod or maskMod, at's index (39|-\d+) is out of range.*less than 39/;
    for (const options of [
      { scoreMod: (score, b, h, q, k) => score.add(short.at(k)) },
      { scoreMod: (score, b, h, q, k) => score.add(short.at(q.sub(k))), causal: true },
      { scoreMod: (score, b, h, q, k) => score.add(rows.at(h, q.sub(k).abs())) },
      { maskMod: (b, h, q) => short.at(q.sub(LENGTH)).eq(0) },
    ]) {
      assertFails(() => attend(options), 'INDEX_OUT_OF_RANGE', message);
    }
  });

  it('counts a negative index from the end, gradients included', () => {
    const tables = {
      byDistance: { shape: [2, 2 * LENGTH], learned: true },
      keep: { values: [1, 0, 1] },
    };
    const mods = ({ byDistance, keep }) => ({
      scoreMod: (score, b, h, q, k) => score.add(byDistance.at(h.sub(2), q.sub(k))),
      maskMod: (b, h, q, k) => keep.at(k.remainder(3).sub(3)).eq(1),
    });
    verifyMods({ queries: LENGTH, seed: 0, mods, tables }, 'float16', device);
  });

  it('sends gradients through what made a captured tensor, and through views of it', () => {
    const q = drawQ(device);
    const weight = ft.randn([LENGTH, 2], { device, requiresGrad: true });
    const gradient = (options) =>
      ft.grad(ft.attention(q, q, q, options).to('float32').pow(2).sum(), weight)[0];
    const doubled = weight.mul(2);
    const scoreMod = (score, b, h, qIdx, k) => score.add(doubled.transpose(0, 1).at(h, k));
    const expected = gradient({ bias: weight.mul(2).transpose(0, 1).unsqueeze(1) });
    const error = gradient({ scoreMod }).sub(expected).abs().max().item();
    assert.ok(error < 2e-3 * expected.abs().max().item(), `off by ${error}`);
  });

  it('compiles once for any closure, numbers and tensors that give one expression', () => {
    const q = drawQ(device);
    const shifted = (table, gain) => (score, b, h, qIdx, k) => score.add(table.at(k).mul(gain));
    const step = ft.compile((x, table, gain) =>
      ft.attention(x, x, x, { scoreMod: shifted(table, gain) }),
    );
    const counts = [
      [LENGTH, 1],
      [LENGTH, 1],
      [LENGTH + 5, 2],
    ].map(([size, gain]) => {
      const table = ft.randn([size], { device });
      const eager = attend({ scoreMod: shifted(table, gain) }, q);
      assert.deepEqual(step(q, table, gain).dataSync(), eager);
      return codeCounts.compiled + codeCounts.cached;
    });
    assert.equal(counts[2], counts[0]);
    assert.deepEqual(step.stats, { calls: 3, traces: 2, compiles: 1 });
  });

  it('is told from another with the same text', () => {
    const q = drawQ(device);
    const by = (method) => (b, h, qIdx, kvIdx) => qIdx[method](kvIdx);
    assert.deepEqual(attend({ maskMod: by('ge') }, q), attend({ maskMod: causal }, q));
    assert.notDeepEqual(attend({ maskMod: by('le') }, q), attend({ maskMod: causal }, q));
  });

  it('takes problems with no scores, and empty tensors there', () => {
    const ids = ft.zeros([0], { device, dtype: 'int32' });
    const [q, k] = [drawQ(device), drawQ(device).narrow(1, 0, 0)];
    const maskMod = (b, h, qIdx, kvIdx) => ids.at(kvIdx).eq(0);
    assertSame(ft.attention(q, k, k, { maskMod }), ft.zerosLike(q));
    assertFails(() => attend({ maskMod }), 'INDEX_OUT_OF_RANGE', /an element to read/);
  });
});

describe('a bad mod', () => {
  const q = drawQ('cpu');
  const ids = ft.zeros([LENGTH], { dtype: 'int32' });
  const thisLine = () => /mods\.test\.mjs:(\d+)/.exec(new Error().stack.split('\n')[2])[1];

  // prettier-ignore
  const CASES = [
    [thisLine(), 'maskMod', (b, h, i, j) => i >= j, 'INVALID_ARGUMENT', /lt, le, gt and ge/],
    [thisLine(), 'maskMod', (b, h, i, j) => i.ge(j) && j.lt(9), 'TRACING', /condition of &&/],
    [thisLine(), 'maskMod', (b, h, i, j) => (i.lt(j) ? i.ge(0) : j.ge(0)), 'TRACING', /condition of \?:/],
    [thisLine(), 'scoreMod', (s, b, h, i) => ids.at(i) && s, 'TRACING', /condition of &&/],
    [thisLine(), 'maskMod', (b, h, i, j) => i.ge(j).and(i === j), 'TRACING', /compared by ===/],
    [thisLine(), 'maskMod', (b, h, i, j) => i.ge(j).and(false), 'INVALID_ARGUMENT', /but got false/],
    [thisLine(), 'maskMod', (b, h, i, j) => [i.ge(j), j.lt(9)].reduce((x, y) => x && y), 'TRACING', /result of ge is never used/],
    [thisLine(), 'scoreMod', (s, b, h, i) => [ids.at(i)].every(Boolean) && s, 'TRACING', /at is never used/],
    [thisLine(), 'maskMod', (b, h, i, j) => ids.at(i) === ids.at(j), 'TRACING', /compared by ===.*eq/],
    [thisLine(), 'maskMod', (b, h, i, j) => i.sub(j), 'INVALID_ARGUMENT', /must be a bool scalar/],
    [thisLine(), 'maskMod', (i, j) => i.ge(j), 'INVALID_ARGUMENT', /Declare all of \(b, h, qIdx/],
    [thisLine(), 'maskMod', (i, j) => ids.at(i).eq(ids.at(j)), 'INVALID_ARGUMENT', /eq relates/],
    [thisLine(), 'scoreMod', (s, i, j) => s.add(j.sub(i)), 'INVALID_ARGUMENT', /\(score, b, h/],
    [thisLine(), 'scoreMod', (s) => void s.add(1), 'INVALID_ARGUMENT', /but got undefined/],
    [thisLine(), 'scoreMod', (s) => s.gt(0), 'INVALID_ARGUMENT', /not a bool/],
    [thisLine(), 'scoreMod', (s, b, h) => s.add(h.item()), 'TRACING', /item\(\) reads a value/],
    [thisLine(), 'scoreMod', (s) => s.add(ids.dataSync()[0]), 'TRACING', /dataSync\(\) reads/],
    [thisLine(), 'scoreMod', (s) => s.add(ids), 'TRACING', /add of a int32 tensor \[40\].*no scalar form/],
    [thisLine(), 'scoreMod', (s) => s.sum(), 'TRACING', /no scalar form/],
    [thisLine(), 'scoreMod', (s) => s.add(ft.rand([])), 'TRACING', /no scalar form/],
    [thisLine(), 'scoreMod', (s) => s.mul_(2), 'TRACING', /no scalar form/],
    [thisLine(), 'scoreMod', (s, b) => s.add(q.at(b)), 'SHAPE_MISMATCH', /one for each dim/],
    [thisLine(), 'scoreMod', (s) => s.add(ids.at(s)), 'DTYPE_MISMATCH', /int32/],
    [thisLine(), 'maskMod', ft.orMasks(causal, (b, h, i) => i.ge(1) && i.le(2)), 'TRACING', /condition of &&/],
  ];

  for (const [line, option, mod, code, pattern] of CASES) {
    it(`is refused at its line, eager and compiled: ${mod.toString().slice(0, 60)}`, () => {
      const attend = (x) => ft.attention(x, x, x, { [option]: mod });
      for (const call of [attend, ft.compile(attend)]) {
        assertFails(() => call(q), code, new RegExp(`^${option} at .*mods\\.test\\.mjs:${line}:`));
        assertFails(() => call(q), code, pattern);
      }
      assert.equal(ft.ones([2]).add(1).sum().item(), 4);
    });
  }

  it('is not one that leaves out the positions, and uses b and h as they are meant', () => {
    const slopes = ft.randn([q.shape[0] * q.shape[2]]);
    const scaled = (s, b, h) => s.mul(slopes.at(b.mul(q.shape[2]).add(h)));
    const attend = (scoreMod) => ft.attention(q, q, q, { scoreMod }).dataSync();
    assert.deepEqual(
      attend(scaled),
      attend((s, b, h, i, j) => scaled(s, b, h).add(i.sub(j).mul(0))),
    );
  });

  it('is refused for what it captures', () => {
    const attend = (scoreMod) => () => ft.attention(q, q, q, { scoreMod });
    const elsewhere = ft.zeros([], { device: 'meta' });
    const many = Array.from({ length: 9 }, () => ft.zeros([]));
    assertFails(
      attend((s) => s.add(elsewhere)),
      'DEVICE_MISMATCH',
      /captures must be on cpu/,
    );
    assertFails(
      attend((s) => many.reduce((x, y) => x.add(y), s)),
      'INVALID_ARGUMENT',
      /at most 8/,
    );
    assertFails(attend(5), 'INVALID_ARGUMENT', /scoreMod must be a function/);
  });
});
