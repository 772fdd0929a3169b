/** A safetensors file with any header: an object, or its text. */
export function fileWith(header, data = Buffer.alloc(0)) {
  const text = Buffer.from(typeof header === 'string' ? header : JSON.stringify(header));
  return Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer), text, data]);
}

export const entry = (dtype, shape, begin, end) => ({ dtype, shape, data_offsets: [begin, end] });

/** All that there is to compare in a state dict. */
export function contentsOf(state) {
  return Object.fromEntries(
    Object.entries(state).map(([name, t]) => [name, [t.dtype, t.shape, Array.from(t.dataSync())]]),
  );
}
