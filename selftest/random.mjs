/** A repeatable source of test data, independent of the library's own generator. */
export function seeded(seed) {
  let state = BigInt(seed) * 2654435761n + 1n;
  state = Number(state % 2147483646n) + 1;
  const next = () => (state = (state * 48271) % 2147483647) / 2147483647;
  const int = (low, high) => low + Math.floor(next() * (high - low));
  return { next, int, pick: (items) => items[int(0, items.length)] };
}
