// Writes the C++ headers that follow from the declarations in lib/backend/kernels.
import { writeFileSync } from 'node:fs';
import { compileTypeScript, installDependencies } from './support/javascript.mjs';
import { main } from './support/steps.mjs';

main(() => {
  installDependencies();
  compileTypeScript();
});
if (!process.exitCode) {
  const { GENERATED } = await import('./support/generated.mjs');
  for (const [path, text] of Object.entries(GENERATED)) writeFileSync(path, text);
}
