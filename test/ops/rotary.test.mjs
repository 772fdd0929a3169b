import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, assertSame, FLOATS, valuesOf } from '../support/numbers.mjs';
import { mapLines, sampler } from '../support/tensors.mjs';

onEachDevice('rotary', (device) => {
  for (const interleaved of [false, true]) {
    it(`turns ${interleaved ? 'neighbours' : 'the two halves'}, and passes the other dims through`, () => {
      const sample = sampler(device);
      for (const dtype of FLOATS)
        for (const [pairs, dims] of [
          [2, 8],
          [4, 8],
          [3, 7],
          [8, 16],
          [8, 32],
        ])
          for (const positions of [
            undefined,
            sample([2, 3], { dtype: 'int32', low: 0, high: 7 }),
          ]) {
            const x = sample([2, 3, 2, dims], {
              dtype,
              layout: dims > 8 ? undefined : 'transposed',
            });
            const [cos, sin] = [sample([7, pairs]), sample([7, pairs])];
            const [c, s, places] = [cos, sin, positions].map((t) => t && valuesOf(t));
            const expected = mapLines(x, -1, (head, at) => {
              const place = places ? places[at >> 1] : (at >> 1) % 3;
              const turned = [...head];
              for (let pair = 0; pair < pairs; pair++) {
                const [a, b] = interleaved ? [2 * pair, 2 * pair + 1] : [pair, pair + pairs];
                turned[a] = head[a] * c[place * pairs + pair] - head[b] * s[place * pairs + pair];
                turned[b] = head[a] * s[place * pairs + pair] + head[b] * c[place * pairs + pair];
              }
              return turned;
            });
            assertClose(ft.rotary(x, cos, sin, { interleaved, positions }), expected, { scale: 4 });
          }
    });
  }

  it('gives the same values in each layout', () => {
    const sample = sampler(device);
    const [x, cos, sin] = [sample([1, 5, 3, 4]), sample([5, 2]), sample([5, 2])];
    const expected = ft.rotary(x, cos, sin);
    assertSame(
      ft.rotary(x.transpose(1, 2), cos, sin, { layout: 'bhsd' }).transpose(1, 2),
      expected,
    );
    assertSame(ft.rotary(x, cos.unsqueeze(0), sin.unsqueeze(0)), expected);
    assertSame(ft.rotary(x.squeeze(0), cos, sin, { layout: 'thd' }).unsqueeze(0), expected);
  });
});
