// Fetches the named toolchains into .toolchains/, unless they are there.
import { main } from './support/steps.mjs';
import { provide } from './support/toolchains.mjs';

main(() => process.argv.slice(2).forEach(provide));
