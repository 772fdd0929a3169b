// What must hold of a released addon, for it to load on machines other than the one that built it.
import { readFileSync } from 'node:fs';
import { BuildError, ROOT, run } from './steps.mjs';
import { GLIBC_FLOOR } from './toolchains.mjs';

const GLIBC = /^(lib(c|m|dl|rt|pthread)|ld-linux-(x86-64|aarch64))\.so\.\d$/;
const ENTRY_POINT = /^(napi_register_module|node_api_module_get_api_version)_v\d+$/;

const byVersion = (a, b) => a.localeCompare(b, 'en', { numeric: true });

/** Throws on any fault. Returns the newest glibc that `file` needs. `runtime` may be linked too. */
export function auditAddon(file, { readelf, runtime }) {
  const found = (option, pattern) =>
    Array.from(run(readelf, ['--wide', option, file]).stdout.matchAll(pattern), ([, it]) => it);
  const versions = found('--version-info', /Name: GLIBC_(\S+)/g).sort(byVersion);
  const faults = [
    ...versions
      .filter((version) => byVersion(version, GLIBC_FLOOR) > 0)
      .map((version) => `needs GLIBC_${version}, and the floor is ${GLIBC_FLOOR}`),
    ...found('--dynamic', /\(NEEDED\).*\[(.*)\]/g)
      .filter((library) => !GLIBC.test(library) && library !== runtime)
      .map((library) => `needs ${library}`),
    ...found('--dynamic', /\(R(?:UN)?PATH\).*\[(.*)\]/g).map((path) => `searches ${path}`),
    ...found('--dyn-syms', /(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\S+)/g)
      .filter((symbol) => !ENTRY_POINT.test(symbol))
      .map((symbol) => `exports ${symbol}`),
    ...(readFileSync(file).includes(ROOT) ? [`holds the path ${ROOT}`] : []),
  ];
  if (faults.length === 0) return versions.at(-1);
  const log = faults.map((fault) => `${file} ${fault}`).join('\n');
  throw new BuildError('That addon cannot be released.', log);
}
