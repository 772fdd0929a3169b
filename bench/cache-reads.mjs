// Times decoding over pages that lie in random order, for the share of the memory's bandwidth that it
// reaches.
import * as ft from 'flashtrace';
import { checkedError } from './plain.mjs';
import { medianMilliseconds } from './timing.mjs';

/** Of a model whose layers are timed in turn. Each has a cache of its own, far larger than L2. */
const LAYERS = 16;

/** With `isLatent`, the values are a view of the keys. */
export const cacheBytes = ({ batch, keys, kvHeads, dim, valueDim, isLatent }) =>
  2 * batch * keys * kvHeads * (isLatent ? dim : dim + valueDim);

/** `setting` is 'auto' for one call, or 'layers' for each call of a compiled run of them. */
export function measureCacheReads(w, setting, device) {
  const draw = (...shape) => ft.randn(shape, { dtype: w.dtype, device });
  const pages = (w.batch * w.keys) / w.pageSize;
  const caches = Array.from({ length: setting === 'layers' ? LAYERS : 1 }, () => {
    const k = draw(pages, w.pageSize, w.kvHeads, w.dim);
    return [k, w.isLatent ? k.narrow(3, 0, w.valueDim) : draw(...k.shape.with(3, w.valueDim))];
  });
  const q = draw(w.batch, 1, w.heads, w.dim);
  const blockTable = ft.randperm(pages, { device }).view([w.batch, -1]);
  const kvLengths = ft.full([w.batch], w.keys, { dtype: 'int32', device });
  const attend = () => caches.map((cache) => ft.attention(q, ...cache, { blockTable, kvLengths }));
  const run = setting === 'layers' ? ft.compile(attend) : attend;
  ft.scope(() => {
    const last = (x) => x.narrow(0, w.batch - 1, 1);
    const rows = caches[0].map((cache) => cache.at(last(blockTable)).flatten(1, 2));
    const expected = ft.attention(...[last(q), ...rows].map((x) => x.to('float32')));
    checkedError(`${w.name}: out`, last(run()[0]), expected, 6e-3);
  });
  return { times: { forward: medianMilliseconds(run, device, 40) / caches.length } };
}
