// The decimal numbers between two bounds, as a grammar.

/** Every whole number below this is exact in a double. */
const LARGEST = 1e15 - 1;

interface Bounds {
  readonly minimum?: number;
  readonly maximum?: number;
  readonly exclusiveMinimum?: number;
  readonly exclusiveMaximum?: number;
}

/** The least multiple of 10 ** -places that is within the bounds below it, in those units. */
function lowest(inclusive = -LARGEST, exclusive = -Infinity, places: number): bigint {
  const bound = Math.min(Math.max(inclusive, exclusive, -LARGEST), LARGEST + 1);
  const isOutside = (value: number): boolean => value < bound || value === exclusive;
  let units = BigInt(bound.toFixed(places).replace('.', ''));
  while (isOutside(Number(`${units}e-${places}`))) units++;
  return units;
}

/** The digits from `low` to `high`, which are equally long. Zeros may be left off the last `places`. */
function digits(low: string, high: string, places: number): string {
  const { length } = low;
  const mayEnd = /^0*$/.test(low);
  if (length === 0) return '""';
  if (mayEnd && /^9*$/.test(high)) {
    if (length < places) return `[0-9]{0,${length}}`;
    return `${'[0-9] '.repeat(length - places)}${places > 0 ? `("." [0-9]{1,${places}})?` : ''}`;
  }
  const [first, last] = [Number(low[0]), Number(high[0])];
  const [zeros, nines] = ['0', '9'].map((digit) => digit.repeat(length - 1));
  const choices = [
    `"${first}" ${digits(low.slice(1), first === last ? high.slice(1) : nines, places)}`,
  ];
  if (last > first + 1) choices.push(`[${first + 1}-${last - 1}] ${digits(zeros, nines, places)}`);
  if (last > first) choices.push(`"${last}" ${digits(zeros, high.slice(1), places)}`);
  const point = length === places ? '"." ' : '';
  return `(${point}(${choices.join(' | ')}))${mayEnd && length <= places ? '?' : ''}`;
}

/** One choice for each count of digits. */
function magnitudes(low: bigint, high: bigint, places: number): string[] {
  const choices: string[] = [];
  for (let length = places + 1; low <= high; length++) {
    const next = 10n ** BigInt(length);
    if (low >= next) continue;
    const [from, to] = [low, high < next ? high : next - 1n];
    choices.push(digits(`${from}`.padStart(length, '0'), `${to}`.padStart(length, '0'), places));
    low = next;
  }
  return choices;
}

/** The choices for a number of up to `places` decimal places. There are none if the bounds leave none. */
export function numbersWithin(bounds: Bounds, places: number): string[] {
  const { minimum, exclusiveMinimum, maximum = Infinity, exclusiveMaximum = Infinity } = bounds;
  const low = lowest(minimum, exclusiveMinimum, places);
  const high = -lowest(-maximum, -exclusiveMaximum, places);
  return [
    ...magnitudes(low > 0n ? low : 0n, high, places),
    ...magnitudes(high < 0n ? -high : 1n, -low, places).map((choice) => `"-" ${choice}`),
  ];
}
