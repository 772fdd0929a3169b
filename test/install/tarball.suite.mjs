// Installs what `npm run release` built, with no network, no scripts and no compiler.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, readFileSync, symlinkSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { provide } from '../../scripts/support/toolchains.mjs';
import { copyModel, fixture } from '../support/models.mjs';
import { ROOT } from '../support/process.mjs';
import { Project, TARBALL } from './project.mjs';

const read = (file) => readFileSync(join(ROOT, file), 'utf8');
const tool = (name) => join(ROOT, 'node_modules', '.bin', name);
const which = (name) => execFileSync('which', [name], { encoding: 'utf8' }).trim();

describe('an install from the tarball', () => {
  let project;
  before(() => {
    assert.ok(existsSync(TARBALL), `${TARBALL} is missing. Run npm run release`);
    project = new Project();
    mkdirSync(project.path('bin'));
    for (const name of ['node', 'npm', 'npx', 'sh'])
      symlinkSync(which(name), project.path('bin', name));
    Object.assign(project.env, { PATH: project.path('bin'), HOME: project.path('home') });
    const offline = ['--offline', '--cache', project.path('empty-cache')];
    project.printedBy('npm', ['install', '--ignore-scripts', ...offline, TARBALL]);
  });
  after(() => project?.remove());

  it('trains', () => project.assertTrains());

  it('fine-tunes a pretrained model on Parquet, and chats with the result', () => {
    copyModel('llama-3', project.path('model'));
    cpSync(fixture('lora', 'chats.parquet'), project.path('chats.parquet'));
    const log = project.flashtrace(
      'finetune model chats.parquet tuned --lora 2 --lr 0.01 --held-out 0.1',
    );
    assert.match(log, /^Held-out loss .*\nSaved tuned/m);
    assert.match(project.flashtrace('generate tuned fox --max-new-tokens 3'), /\n$/);
  });

  it('is one instance by import and by require', () => {
    const program = `import { attention } from 'flashtrace';
      import { createRequire } from 'node:module';
      console.log(typeof attention, createRequire(process.cwd() + '/')('flashtrace').attention === attention);`;
    assert.equal(
      project.printedBy('node', ['--input-type=module', '-e', program]),
      'function true\n',
    );
  });

  it('has types for both', () => {
    cpSync(join(ROOT, 'test/package/consumer'), project.path('consumer'), { recursive: true });
    project.printedBy(tool('tsc'), ['--project', 'consumer']);
  });

  it('passes publint', () => void project.printedBy(tool('publint'), ['--strict', TARBALL]));
  it('passes arethetypeswrong', () => void project.printedBy(tool('attw'), [TARBALL]));

  it('runs the sample of docs/install.md', () => {
    const [, sample] = /```js\n(.*?)```/s.exec(read('docs/install.md'));
    assert.match(project.printedBy('node', ['--input-type=module', '-e', sample]), /^cpu works$/m);
  });

  it('runs the matrix', () => {
    assert.match(project.flashtrace('test --grep valueDim'), /^60 passed, 0 failed$/m);
    assert.match(project.flashtrace('test --grep random --runs 2'), /^3 passed, 0 failed$/m);
  });

  it('loads the whole benchmark, which then asks for a GPU', () => {
    const hidden = { CUDA_VISIBLE_DEVICES: '', HIP_VISIBLE_DEVICES: '' };
    const { status, stderr } = project.run('npx', ['flashtrace', 'bench', 'dense'], hidden);
    assert.equal(status, 1);
    assert.match(stderr, /needs a GPU/);
  });

  it('has a HIP addon that loads with ROCm, and asks for ROCm without it', () => {
    const ROCM_PATH = provide('hip');
    const { libraries } = project.backend('hip', {
      ROCM_PATH,
      LD_LIBRARY_PATH: join(ROCM_PATH, 'lib'),
    });
    assert.ok(libraries.find(({ name }) => name === 'hipRTC').available);
    if (!existsSync('/opt/rocm')) assert.match(project.backend('hip').reason, /needs ROCm 6 or 7/);
  });

  it("has a HIP addon that loads with a runtime of ROCm 7's name", () => {
    const [lib, renamed] = [join(provide('hip'), 'lib'), project.path('rocm7', 'libamdhip64.so.7')];
    cpSync(join(lib, 'libamdhip64.so.6'), renamed, { dereference: true });
    const patchelf = (...args) => execFileSync(join(provide('gcc'), 'bin/patchelf'), args);
    patchelf('--set-soname', basename(renamed), renamed);
    patchelf('--set-rpath', lib, renamed);
    const { libraries } = project.backend('hip', { LD_LIBRARY_PATH: `${dirname(renamed)}:${lib}` });
    assert.equal(libraries.find(({ name }) => name === 'HIP runtime').path, renamed);
  });

  for (const arch of ['x64', 'arm64'])
    it(`has code for every NVIDIA chip on ${arch}`, () => {
      const addon = `node_modules/flashtrace/prebuilds/linux-${arch}/gpu/flashtrace_cuda.node`;
      const listed = project.printedBy(join(provide('cuobjdump'), 'bin/cuobjdump'), [
        '-lelf',
        addon,
      ]);
      const chips = [...new Set(listed.match(/(?<=\.sm_)\w+/g))];
      assert.deepEqual(chips.sort(), ['100', '120', '75', '80', '90', '90a']);
    });

  describe("NVIDIA's libraries", () => {
    const [COMMAND, TARGET] = /pip install --target ~\/(\S+).*/.exec(read('README.md'));
    const library = (wanted, env) =>
      project.backend('cuda', env).libraries.find(({ name }) => name === wanted);
    const nvrtcOf = (toolchain, major) => join(provide(toolchain), 'lib', `libnvrtc.so.${major}`);

    /** A library with that one function, which stands in for one that is too large or needs a GPU. */
    function standIn(file, source) {
      mkdirSync(dirname(file), { recursive: true });
      execFileSync('cc', ['-shared', '-fPIC', '-xc', '-', '-o', file], { input: source });
    }

    function driverOf(cuda) {
      const folder = project.path(`driver-${cuda}`);
      standIn(
        join(folder, 'libcuda.so.1'),
        `int cuDriverGetVersion(int* v) { *v = ${cuda}; return 0; }`,
      );
      return { LD_LIBRARY_PATH: folder };
    }

    /** A home in which NVRTC 12 and 13 lie as pip puts them, and cannot find their built-ins unaided. */
    let home;
    before(() => {
      home = { HOME: project.path('pip-home') };
      for (const [toolchain, release, folder] of [
        ['cuda', '12.9', 'cuda_nvrtc'],
        ['nvrtc', '13.0', 'cu13'],
      ]) {
        const nvrtc = nvrtcOf(toolchain, parseInt(release));
        const placed = (file) => join(home.HOME, TARGET, 'nvidia', folder, 'lib', basename(file));
        for (const file of [nvrtc, join(dirname(nvrtc), `libnvrtc-builtins.so.${release}`)])
          cpSync(file, placed(file), { dereference: true });
        execFileSync(join(provide('gcc'), 'bin/patchelf'), ['--remove-rpath', placed(nvrtc)]);
      }
      cpSync(join(ROOT, 'test/install/compile-mods.mjs'), project.path('compile-mods.mjs'));
    });

    it("names the README's command when they are hidden", () => {
      const hidden = {
        FLASHTRACE_CUBLASLT: project.path('none'),
        FLASHTRACE_NVRTC: project.path('none'),
      };
      for (const name of ['cuBLASLt', 'NVRTC']) {
        const { reason } = library(name, hidden);
        assert.ok(reason.includes(`"${COMMAND}"`), reason);
      }
    });

    for (const [driver, compiler] of [
      [12020, 'NVRTC 12.9'],
      [13000, 'NVRTC 13.0'],
    ]) {
      it(`compiles mods with ${compiler}, from that command's folder, under a driver of version ${driver}`, () => {
        const printed = project.printedBy('node', ['compile-mods.mjs'], {
          ...home,
          ...driverOf(driver),
        });
        assert.equal(printed, `${compiler} 90,75,80\n`);
      });
    }

    it('refuses an NVRTC whose code the driver cannot load', () => {
      const { reason } = library('NVRTC', {
        ...driverOf(12020),
        FLASHTRACE_NVRTC: nvrtcOf('nvrtc', 13),
      });
      assert.match(reason, /driver supports CUDA 12, and cannot load the code of NVRTC 13\.0/);
    });

    it('takes the newest cuBLASLt that the driver runs', () => {
      const files = [
        ['cublas', 12],
        ['cu13', 13],
      ].map(([folder, major]) =>
        join(home.HOME, TARGET, 'nvidia', folder, 'lib', `libcublasLt.so.${major}`),
      );
      for (const file of files) standIn(file, 'void cublasLtCreate(void) {}');
      const taken = [12020, 13000].map((driver) =>
        library('cuBLASLt', { ...home, ...driverOf(driver) }),
      );
      assert.deepEqual(
        taken.map(({ path }) => path),
        files,
      );
      assert.match(taken[0].reason, /has no cublasLtDestroy/);
    });

    it('finds NCCL in a conda prefix', () => {
      const { available, version } = library('NCCL', {
        CONDA_PREFIX: provide('nccl'),
        LD_LIBRARY_PATH: join(provide('cuda'), 'lib'), // For the newer libstdc++ that it needs.
      });
      assert.deepEqual([available, version], [true, '2.29.3']);
    });
  });
});
