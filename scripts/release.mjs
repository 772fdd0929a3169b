// Builds the release tarball, build-release/flashtrace-VERSION.tgz, with the addons prebuilt.
// Its compilers come from conda-forge, and it rebuilds only what has changed.
//
//   --lenient  only warn if ptxas serialises wgmma, or spills in a Hopper kernel
import {
  cpSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { join, relative, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { gunzipSync } from 'node:zlib';
import { buildCuda, buildHip, CPU_REMEDY, SOURCES } from './support/addons.mjs';
import { auditAddon } from './support/audit.mjs';
import { nodeHeaders } from './support/headers.mjs';
import { compileTypeScript, installDependencies } from './support/javascript.mjs';
import { answers, BuildError, JOBS, main, ROOT, run, step } from './support/steps.mjs';
import { provide } from './support/toolchains.mjs';

const MAX_BYTES = 60e6;
const OUT = 'build-release';
const PACKAGE = join(OUT, 'package');
const EXPORTS = 'scripts/support/exports.map';
// The systems of the glibc floor have a libstdc++ that is older than any of these compilers'.
const LINK_FLAGS = `-static-libstdc++ -static-libgcc -Wl,--version-script=${join(ROOT, EXPORTS)}`;

const { values: flags } = parseArgs({ options: { lenient: { type: 'boolean' } } });
const megabytes = (file) => `${(statSync(file).size / 1e6).toFixed(1)} MB`;
const TARGETS = {
  x64: { toolchain: 'gcc', machine: 'x86_64', backends: ['cpu', 'cuda', 'hip'] },
  arm64: { toolchain: 'gcc-arm64', machine: 'aarch64', backends: ['cpu', 'cuda'] },
};

function gnu(tool, arch) {
  const { toolchain, machine } = TARGETS[arch];
  return join(provide(toolchain), 'bin', `${machine}-conda-linux-gnu-${tool}`);
}

/** prebuildify starts by deleting build/, so it works in a folder of its own. */
function prebuildCpu(folder, arch) {
  const [CC, CXX, AR] = ['gcc', 'g++', 'ar'].map((tool) => gnu(tool, arch));
  const env = { CC, CXX, AR, LDFLAGS: LINK_FLAGS };
  const prebuildify = () => {
    rmSync(folder, { recursive: true, force: true });
    for (const path of [...SOURCES.cpu, 'package.json'])
      cpSync(path, join(folder, path), { recursive: true });
    symlinkSync(resolve('node_modules'), join(folder, 'node_modules'));
    const args = ['--napi', '--arch', arch, '--target', process.versions.node];
    run(resolve('node_modules/.bin/prebuildify'), args, CPU_REMEDY, {
      cwd: folder,
      env: { ...env, ...nodeHeaders(), JOBS },
    });
  };
  const sources = [...SOURCES.cpu, EXPORTS, join(provide(TARGETS[arch].toolchain), '.stamp')];
  step(`Building the CPU addon for ${arch}`, folder, sources, prebuildify, JSON.stringify(env));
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

/** CUDA's headers are the same on every processor, so nvcc keeps its own and needs only a runtime. */
function crossToArm() {
  const runtime = join(provide('gcc-arm64'), 'nvidia/cuda_runtime/lib');
  return {
    CMAKE_SYSTEM_NAME: 'Linux',
    CMAKE_SYSTEM_PROCESSOR: 'aarch64',
    CMAKE_CUDA_FLAGS: `--target-directory=x86_64-linux -L${runtime}`,
  };
}

function prebuildCuda(folder, arch) {
  const cuda = provide('cuda');
  const include = join(cuda, 'targets/x86_64-linux/include');
  console.error(`Building the CUDA addon for ${arch}…`);
  buildCuda(folder, {
    nvcc: join(cuda, 'bin/nvcc'),
    chips: '75;80;90;100;120;ptx',
    strict: !flags.lenient,
    ...cmakeOptions({
      CMAKE_CXX_COMPILER: gnu('g++', arch),
      CMAKE_CUDA_HOST_COMPILER: gnu('g++', arch),
      CUBLASLT_INCLUDE: include,
      NVRTC_INCLUDE: include,
      ...(arch === 'arm64' && crossToArm()),
    }),
  });
}

/** node-gyp-build takes any addon that lies beside the CPU's for it, so the others lie apart. */
const ADDONS = {
  cpu: {
    build: prebuildCpu,
    built: 'prebuilds/linux-*/flashtrace.node',
    packed: 'flashtrace.node',
  },
  cuda: {
    build: prebuildCuda,
    built: 'Release/flashtrace_cuda.node',
    packed: 'gpu/flashtrace_cuda.node',
  },
  hip: {
    build: prebuildHip,
    built: 'Release/flashtrace_hip.node',
    packed: 'gpu/flashtrace_hip.node',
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

const patchelf = (...args) => run(join(provide('gcc'), 'bin/patchelf'), args);
const hipRuntime = (major) => `libamdhip64.so.${major}`;
const folderOf = (backend, arch) => join(OUT, arch, backend);

function stageAddon(backend, arch) {
  const { built, packed } = ADDONS[backend];
  const file = join(PACKAGE, `prebuilds/linux-${arch}`, packed);
  cpSync(join(folderOf(backend, arch), built.replace('*', arch)), file);
  // conda-forge's g++ always writes its own folder there. Only setting it wipes the text.
  patchelf('--set-rpath', '', file);
  patchelf('--remove-rpath', file);
  run(gnu('strip', arch), ['--strip-all', file]);
  const audit = (staged, runtime) => {
    const glibc = auditAddon(staged, { readelf: gnu('readelf', arch), runtime });
    console.error(`${relative(PACKAGE, staged)}: ${megabytes(staged)}, needs glibc ${glibc}`);
  };
  if (backend !== 'hip') return audit(file);
  // ROCm 7's runtime has another name, and every symbol that the addon uses, at the same version.
  const second = file.replace(/\.node$/, '_rocm7.node');
  patchelf('--replace-needed', hipRuntime(6), hipRuntime(7), '--output', second, file);
  audit(file, hipRuntime(6));
  audit(second, hipRuntime(7));
}

/** libdeflate's gzip is 4% smaller than npm's. */
function recompress(tarball) {
  const gzip = join(provide('libdeflate'), 'bin/libdeflate-gzip');
  const archive = tarball.replace(/tgz$/, 'tar');
  writeFileSync(archive, gunzipSync(readFileSync(tarball)));
  run(gzip, ['-12', '-f', archive]);
  renameSync(`${archive}.gz`, tarball);
}

function pack() {
  const { stdout } = run('npm', ['pack', '--json', '--pack-destination', '..'], undefined, {
    cwd: PACKAGE,
  });
  const tarball = join(OUT, JSON.parse(stdout)[0].filename);
  recompress(tarball);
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
  const addons = Object.entries(TARGETS).flatMap(([arch, { backends }]) =>
    backends.map((backend) => [backend, arch]),
  );
  for (const [backend, arch] of addons) ADDONS[backend].build(folderOf(backend, arch), arch);
  stage();
  for (const [backend, arch] of addons) stageAddon(backend, arch);
  pack();
});
