// A user's project, outside the checkout.
import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { mkdtempSync, readFileSync, realpathSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { ROOT } from '../support/process.mjs';

const { version } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));
export const TARBALL = join(ROOT, 'build-release', `flashtrace-${version}.tgz`);

/** This process's environment, less all that leads to the checkout or to its toolchains. */
const OWN =
  /^(FLASHTRACE_|CUDA_HOME|CONDA_|VIRTUAL_ENV|ROCM_|LD_LIBRARY_PATH|npm_(?!config_)|npm_config_local_prefix)/;
const INHERITED = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => !OWN.test(name)),
);

export class Project {
  folder = realpathSync(mkdtempSync(join(tmpdir(), 'flashtrace-')));
  env = { ...INHERITED, FLASHTRACE_CACHE_DIR: this.path('kernels') };

  path(...names) {
    return join(this.folder, ...names);
  }

  run(command, args, env) {
    const options = { cwd: this.folder, env: { ...this.env, ...env }, encoding: 'utf8' };
    return spawnSync(command, args, options);
  }

  /** The command must succeed. */
  printedBy(command, args, env) {
    const { status, error, stdout, stderr } = this.run(command, args, env);
    assert.equal(status, 0, `${error ?? stdout + stderr}`);
    return stdout;
  }

  flashtrace(args, env) {
    return this.printedBy(this.path('node_modules/.bin/flashtrace'), args.split(' '), env);
  }

  /** What `flashtrace info` says of a backend. */
  backend(wanted, env) {
    const { backends } = JSON.parse(this.flashtrace('info --json', env));
    return backends.find(({ name }) => name === wanted);
  }

  assertTrains() {
    const printed = this.flashtrace('train --steps 100');
    const loss = Number(/^Validation loss (\S+)$/m.exec(printed)[1]);
    const characters = Number(/(\d+) distinct$/m.exec(printed)[1]);
    assert.ok(loss < 0.75 * Math.log(characters), printed);
  }

  remove() {
    rmSync(this.folder, { recursive: true });
  }
}
