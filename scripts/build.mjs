// Brings a checkout up to date: dependencies, TypeScript, the CPU addon and, where there are a GPU and
// its compiler, the CUDA or HIP addon. It runs before `npm install` has, so it imports only what Node has.
//
//   --cuda     build the CUDA addon even without a GPU, and fail if that fails
//   --hip      likewise for the HIP addon
//   --strict   also fail if ptxas serialises wgmma, or spills in a plain Hopper kernel
import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { availableParallelism } from 'node:os';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));
const { values: flags } = parseArgs({
  options: { cuda: { type: 'boolean' }, hip: { type: 'boolean' }, strict: { type: 'boolean' } },
});
const JOBS = String(availableParallelism());

class BuildError extends Error {}

/** Returns what the command printed, and shows it only if the command fails. */
function run(command, args, remedy) {
  const { status, error, stdout, stderr } = spawnSync(command, args, {
    encoding: 'utf8',
    maxBuffer: 1 << 28,
  });
  const log = error ? error.message : stdout + stderr;
  if (status !== 0) throw new BuildError(`${log}\n${command} failed. ${remedy}`);
  return log;
}

function fingerprint(paths) {
  const hash = createHash('sha256');
  for (const path of paths) {
    const files = statSync(path).isDirectory()
      ? readdirSync(path, { recursive: true }).map((name) => join(path, name))
      : [path];
    for (const file of files.sort())
      if (statSync(file).isFile()) hash.update(file).update(readFileSync(file));
  }
  return hash.digest('hex');
}

/** Calls `make` unless the stamp in `folder` says that it last succeeded on these very sources. */
function step(title, folder, sources, make, setting = '') {
  const stamp = join(folder, '.stamp');
  const current = fingerprint(sources) + setting;
  if (existsSync(stamp) && readFileSync(stamp, 'utf8') === current) return;
  console.error(`${title}…`);
  make(setting);
  mkdirSync(dirname(stamp), { recursive: true });
  writeFileSync(stamp, current);
}

/** Builds a GPU addon, and returns what the compilers printed. */
function cmake(backend, settings, remedy) {
  const cmakeJs = (...args) =>
    run('node_modules/.bin/cmake-js', [...args, '--out', `build-${backend}`], remedy);
  const all = Object.entries({ FLASHTRACE_BACKEND: backend, ...settings });
  cmakeJs('configure', ...all.map(([name, value]) => `--CD${name}=${value}`));
  return cmakeJs('build', '--parallel', JOBS);
}

function findNvcc() {
  const homes = [process.env.CUDA_HOME, '/usr/local/cuda'].filter(Boolean);
  const candidates = [
    process.env.CUDACXX,
    'nvcc',
    ...homes.map((home) => join(home, 'bin', 'nvcc')),
  ];
  return candidates.find((nvcc) => nvcc && spawnSync(nvcc, ['--version']).status === 0);
}

/** FLASHTRACE_CHIPS in CMakeLists.txt: the variable of that name, else this machine's GPUs, else all. */
function wantedChips() {
  if (process.env.FLASHTRACE_CHIPS) return process.env.FLASHTRACE_CHIPS.replaceAll(',', ';');
  const { stdout } = spawnSync('nvidia-smi', ['--query-gpu=compute_cap', '--format=csv,noheader'], {
    encoding: 'utf8',
  });
  const majors = stdout?.match(/^\d+(?=\.\d$)/gm) ?? [7, 8, 9, 10];
  return [...new Set(majors.map((major) => ({ 7: 75, 8: 80, 9: 90 })[major] ?? 'ptx'))].join(';');
}

