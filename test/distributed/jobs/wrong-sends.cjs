// Plants a fault: what rank 1 receives from a sendRecv is all zeros.
const { Mpi } = require('../../../dist/backend/world/mpi.js');

const { start } = Mpi.prototype;
Mpi.prototype.start = function (collective, ...rest) {
  const wait = start.call(this, collective, ...rest);
  const isWrong = collective.kind === 'sendRecv' && process.env.OMPI_COMM_WORLD_RANK === '1';
  return isWrong ? () => wait().fill(0) : wait;
};
