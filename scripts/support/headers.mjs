// Points node-gyp at the headers that come with the running Node, so that it downloads none.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { BuildError } from './steps.mjs';

/** The variables for node-gyp, or for a tool that starts it. A user's own `nodedir` setting wins. */
export function nodeHeaders() {
  if (process.env.npm_config_nodedir) return {};
  const prefix = join(process.execPath, '../..');
  const folder = join(prefix, 'include/node');
  if (existsSync(join(folder, 'common.gypi'))) return { npm_config_nodedir: prefix };
  throw new BuildError(
    `Node's headers are not in ${folder}. Install them (libnode-dev on Debian and Ubuntu, nodejs-devel on Fedora), or set npm_config_nodedir to a folder that has include/node.`,
  );
}
