/** Fresh values of every kind that a native function may wrongly be given. None is a live handle. */
export function wrongValues() {
  const detached = new Uint8Array(8);
  structuredClone(detached.buffer, { transfer: [detached.buffer] });
  return [
    ...[-1, 0.5, NaN, Infinity, 2 ** 53, 2 ** 64],
    ...[undefined, null, true, 'text', 1n, Symbol(), {}, [], [{}], [[]], [[{ name: 1 }]]],
    ...[detached, new Uint8Array(8), new Uint8Array(65), new Int32Array(2)],
    ...[new ArrayBuffer(8), new DataView(new ArrayBuffer(8))],
  ];
}
