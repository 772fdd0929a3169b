// Installs the last commit from a git URL, which builds it, on a machine that seems to have an NVIDIA
// GPU and whose nvcc compiles nothing.
import assert from 'node:assert/strict';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { ROOT } from '../support/process.mjs';
import { Project } from './project.mjs';

describe('an install from a git URL', () => {
  let project;
  before(() => {
    project = new Project();
    const commit = project.printedBy('git', ['-C', ROOT, 'rev-parse', 'HEAD']).trim();
    const url = `git+${pathToFileURL(ROOT).href.replace(/\/$/, '')}#${commit}`;
    project.env.NODE_OPTIONS = `--require "${join(ROOT, 'test/install/pretend-gpu.cjs')}"`;
    project.printedBy('npm', ['install', url], {
      CUDACXX: '/bin/true',
      MPICC: project.path('none'),
    });
  });
  after(() => project.remove());

  it('trains', () => project.assertTrains());

  it('says in info and in train why it left out CUDA, and how to add it', () => {
    const expected = /left it out: .*needs CMake.*\(CMake Error.*npm run build -- --cuda/;
    assert.match(project.backend('cuda').reason, expected);
    assert.match(/Not on a GPU: .*/.exec(project.flashtrace('train --steps 1'))[0], expected);
  });

  it('says why it left out HIP', function () {
    if (existsSync('/dev/kfd')) this.skip();
    assert.match(project.backend('hip').reason, /left it out: the machine had no AMD GPU/);
  });

  it('does not test the CPU in place of a GPU that does not work', () => {
    const { status, stderr } = project.run('npx', ['flashtrace', 'test']);
    assert.equal(status, 1);
    assert.match(stderr, /the GPU does not work.*left it out/);
  });

  it('says why it left out MPI', () => {
    assert.match(project.flashtrace('info'), /MPI shim .*left it out: the machine had no mpicc/);
  });

  it('runs the matrix', () => {
    assert.match(project.flashtrace('test --device cpu --grep valueDim'), /^60 passed, 0 failed$/m);
  });
});
