// Builds the MPI shim against the MPI whose mpicc is on the PATH, or that MPICC names.
import { spawnSync } from 'node:child_process';
import { mkdirSync } from 'node:fs';
import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));
const require = createRequire(import.meta.url);

function run(command, args, remedy) {
  const { status, error, stdout, stderr } = spawnSync(command, args, { encoding: 'utf8' });
  if (status === 0) return stdout;
  console.error(`${error?.message ?? stdout + stderr}\n${command} failed. ${remedy}`);
  process.exit(1);
}

// Only the wrapper's flags: the compiler that it names may be missing, or newer than Node's C++ library.
const [, ...mpiFlags] = run(
  process.env.MPICC ?? 'mpicc',
  ['-show'],
  'Install Open MPI or MPICH with its headers, and put mpicc on the PATH or name it in MPICC.',
)
  .trim()
  .split(/\s+/);

mkdirSync('build-mpi', { recursive: true });
run(
  process.env.CXX ?? 'c++',
  [
    ...'-std=c++17 -O2 -Wall -Wextra -fPIC -shared -pthread -fvisibility=hidden -Inative'.split(
      ' ',
    ),
    ...'-DNAPI_CPP_EXCEPTIONS -DNAPI_VERSION=8 -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX'.split(' '),
    ...['node-addon-api', 'node-api-headers'].map((name) => `-I${require(name).include_dir}`),
    ...(process.platform === 'darwin' ? ['-undefined', 'dynamic_lookup'] : []),
    ...['native/mpi/addon.cc', '-o', 'build-mpi/flashtrace_mpi.node', ...mpiFlags],
  ],
  'The MPI shim needs a C++17 compiler.',
);
