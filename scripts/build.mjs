// Brings a checkout up to date: dependencies, TypeScript, the CPU addon and, where there are a GPU and
// its compiler, the CUDA or HIP addon. It runs before `npm install` has, so it imports only what Node has.
//
//   --cuda     build the CUDA addon even without a GPU, and fail if that fails
//   --hip      likewise for the HIP addon
//   --strict   also fail if ptxas serialises wgmma, or spills in a Hopper kernel
//   --prepare  for npm, which has just installed the dependencies: also build the MPI shim if it can
import { spawnSync } from 'node:child_process';
import { existsSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { buildCuda, buildHip, buildMpi, CPU_REMEDY, SOURCES } from './support/addons.mjs';
import { nodeHeaders } from './support/headers.mjs';
import { compileTypeScript, installDependencies } from './support/javascript.mjs';
import { answers, BuildError, JOBS, main, run, step } from './support/steps.mjs';

const FLAGS = ['cuda', 'hip', 'strict', 'prepare'];
const { values: flags } = parseArgs({
  options: Object.fromEntries(FLAGS.map((name) => [name, { type: 'boolean' }])),
});

function findNvcc() {
  const homes = [process.env.CUDA_HOME, '/usr/local/cuda'].filter(Boolean);
  const candidates = [
    process.env.CUDACXX,
    'nvcc',
    ...homes.map((home) => join(home, 'bin', 'nvcc')),
  ];
  const found = candidates.find((nvcc) => nvcc && answers(nvcc, '--version'));
  if (found) return found;
  throw new BuildError(
    'nvcc was not found. Install the CUDA toolkit (12.5 or later), or set CUDA_HOME.',
  );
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

/** Each is built where one of its driver's files exists, or where its flag is given. */
const GPU_ADDONS = {
  cuda: {
    vendor: 'NVIDIA',
    files: ['/dev/nvidiactl', '/dev/dxg'],
    setting: wantedChips,
    build: (chips) => buildCuda('build-cuda', { nvcc: findNvcc(), chips, strict: flags.strict }),
  },
  hip: {
    vendor: 'AMD',
    files: ['/dev/kfd'],
    setting: () => process.env.ROCM_PATH ?? '/opt/rocm',
    build: (rocm) => buildHip('build-hip', { rocm, clang: process.env.HIPCXX }),
  },
};

function buildCpu() {
  const env = nodeHeaders();
  const nodeGyp = (...args) => run('node_modules/.bin/node-gyp', args, CPU_REMEDY, { env });
  if (!existsSync('build/Makefile')) nodeGyp('configure');
  nodeGyp('build', '--jobs', JOBS);
}

/** Returns why `build` failed, if it did, in one line. */
function attempt(title, folder, build) {
  try {
    build();
  } catch (error) {
    if (!(error instanceof BuildError)) throw error;
    rmSync(folder, { recursive: true, force: true }); // An older addon would not match.
    console.error(`${error}\nGoing on without ${title}.`);
    return error.summary();
  }
}

/** Returns why it was left out, if it was. */
function buildGpu(backend) {
  const { vendor, files, setting, build } = GPU_ADDONS[backend];
  const [title, folder] = [`the ${backend.toUpperCase()} addon`, `build-${backend}`];
  const update = () =>
    step(`Building ${title} (a few minutes)`, folder, SOURCES[backend], build, setting());
  if (flags[backend]) return update();
  if (!files.some(existsSync)) return `the machine had no ${vendor} GPU (no ${files[0]})`;
  return attempt(title, join(folder, 'Release'), update);
}

main(() => {
  if (!flags.prepare) installDependencies();
  compileTypeScript();
  step('Building the CPU addon (about a minute)', 'build', SOURCES.cpu, buildCpu);
  const omitted = { cuda: buildGpu('cuda'), hip: buildGpu('hip') };
  if (flags.prepare) {
    omitted.mpi = answers(process.env.MPICC ?? 'mpicc', '-show')
      ? attempt('the MPI shim', 'build-mpi', buildMpi)
      : 'the machine had no mpicc';
    for (const [name, reason] of Object.entries(omitted))
      if (reason) console.error(`Left out ${name.toUpperCase()}: ${reason}`);
  }
  // npm hides what an install prints, so lib/backend/omitted.ts tells the user later.
  writeFileSync('build/omitted.json', JSON.stringify(omitted));
});
