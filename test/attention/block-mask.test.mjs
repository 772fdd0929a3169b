import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { causal, document } from '../../examples/gallery.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';

const LENGTH = 70;
const SQUARE = { qLen: LENGTH, kvLen: LENGTH };

function builds(fn) {
  const rows = ft.profile(fn).rows();
  return rows.find(({ name }) => name === 'attentionBlocks')?.calls ?? 0;
}

onEachDevice('a block mask', (device) => {
  const draw = (length = LENGTH) => ft.randn([2, length, 2, 8], { device, dtype: 'float16' });
  const idsOf = (size) => ft.arange(LENGTH, { device }).floorDiv(size);
  const attend = (q, options) => ft.attention(q, q, q, options);

  it('tells empty, partial and full blocks apart, for each sequence and head', () => {
    const maskMod = (b, h, q, k) => q.add(b.mul(30)).ge(k.add(h.mul(17)));
    const options = { batch: 2, heads: 3, qLen: 50, kvLen: 90, blockSize: [16, 24], device };
    const { blocks } = ft.createBlockMask(maskMod, options);
    assert.deepEqual(blocks.shape, [2, 3, 4, 4]);
    const expected = Array.from({ length: blocks.numel() }, (_, i) => {
      const [b, h, row, column] = [i / 48, (i / 16) % 3, (i / 4) % 4, i % 4].map(Math.floor);
      const shift = 30 * b - 17 * h;
      const most = Math.min(16 * row + 15, 49) + shift - 24 * column;
      const least = 16 * row + shift - Math.min(24 * column + 23, 89);
      return most < 0 ? 0 : least < 0 ? 1 : 2;
    });
    assert.deepEqual([...blocks.dataSync()], expected);
  });

  it('prints as a picture, with its sparsity', () => {
    const mask = ft.createBlockMask(causal, { qLen: 300, kvLen: 500, device });
    const title = `BlockMask(300 × 500 in blocks of 128 × 128 on ${mask.device}, 50.0% sparse)`;
    assert.equal(inspect(mask), [title, '░░······', '██░░····', '████░░··'].join('\n'));
    assert.equal(mask.sparsity(), 50);
    const large = ft.createBlockMask(causal, { qLen: 640, kvLen: 640, blockSize: 4, device });
    assert.equal(String(large).split('\n').length, 1 + 32);
  });

  it('leaves the keys of empty blocks unread', () => {
    const q = draw(384);
    const kept = ft.arange(384, { device }).floorDiv(128).ne(1);
    const poisoned = ft.where(kept.view([384, 1, 1]), q, NaN);
    const maskMod = (b, h, qIdx, kvIdx) => kept.at(kvIdx);
    assertSame(ft.attention(q, poisoned, poisoned, { maskMod }), attend(q, { maskMod }));
  });

  it('is built once for all layers and the backward pass, until what it read changes', () => {
    const [q, ids] = [Object.assign(draw(), { requiresGrad: true }), idsOf(20)];
    const layers = (x, own) => [1, 2, 3].reduce((y) => attend(y, document(own)), x);
    assert.equal(
      builds(() => layers(q, ids).sum().backward()),
      1,
    );
    assert.equal(
      builds(() => layers(q, ids)),
      0,
    );
    ids.copy_(idsOf(9));
    assertSame(layers(q, ids), layers(q, idsOf(9)));

    // A graph builds its own, since `ids` may change between its calls.
    const step = ft.compile((x) => layers(x, ids).detach());
    step(q);
    ids.copy_(idsOf(31));
    assertSame(step(q), layers(q, idsOf(31)));
    assert.equal(step.stats.traces, 1);
    const [ops] = ft.explain((x) => layers(x, ids).sum().backward())(q).opsPerGraph;
    assert.equal(ops.filter((name) => name === 'attentionBlocks').length, 1);
  });

  it('holds across a graph break, whose later graphs are reused', () => {
    const q = draw();
    const body = (x, ids) => {
      const blockMask = ft.createBlockMask(document(ids).maskMod, SQUARE);
      const gain = x.max().item() > 0 ? 2 : 3;
      const first = attend(x, { blockMask, scoreMod: (score) => score.mul(gain) });
      return attend(first, document(ids));
    };
    const step = ft.compile(body);
    const compiles = [20, 9, 31].map((size) => {
      assertSame(step(q, idsOf(size)), body(q, idsOf(size)));
      return step.stats.compiles;
    });
    assert.equal(compiles[2], compiles[0]);
  });

  it('is refused once a tensor that it captured has changed, eager and compiled', () => {
    const [q, ids] = [draw(), idsOf(20)];
    const blockMask = ft.createBlockMask(document(ids).maskMod, SQUARE);
    const eager = (x) => attend(x, { blockMask });
    const compiled = ft.compile(eager);
    assertSame(compiled(q), eager(q));
    ids.add_(1);
    for (const call of [eager, compiled])
      assertFails(() => call(q), 'INVALID_ARGUMENT', /int32 tensor \[70\].*has since changed/);
  });

  it('is refused for other sizes than it was built for', () => {
    const use =
      (maskMod, options, q = draw()) =>
      () =>
        attend(q, { blockMask: ft.createBlockMask(maskMod, { ...SQUARE, device, ...options }) });
    assertFails(use(causal, {}, draw(69)), 'SHAPE_MISMATCH', /qLen 69 and kvLen 69.*qLen 70/);
    assertFails(
      use((b) => b.eq(0), { batch: 3 }),
      'SHAPE_MISMATCH',
      /batch 2.*batch 3/,
    );
    assertFails(
      use((b, h) => h.eq(0), { heads: 1 }),
      'SHAPE_MISMATCH',
      /heads 2.*heads 1/,
    );
    assertFails(use(causal, { device: 'meta' }), 'DEVICE_MISMATCH', /created with device/);
  });

  it('outlives the scope that returns it, and frees its memory when disposed of', () => {
    const q = draw();
    const before = ft.memoryStats(device).allocatedBytes;
    const blockMask = ft.scope(() => ft.createBlockMask(document(idsOf(20)).maskMod, SQUARE));
    assert.ok(ft.scope(() => attend(q, { blockMask }).dataSync()).every(Number.isFinite));
    blockMask.dispose();
    assert.ok(ft.memoryStats(device).allocatedBytes <= before);
    assertFails(() => attend(q, { blockMask }), 'DISPOSED', /blockMask/);
  });

  it('serves flexAttention, in its layout and with its options', () => {
    const [q, k] = [draw(), draw().narrow(0, 0, 1).narrow(2, 0, 1)];
    const near = (b, h, qIdx, kvIdx) => qIdx.sub(kvIdx).le(9);
    const maskMod = ft.orMasks(ft.orMasks(), ft.andMasks(causal, near, ft.andMasks()));
    const blockMask = ft.createBlockMask(maskMod, { ...SQUARE, batch: null, device });
    const scoreMod = (score) => score.mul(2);
    const inputs = [q, k, k].map((x) => x.transpose(1, 2));
    const options = { blockMask, scoreMod, scale: 0.25, returnLse: true };
    assertFails(() => ft.flexAttention(...inputs, options), 'SHAPE_MISMATCH', /enableGqa/);
    const [out, lse] = ft.flexAttention(...inputs, { ...options, enableGqa: true });
    const shared = k.expand([2, LENGTH, 1, 8]);
    const expected = ft.attentionWithLse(q, shared, shared, { window: [9, 0], scale: 0.5 });
    assert.ok(out.transpose(1, 2).sub(expected.out).abs().max().item() < 4e-3);
    assert.ok(lse.sub(expected.lse).abs().max().item() < 1e-4);
  });
});

describe('createBlockMask', () => {
  const q = ft.zeros([1, LENGTH, 1, 8]);
  const create = (options, maskMod = causal) => ft.createBlockMask(maskMod, options);
  for (const [call, pattern] of [
    [() => create(SQUARE, 'causal'), /maskMod must be a function/],
    [() => create({ qLen: 5 }), /kvLen must be a whole number.*undefined/],
    [() => create({ ...SQUARE, qLen: -1 }), /qLen must be.*-1/],
    [() => create({ ...SQUARE, blockSize: [16, 0] }), /blockSize must be/],
    [() => create(SQUARE, (b) => b.eq(0)), /batch must be given, since maskMod reads b/],
    [() => create(SQUARE, (b, h) => h.eq(0)), /heads must be given/],
    [() => ft.andMasks(causal, null), /mods\[1\] must be a function/],
    [() => ft.attention(q, q, q, { blockMask: causal }), /blockMask must be a BlockMask/],
    [() => ft.attention(q, q, q, { blockMask: create(SQUARE), maskMod: causal }), /left out/],
  ]) {
    it(`refuses with ${pattern}`, () => assertFails(call, 'INVALID_ARGUMENT', pattern));
  }
});
