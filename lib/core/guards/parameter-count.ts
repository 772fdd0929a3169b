// How many parameters one of the package's own functions has. `length` stops at the first default,
// so this reads the source.

const COMMENTS_AND_STRINGS = /\/\/.*|\/\*[^]*?\*\/|(['"`])(?:\\.|(?!\1)[^\\])*\1/g;

/** Of the first list in `source`. */
function countIn(source: string): number {
  const list = source.replace(COMMENTS_AND_STRINGS, '');
  let [depth, count, isBetween] = [0, 0, true];
  for (const [token] of list.slice(list.indexOf('(') + 1).matchAll(/\.\.\.|\S/g)) {
    if (depth === 0) {
      if (token === ')') break;
      if (token === '...') return Infinity;
      if (isBetween) count += 1;
      isBetween = token === ',';
    }
    if ('([{'.includes(token)) depth += 1;
    if (')]}'.includes(token)) depth -= 1;
  }
  return count;
}

/** For a class, its constructor's. Infinity where there is a rest parameter, or no source to read. */
export function parameterCount(fn: object): number {
  const source = Function.prototype.toString.call(fn);
  if (source.includes('[native code]')) return Infinity;
  if (!/^class\b/.test(source)) return /^(async )?[\w$]+ ?=>/.test(source) ? 1 : countIn(source);
  const start = source.search(/(?<![.\w$])constructor\(/);
  if (start >= 0) return countIn(source.slice(start));
  const parent = Object.getPrototypeOf(fn) as object;
  return parent === Function.prototype ? 0 : parameterCount(parent);
}
