// The tools that a release and CI use, fetched from conda-forge into .toolchains/ at first need.
import { cpSync, mkdirSync, readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { BuildError, ROOT, run, step } from './steps.mjs';

export const GLIBC_FLOOR = '2.28';
const SYSROOT = `sysroot_linux-64=${GLIBC_FLOOR}`;

/** conda-forge has HIP's runtime and a clang for it, and only Debian has its headers. */
function addHipHeaders(prefix) {
  const cwd = join(prefix, 'apt');
  mkdirSync(join(cwd, 'partial'), { recursive: true });
  const remedy = "HIP's headers come from libamdhip64-dev, as Debian 12 has it.";
  // Lists of its own, so that it needs no root and finds the package on a fresh machine.
  const options = [`Dir::State::Lists=${cwd}`, 'Dir::Cache::pkgcache=', 'Dir::Cache::srcpkgcache='];
  for (const args of [['update'], ['download', 'libamdhip64-dev']])
    run('apt-get', ['-qq', ...options.map((option) => `-o${option}`), ...args], remedy, { cwd });
  const archive = readdirSync(cwd).find((name) => name.endsWith('.deb'));
  run('dpkg', ['-x', archive, '.'], remedy, { cwd });
  for (const folder of ['share/hip', 'include/hip'])
    cpSync(join(cwd, 'usr', folder), join(prefix, folder), { recursive: true });
  rmSync(cwd, { recursive: true });
}

/** The packages of `alone` come without their dependencies, which are large and not used. */
const TOOLCHAINS = {
  gcc: { packages: ['gxx_linux-64=13', SYSROOT, 'patchelf'] },
  cmake: { packages: ['cmake'] },
  cuda: {
    packages: ['cuda-version=12.9', 'cuda-nvcc-impl', 'cuda-cudart-static', 'cuda-nvrtc-dev'],
    alone: ['libcublas-dev=12.9.1.4'],
  },
  hip: {
    packages: [
      ...['hip-runtime-amd=6.3.3', 'rocm-device-libs=6.4.3', SYSROOT],
      ...['clangxx=19.1.7', 'lld=19.1.7', 'llvm-tools=19.1.7'],
    ],
    alone: ['clang-tools=19.1.7'],
    finish: addHipHeaders,
  },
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
  step(`Fetching ${name} from conda-forge`, prefix, [], fetch, [...packages, ...alone].join());
  return prefix;
}
