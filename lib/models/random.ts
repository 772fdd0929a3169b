/** Numbers in [0, 1) on the host, from a seed and a stream's number: Chris Doty-Humphrey's sfc32. */
export function seededRandom(seed: number, stream = 0): () => number {
  let [a, b, c, counter] = [stream | 0, seed | 0, Math.floor(seed / 2 ** 32) | 0, 1];
  const next = (): number => {
    const result = (a + b + counter++) | 0;
    [a, b, c] = [b ^ (b >>> 9), (c + (c << 3)) | 0, (((c << 21) | (c >>> 11)) + result) | 0];
    return (result >>> 0) / 2 ** 32;
  };
  for (let i = 0; i < 16; i++) next();
  return next;
}
