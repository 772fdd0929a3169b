// How each addon is built, for a checkout and for a release alike.
import { existsSync, mkdirSync, rmSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { answers, BuildError, JOBS, run } from './steps.mjs';

const SHARED = ['native/common', 'native/binding', 'native/sources.json'];

export const SOURCES = {
  cpu: [...SHARED, 'native/cpu', 'binding.gyp'],
  cuda: [...SHARED, 'native/gpu', 'native/cuda', 'CMakeLists.txt'],
  hip: [...SHARED, 'native/gpu', 'native/hip', 'CMakeLists.txt'],
};

export const CPU_REMEDY = 'The CPU addon needs a C++17 compiler, make and Python 3.';

/** Returns what the compilers printed. */
function cmake(folder, settings, env, remedy) {
  const cmakeJs = (...args) =>
    run('node_modules/.bin/cmake-js', [...args, '--out', folder], remedy, { env }).log;
  cmakeJs('configure', ...Object.entries(settings).map(([name, value]) => `--CD${name}=${value}`));
  return cmakeJs('build', '--parallel', JOBS);
}

/** With `strict`, it fails if ptxas serialises wgmma, or spills in a Hopper kernel. */
export function buildCuda(folder, { nvcc, chips, strict, settings, env }) {
  const log = cmake(
    folder,
    { FLASHTRACE_BACKEND: 'cuda', FLASHTRACE_CHIPS: chips, ...settings },
    { ...env, CUDACXX: nvcc },
    'The CUDA addon needs CMake 3.20 and the CUDA toolkit 12.5, or later ones, with cublasLt.h and nvrtc.h.',
  );
  // ptxas gives a serialised wgmma only as information, though it halves a kernel's speed.
  const losses = log
    .split('\n')
    .filter((line) => /Potential Performance Loss|Registers are spilled/.test(line))
    .join('\n');
  if (!losses) return;
  const verdict = new BuildError(
    'This nvcc makes those kernels slower than they should be.',
    losses,
  );
  // So that the next build reports them again.
  rmSync(join(folder, 'CMakeFiles/flashtrace_cuda.dir/native/cuda/sm90'), { recursive: true });
  if (strict) throw verdict;
  console.error(String(verdict));
}

export function buildHip(folder, { rocm, clang: chosen, settings, env }) {
  const within = (...paths) => paths.map((path) => join(rocm, path)).find(existsSync);
  const clang = chosen ?? within('llvm/bin/clang++', 'bin/clang++');
  const bitcode = within('amdgcn/bitcode', 'lib/amdgcn/bitcode');
  if (!clang)
    throw new BuildError(`${rocm} has no clang++. Install ROCm (6.2 or later), or set ROCM_PATH.`);
  // ROCm's clang knows gfx950 from 6.4 on.
  const chips = ['gfx90a', 'gfx942', 'gfx950'].filter((chip) =>
    answers(
      clang,
      '--target=amdgcn-amd-amdhsa',
      `-mcpu=${chip}`,
      '-nogpulib',
      '-E',
      '-xc',
      '/dev/null',
    ),
  );
  const all = {
    FLASHTRACE_BACKEND: 'hip',
    CMAKE_HIP_COMPILER: clang,
    CMAKE_HIP_COMPILER_ROCM_ROOT: rocm,
    CMAKE_HIP_ARCHITECTURES: chips.join(';'),
    CMAKE_HIP_FLAGS: `--rocm-path=${rocm}${bitcode ? ` --rocm-device-lib-path=${bitcode}` : ''}`,
    ...settings,
  };
  cmake(folder, all, env, 'The HIP addon needs CMake 3.21 and ROCm 6.2, or later ones.');
}

export function buildMpi() {
  const require = createRequire(import.meta.url);
  const { stdout } = run(
    process.env.MPICC ?? 'mpicc',
    ['-show'],
    'Install Open MPI or MPICH with its headers, and put mpicc on the PATH or name it in MPICC.',
  );
  // Only the wrapper's flags: the compiler that it names may be missing, or newer than Node's C++ library.
  const [, ...mpiFlags] = stdout.trim().split(/\s+/);
  const flags = [
    '-std=c++17 -O2 -Wall -Wextra -fPIC -shared -pthread -fvisibility=hidden -Inative',
    '-DNAPI_CPP_EXCEPTIONS -DNAPI_VERSION=8 -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX',
  ].flatMap((line) => line.split(' '));
  mkdirSync('build-mpi', { recursive: true });
  run(
    process.env.CXX ?? 'c++',
    [
      ...flags,
      ...['node-addon-api', 'node-api-headers'].map((name) => `-I${require(name).include_dir}`),
      ...(process.platform === 'darwin' ? ['-undefined', 'dynamic_lookup'] : []),
      ...['native/mpi/addon.cc', '-o', 'build-mpi/flashtrace_mpi.node', ...mpiFlags],
    ],
    'The MPI shim needs a C++17 compiler.',
  );
}
