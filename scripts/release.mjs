// Builds the release tarball, build-release/flashtrace-VERSION.tgz, with the three addons prebuilt.
// Its compilers come from conda-forge, and it rebuilds only what has changed.
//
//   --lenient  only warn if ptxas serialises wgmma, or spills in a Hopper kernel
import { cpSync, readFileSync, rmSync, statSync, symlinkSync, writeFileSync } from 'node:fs';
import { join, relative, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { buildCuda, buildHip, CPU_REMEDY, SOURCES } from './support/addons.mjs';
import { auditAddon } from './support/audit.mjs';
import { nodeHeaders } from './support/headers.mjs';
import { compileTypeScript, installDependencies } from './support/javascript.mjs';
import { answers, BuildError, JOBS, main, ROOT, run, step } from './support/steps.mjs';
import { provide } from './support/toolchains.mjs';

const MAX_BYTES = 60e6;
const OUT = 'build-release';
const PACKAGE = join(OUT, 'package');
const PREBUILDS = 'prebuilds/linux-x64';
const EXPORTS = 'scripts/support/exports.map';
// The systems of the glibc floor have a libstdc++ that is older than any of these compilers'.
const LINK_FLAGS = `-static-libstdc++ -static-libgcc -Wl,--version-script=${join(ROOT, EXPORTS)}`;

const { values: flags } = parseArgs({ options: { lenient: { type: 'boolean' } } });
const megabytes = (file) => `${(statSync(file).size / 1e6).toFixed(1)} MB`;
const gnu = (tool) => join(provide('gcc'), 'bin', `x86_64-conda-linux-gnu-${tool}`);

/** prebuildify starts by deleting build/, so it works in a folder of its own. */
function prebuildCpu(folder) {
  const env = { CC: gnu('gcc'), CXX: gnu('g++'), AR: gnu('ar'), LDFLAGS: LINK_FLAGS };
  const prebuildify = () => {
    rmSync(folder, { recursive: true, force: true });
    for (const path of [...SOURCES.cpu, 'package.json'])
      cpSync(path, join(folder, path), { recursive: true });
    symlinkSync(resolve('node_modules'), join(folder, 'node_modules'));
    const args = ['--napi', '--target', process.versions.node];
    run(resolve('node_modules/.bin/prebuildify'), args, CPU_REMEDY, {
      cwd: folder,
      env: { ...env, ...nodeHeaders(), JOBS },
    });
  };
  const sources = [...SOURCES.cpu, EXPORTS, join(provide('gcc'), '.stamp')];
  step('Building the CPU addon', folder, sources, prebuildify, JSON.stringify(env));
}

function cmakeOptions(settings) {
  return {
    settings: { CMAKE_MODULE_LINKER_FLAGS: LINK_FLAGS, ...settings },
    env: answers('cmake', '--version')
      ? {}
      : { PATH: `${process.env.PATH}:${provide('cmake')}/bin` },
  };
}

function prebuildHip(folder) {
  const rocm = provide('hip');
  console.error('Building the HIP addon…');
  buildHip(folder, { rocm, ...cmakeOptions({ CMAKE_CXX_COMPILER: join(rocm, 'bin/clang++') }) });
}

function prebuildCuda(folder) {
  const cuda = provide('cuda');
  const include = join(cuda, 'targets/x86_64-linux/include');
  console.error('Building the CUDA addon…');
  buildCuda(folder, {
    nvcc: join(cuda, 'bin/nvcc'),
    chips: '75;80;90;100;120;ptx',
    strict: !flags.lenient,
    ...cmakeOptions({
      CMAKE_CXX_COMPILER: gnu('g++'),
      CMAKE_CUDA_HOST_COMPILER: gnu('g++'),
      CUBLASLT_INCLUDE: include,
      NVRTC_INCLUDE: include,
    }),
  });
}

/** node-gyp-build takes any addon that lies beside the CPU's for it, so the others lie apart. */
const ADDONS = {
  cpu: { build: prebuildCpu, built: `${PREBUILDS}/flashtrace.node`, packed: 'flashtrace.node' },
  cuda: {
    build: prebuildCuda,
    built: 'Release/flashtrace_cuda.node',
    packed: 'gpu/flashtrace_cuda.node',
  },
  hip: {
    build: prebuildHip,
    built: 'Release/flashtrace_hip.node',
    packed: 'gpu/flashtrace_hip.node',
    runtime: 'libamdhip64.so.6',
  },
};

/** The package's files, less this checkout's own addons, with its dependencies inside it. */
function stage() {
  const manifest = JSON.parse(readFileSync('package.json', 'utf8'));
  const [, ...dependencies] = run('npm', ['ls', '--all', '--omit=dev', '--parseable'])
    .stdout.trim()
    .split('\n')
    .map((folder) => relative(ROOT, folder));
  manifest.files = manifest.files.filter((path) => !/^build\b/.test(path));
  manifest.bundleDependencies = Object.keys(manifest.dependencies);
  delete manifest.scripts.prepare;

  rmSync(PACKAGE, { recursive: true, force: true });
  for (const path of [...manifest.files, ...dependencies, 'README.md', 'LICENSE'])
    if (path !== 'prebuilds' && !path.startsWith('!'))
      cpSync(path, join(PACKAGE, path), { recursive: true });
  writeFileSync(join(PACKAGE, 'package.json'), `${JSON.stringify(manifest, null, 2)}\n`);
}

function stageAddon(backend, { built, packed, runtime }) {
  const file = join(PACKAGE, PREBUILDS, packed);
  cpSync(join(OUT, backend, built), file);
  // conda-forge's g++ always writes its own folder there. Only setting it wipes the text.
  for (const args of [['--set-rpath', ''], ['--remove-rpath']])
    run(join(provide('gcc'), 'bin/patchelf'), [...args, file]);
  run(gnu('strip'), ['--strip-all', file]);
  const glibc = auditAddon(file, { readelf: gnu('readelf'), runtime });
  console.error(`${backend} addon: ${megabytes(file)}, needs glibc ${glibc}`);
}

function pack() {
  const { stdout } = run('npm', ['pack', '--json', '--pack-destination', '..'], undefined, {
    cwd: PACKAGE,
  });
  const tarball = join(OUT, JSON.parse(stdout)[0].filename);
  const size = megabytes(tarball);
  if (statSync(tarball).size <= MAX_BYTES) return console.log(`${tarball}: ${size}`);
  rmSync(tarball);
  throw new BuildError(`The tarball has ${size}, and the limit is ${MAX_BYTES / 1e6} MB.`);
}

main(() => {
  if (`${process.platform}-${process.arch}` !== 'linux-x64')
    throw new BuildError(
      `A release is built on linux-x64, but this is ${process.platform}-${process.arch}.`,
    );
  installDependencies();
  compileTypeScript();
  for (const [backend, { build }] of Object.entries(ADDONS)) build(join(OUT, backend));
  stage();
  for (const [backend, addon] of Object.entries(ADDONS)) stageAddon(backend, addon);
  pack();
});
