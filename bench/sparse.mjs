// Times top-k sparse attention beside dense causal attention on the same tensors.
import * as ft from 'flashtrace';
import { checkedError } from './plain.mjs';
import { medianMilliseconds } from './timing.mjs';

/** Each query chooses earlier keys at random, and all of them while there are too few. */
function choose({ length, chosen }, device) {
  const query = ft.arange(length, { device }).view([1, -1, 1]);
  const place = ft.arange(chosen, { device });
  const drawn = ft.rand([1, length, chosen], { device }).mul(query).to('int32');
  return ft.where(query.ge(chosen), drawn, ft.where(place.le(query), place, -1));
}

export function measureSparse(w, setting, device) {
  const [q, k, v] = [w.heads, w.kvHeads, w.kvHeads].map((heads) =>
    ft.randn([1, w.length, heads, w.dim], { dtype: w.dtype, device }),
  );
  const keyIndices = setting === 'dense' ? undefined : choose(w, device);
  const attend = () => ft.attention(q, k, v, { keyIndices, causal: true });
  if (keyIndices) {
    const last = (x) => x.narrow(1, w.length - 1, 1);
    const gathered = [k, v].map((x) => x.indexSelect(1, last(keyIndices).view([-1])));
    const expected = ft.attention(...[last(q), ...gathered].map((x) => x.to('float32')));
    ft.scope(() => void checkedError(`${w.name}: out`, last(attend()), expected, 6e-3));
  }
  return { times: { forward: medianMilliseconds(attend, device) } };
}
