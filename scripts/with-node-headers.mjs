// Runs a command that starts node-gyp, with the running Node's headers.
import { CPU_REMEDY } from './support/addons.mjs';
import { nodeHeaders } from './support/headers.mjs';
import { main, run } from './support/steps.mjs';

const [cwd, command, ...args] = [process.cwd(), ...process.argv.slice(2)];
main(() => run(command, args, CPU_REMEDY, { cwd, env: nodeHeaders() }));
