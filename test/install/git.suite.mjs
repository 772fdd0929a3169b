// Installs the last commit from a git URL, which builds it.
import assert from 'node:assert/strict';
import { existsSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { ROOT } from '../support/process.mjs';
import { Project } from './project.mjs';

describe('an install from a git URL', () => {
  let project;
  before(() => {
    project = new Project();
    const commit = project.printedBy('git', ['-C', ROOT, 'rev-parse', 'HEAD']).trim();
    const url = `git+${pathToFileURL(ROOT).href.replace(/\/$/, '')}#${commit}`;
    project.printedBy('npm', ['install', url], { MPICC: project.path('no-mpicc') });
  });
  after(() => project.remove());

  it('trains', () => project.assertTrains());

  for (const [backend, vendor, file] of [
    ['cuda', 'NVIDIA', '/dev/nvidiactl'],
    ['hip', 'AMD', '/dev/kfd'],
  ]) {
    it(`says why it left out ${backend}, and how to add it`, function () {
      if (existsSync(file)) this.skip();
      const expected = new RegExp(
        `left it out: the machine had no ${vendor} GPU.*npm run build -- --${backend}`,
      );
      assert.match(project.backend(backend).reason, expected);
      const { status, stderr } = project.run('npx', ['flashtrace', 'train', '--device', backend]);
      assert.equal(status, 1);
      assert.match(stderr, expected);
    });
  }

  it('says why it left out MPI', () => {
    assert.match(project.flashtrace('info'), /MPI shim .*left it out: the machine had no mpicc/);
  });

  it('runs the matrix', () => {
    assert.match(project.flashtrace('test --grep valueDim'), /^60 passed, 0 failed$/m);
  });
});
