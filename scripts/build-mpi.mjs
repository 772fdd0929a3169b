// Builds the MPI shim against the MPI whose mpicc is on the PATH, or that MPICC names.
import { buildMpi } from './support/addons.mjs';
import { main } from './support/steps.mjs';

main(buildMpi);