function buildCuda(chips) {
  const nvcc = findNvcc();
  if (!nvcc)
    throw new BuildError(
      'nvcc was not found. Install the CUDA toolkit (12.5 or later), or set CUDA_HOME.',
    );
  process.env.CUDACXX = nvcc;
  const remedy =
    'The CUDA addon needs CMake 3.20 and the CUDA toolkit 12.5, or later ones, with cublasLt.h and nvrtc.h.';
  const log = cmake('cuda', { FLASHTRACE_CHIPS: chips }, remedy);
  // ptxas gives a serialised wgmma only as information, though it halves a kernel's speed.
  const losses = log
    .split('\n')
    .filter((line) => /Potential Performance Loss|Registers are spilled/.test(line));
  if (losses.length === 0) return;
  if (!flags.strict)
    return console.error(
      `This nvcc makes some kernels slower than they should be:\n${losses.join('\n')}`,
    );
  rmSync('build-cuda/CMakeFiles/flashtrace_cuda.dir/native/cuda/sm90', { recursive: true }); // So that the next build reports them again.
  throw new BuildError(losses.join('\n'));
}

function buildHip(rocm) {
  const within = (...paths) => paths.map((path) => join(rocm, path)).find(existsSync);
  const clang = process.env.HIPCXX ?? within('llvm/bin/clang++', 'bin/clang++');
  const bitcode = within('amdgcn/bitcode', 'lib/amdgcn/bitcode');
  if (!clang)
    throw new BuildError(`${rocm} has no clang++. Install ROCm (6.2 or later), or set ROCM_PATH.`);
  const settings = {
    CMAKE_HIP_COMPILER: clang,
    CMAKE_HIP_COMPILER_ROCM_ROOT: rocm,
    CMAKE_HIP_ARCHITECTURES: 'gfx90a;gfx942',
    CMAKE_HIP_FLAGS: `--rocm-path=${rocm}${bitcode ? ` --rocm-device-lib-path=${bitcode}` : ''}`,
  };
  cmake('hip', settings, 'The HIP addon needs CMake 3.21 and ROCm 6.2, or later ones.');
}

/** Each is built where one of its driver's files exists, or where its flag is given. */
const GPU_ADDONS = {
  cuda: { files: ['/dev/nvidiactl', '/dev/dxg'], build: buildCuda, setting: wantedChips },
  hip: {
    files: ['/dev/kfd'],
    build: buildHip,
    setting: () => process.env.ROCM_PATH ?? '/opt/rocm',
  },
};

const SHARED = ['native/common', 'native/binding', 'native/sources.json'];

try {
  step('Installing dependencies', 'node_modules', ['package-lock.json'], () => {
    run(
      'npm',
      ['ci', '--include=dev', '--ignore-scripts'],
      'Check that the npm registry can be reached.',
    );
  });
  step('Compiling TypeScript', 'dist', ['lib', 'tsconfig.json'], () => {
    rmSync('dist', { recursive: true, force: true });
    run('node_modules/.bin/tsc', [], 'Mend the errors above.');
  });
  step(
    'Building the CPU addon (about a minute)',
    'build',
    [...SHARED, 'native/cpu', 'binding.gyp'],
    () => {
      const remedy = 'The CPU addon needs a C++17 compiler, make and Python 3.';
      if (!existsSync('build/Makefile')) run('node_modules/.bin/node-gyp', ['configure'], remedy);
      run('node_modules/.bin/node-gyp', ['build', '--jobs', JOBS], remedy);
    },
  );
  for (const [backend, { files, build, setting }] of Object.entries(GPU_ADDONS)) {
    if (!flags[backend] && !files.some(existsSync)) continue;
    try {
      step(
        `Building the ${backend.toUpperCase()} addon (a few minutes)`,
        `build-${backend}`,
        [...SHARED, 'native/gpu', `native/${backend}`, 'CMakeLists.txt'],
        build,
        setting(),
      );
    } catch (error) {
      if (flags[backend] || !(error instanceof BuildError)) throw error;
      rmSync(`build-${backend}/Release`, { recursive: true, force: true }); // An older addon would not match.
      console.error(`${error.message}\nGoing on without the GPU.`);
    }
  }
} catch (error) {
  if (!(error instanceof BuildError)) throw error;
  console.error(error.message);
  process.exitCode = 1;
}
