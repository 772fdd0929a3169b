// uint8 and int8. Their arithmetic is among the cases of pytorch.test.mjs.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { assertSame, FLOATS, valuesOf } from '../support/numbers.mjs';

for (const [dtype, Bytes] of Object.entries({ uint8: Uint8Array, int8: Int8Array })) {
  onEachDevice(dtype, (device) => {
    const pathOf = scratchFolder();
    const bytes = Bytes.from({ length: 256 }, (_, i) => i);
    const every = () => ft.tensor(bytes, { dtype, device });

    it('keeps every value through each float dtype, aligned or not', () => {
      assert.deepEqual(every().dataSync(), bytes);
      for (const float of FLOATS)
        for (const x of [every(), every().slice(0, 1)]) {
          assert.deepEqual(valuesOf(x.to(float)), valuesOf(x));
          assertSame(x.to(float).to(dtype), x);
        }
    });

    it('unpacks and scales in a compiled function', () => {
      const unpack = (x) => [
        x.bitwiseRightShift(4).bitwiseAnd(15).to('bfloat16').mul(0.5),
        x.add(x).add(1),
      ];
      const [halves, wrapped] = ft.compile(unpack)(every());
      assert.deepEqual(
        valuesOf(halves),
        Array.from(bytes, (byte) => ((byte >> 4) & 15) / 2),
      );
      assert.deepEqual(
        wrapped.dataSync(),
        bytes.map((byte) => 2 * byte + 1),
      );
    });

    it('is made by the creation functions, which refuse what it cannot hold', () => {
      const placement = { dtype, device };
      assertSame(ft.arange(100, placement), every().slice(0, 0, 100));
      assertSame(ft.full([1], 7, placement), every().slice(0, 7, 8));
      assert.equal(every().lt(256).all().item(), 1);
      assertFails(
        () => ft.tensor([256], placement),
        'INVALID_ARGUMENT',
        new RegExp(`fits ${dtype}`),
      );
      assertFails(() => ft.arange(257, placement), 'INVALID_ARGUMENT');
      assertFails(() => ft.randint(0, 257, [1], placement), 'DTYPE_MISMATCH');
      assertFails(() => every().add(256), 'DTYPE_MISMATCH');
      assertFails(() => ft.zeros([1], { ...placement, requiresGrad: true }), 'DTYPE_MISMATCH');
    });

    it("is refused as attention's bias, and in a mod", () => {
      const [q, table] = [ft.ones([1, 2, 1, 8], { device }), every()];
      assertFails(() => ft.attention(q, q, q, { bias: table.slice(0, 0, 2) }), 'DTYPE_MISMATCH');
      const scoreMod = (score, b, h, i) => score.add(table.at(i));
      assert.throws(() => ft.attention(q, q, q, { scoreMod }), /8-bit integer/);
    });

    it('is saved as bytes, and loads as int32 or as itself', async () => {
      const [file, array] = ['x.safetensors', 'x.npy'].map((name) => pathOf(name));
      await ft.save(file, { x: every() });
      await ft.saveNpy(array, every());
      assertSame((await ft.load(file)).x, every().to('int32'));
      assertSame((await ft.load(file, { keepInt8: true, device })).x, every());
      assertSame(await ft.loadNpy(array, { keepInt8: true }), every());
    });
  });
}
