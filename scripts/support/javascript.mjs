// The steps that come before any addon.
import { existsSync, rmSync } from 'node:fs';
import { run, step } from './steps.mjs';

export function installDependencies() {
  // npm packs no lock file, so an installed package that builds itself has only its manifest.
  const [source, ...command] = existsSync('package-lock.json')
    ? ['package-lock.json', 'ci']
    : ['package.json', 'install', '--no-package-lock'];
  step('Installing dependencies', 'node_modules', [source], () =>
    run(
      'npm',
      [...command, '--include=dev', '--ignore-scripts'],
      'Check that the npm registry can be reached.',
    ),
  );
}

export function compileTypeScript() {
  step('Compiling TypeScript', 'dist', ['lib', 'tsconfig.json'], () => {
    rmSync('dist', { recursive: true, force: true });
    run('node_modules/.bin/tsc', []);
  });
}
