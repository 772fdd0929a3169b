// The tools that a release and CI use, fetched into .toolchains/ at first need.
import { cpSync, mkdirSync, readdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { BuildError, ROOT, run, step } from './steps.mjs';

export const GLIBC_FLOOR = '2.28';
const SYSROOT = `sysroot_linux-64=${GLIBC_FLOOR}`;

/** Unpacks into `root` what `apt-get` downloads. It keeps its own lists, and so needs no root user. */
function unpackDebian(root, command, settings, remedy) {
  const cwd = join(root, 'apt');
  mkdirSync(join(cwd, 'partial'), { recursive: true });
  const caches = ['pkgcache=', 'srcpkgcache=', `archives=${cwd}`].map((it) => `Dir::Cache::${it}`);
  const options = [`Dir::State::Lists=${cwd}`, 'Debug::NoLocking=1', ...caches, ...settings];
  for (const args of [['update'], command])
    run('apt-get', ['-qq', ...options.map((option) => `-o${option}`), ...args], remedy, { cwd });
  for (const archive of readdirSync(cwd).filter((name) => name.endsWith('.deb')))
    run('dpkg', ['-x', archive, root], remedy, { cwd });
  rmSync(cwd, { recursive: true });
}

/** conda-forge has HIP's runtime and a clang for it, and only Debian has its headers. */
function addHipHeaders(prefix) {
  const root = join(prefix, 'debian');
  const remedy = "HIP's headers come from libamdhip64-dev, as Debian 12 has it.";
  unpackDebian(root, ['download', 'libamdhip64-dev'], [], remedy);
  for (const folder of ['share/hip', 'include/hip'])
    cpSync(join(root, 'usr', folder), join(prefix, folder), { recursive: true });
  rmSync(root, { recursive: true });
}

/** CUDA's static runtime, from NVIDIA's wheel. */
function addArmRuntime(prefix) {
  const options = '--no-deps --only-binary=:all: --platform=manylinux2014_aarch64'.split(' ');
  run(
    join(prefix, 'bin/pip'),
    ['install', ...options, '--target', prefix, 'nvidia-cuda-runtime-cu12==12.9.79'],
    'Check that PyPI can be reached.',
  );
}

/** Node and all that it loads, for qemu to run. Debian 12's Node is too old. */
function addArmNode(prefix) {
  const list = join(prefix, 'sources.list');
  writeFileSync(list, 'deb http://deb.debian.org/debian trixie main\n');
  const settings = [
    ...['APT::Architecture=arm64', 'APT::Architectures=arm64', 'Dir::State::Status=/dev/null'],
    ...[`Dir::Etc::SourceList=${list}`, 'Dir::Etc::SourceParts=/dev/null'],
  ];
  const command = ['install', '--download-only', '--no-install-recommends', 'nodejs'];
  unpackDebian(join(prefix, 'root'), command, settings, 'Node for arm64 comes from Debian 13.');
  symlinkSync('usr/lib', join(prefix, 'root/lib'));
}

/** The packages of `alone` come without their dependencies, which are large and not used. */
const TOOLCHAINS = {
  gcc: { packages: ['gxx_linux-64=13', SYSROOT, 'patchelf'] },
  'gcc-arm64': {
    packages: ['gxx_linux-aarch64=14', `sysroot_linux-aarch64=${GLIBC_FLOOR}`, 'pip'],
    finish: addArmRuntime,
  },
  qemu: { packages: ['qemu-execve-aarch64=10'], finish: addArmNode },
  libdeflate: { packages: ['libdeflate=1'] },
  cmake: { packages: ['cmake'] },
  cuda: {
    packages: ['cuda-version=12.9', 'cuda-nvcc-impl', 'cuda-cudart-static', 'cuda-nvrtc-dev'],
    alone: ['libcublas-dev=12.9.1.4'],
  },
  hip: {
    packages: [
      ...['hip-runtime-amd=6.3.3', 'rocm-device-libs=6.4.3', SYSROOT],
      ...['clangxx=20.1.8', 'lld=20.1.8', 'llvm-tools=20.1.8'],
    ],
    alone: ['clang-tools=20.1.8'],
    finish: addHipHeaders,
  },
  cuobjdump: { alone: ['cuda-cuobjdump=12.9'] },
  nvrtc: { packages: ['cuda-version=13.0', 'cuda-nvrtc=13.0.88'] },
  nccl: { alone: ['nccl=2.29.3.1'] },
  mpi: { packages: ['openmpi=5.0.10'] },
  format: { packages: ['clang-format=19'] },
  actionlint: { packages: ['actionlint=1.7'] },
};

/** Returns the toolchain's folder. */
export function provide(name) {
  if (!Object.hasOwn(TOOLCHAINS, name))
    throw new BuildError(
      `The toolchains are ${Object.keys(TOOLCHAINS).join(', ')}, but got ${name}.`,
    );
  const { packages = [], alone = [], finish } = TOOLCHAINS[name];
  const prefix = join(ROOT, '.toolchains', name);
  const micromamba = (verb, ...args) =>
    run(
      'micromamba',
      [verb, '--yes', '--prefix', prefix, '--override-channels', '--channel=conda-forge', ...args],
      'Check that micromamba is on the PATH, and that conda-forge can be reached.',
    );
  const fetch = () => {
    rmSync(prefix, { recursive: true, force: true });
    micromamba('create', ...packages);
    if (alone.length > 0) micromamba('install', '--no-deps', ...alone);
    finish?.(prefix);
  };
  step(`Fetching ${name}`, prefix, [], fetch, [...packages, ...alone].join());
  return prefix;
}
