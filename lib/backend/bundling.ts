// The addons are found from this package's own folder, which a bundle has left behind. This file
// loads first and imports nothing, since in an ES module bundle even a built-in `require` throws.
const isOwnFile =
  typeof __filename === 'string' && /[\\/]backend[\\/]bundling\.\w+$/.test(__filename);

if (!isOwnFile) {
  const message =
    'flashtrace cannot be bundled, since it loads native addons from its own folder. Mark it as external (for esbuild, --external:flashtrace), and deploy node_modules with the bundle';
  throw Object.assign(new Error(message), { code: 'MISSING_ADDON' });
}

export {};
