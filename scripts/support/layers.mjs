// An ESLint rule that keeps the folders of lib/ in layers. It resolves each path, so it holds at any
// depth, and for types, re-exports and dynamic imports too.
import { dirname, join, relative, resolve, sep } from 'node:path';
import { fileURLToPath } from 'node:url';

const LIB = fileURLToPath(new URL('../../lib', import.meta.url));

/** lib/index.ts, which exports the layers before it as `flashtrace`. */
const ENTRY = 'index';

/** A layer imports only from itself and from those before it. */
const LAYERS = [
  ...['backend', 'core', 'conditions', 'ir', 'ops', 'memory', 'compile', 'replay', 'recompute'],
  ...['attention', 'nn', 'optim', 'distributed', 'io', 'custom', 'opcheck', 'profiler', 'info'],
  ...[ENTRY, 'models', 'serve', 'cli'],
];

/** These use the layers before the entry only through it, as a user's code does. */
const ON_PUBLIC_API = ['models', 'serve'];

function layerOf(path) {
  const [top] = relative(LIB, path).split(sep);
  return top.replace(/\.m?[jt]s$/, '') || ENTRY;
}

/** Why a file of the layer `from` may not import from the layer `to`, if it may not. */
function objection(from, to) {
  const [own, other] = [from, to].map((layer) => LAYERS.indexOf(layer));
  if (other < 0) return `${join('lib', to)} is no layer`;
  if (other > own) return `lib/${from} may not import from lib/${to}, which is a later layer`;
  if (ON_PUBLIC_API.includes(from) && other < LAYERS.indexOf(ENTRY))
    return `lib/${from} may use only what \`flashtrace\` exports`;
  return undefined;
}

const SOURCES = [
  ':matches(ImportDeclaration, ImportExpression) > Literal.source',
  ':matches(ExportNamedDeclaration, ExportAllDeclaration) > Literal.source',
  ':matches(TSImportType, TSImportType > TSLiteralType) > Literal',
  ':matches(TSModuleDeclaration, TSExternalModuleReference) > Literal',
];

export const layers = {
  create({ filename, report }) {
    const from = layerOf(filename);
    if (!LAYERS.includes(from)) {
      const message = `Add ${from} to LAYERS in scripts/support/layers.mjs`;
      return { Program: (node) => report({ node, message }) };
    }
    const check = (node) => {
      if (!String(node.value).startsWith('.')) return;
      const message = objection(from, layerOf(resolve(dirname(filename), node.value)));
      if (message) report({ node, message });
    };
    return { [SOURCES.join(', ')]: check };
  },
};
