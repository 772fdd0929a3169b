// One rank of a job on emulated GPUs. It runs the function that its argument names, and prints the result.
import * as ft from 'flashtrace';

const sleep = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);

/** The losses of compiled steps of two layers, with the batch and the parameters split over the ranks. */
function moving({ rank, size, device }) {
  const mesh = ft.mesh({ data: size });
  const layers = [new ft.nn.Linear(8, 16), new ft.nn.GELU(), new ft.nn.Linear(16, 8)];
  const model = ft.distributed.fullyShard(new ft.nn.Sequential(...layers).to(device), mesh, 'data');
  const optimizer = new ft.optim.SGD(model.parameters(), { lr: 0.1, momentum: 0.9 });
  const step = ft.compile((x) => {
    optimizer.zeroGrad();
    const loss = ft.mseLoss(model.forward(x), x.sin());
    loss.backward();
    optimizer.step();
    return loss;
  });
  const batch = ft.markSharding(ft.zeros([8, 8], { device }), mesh, ['data', null]);
  const earlier = [];
  return Array.from({ length: 200 }, (_, i) =>
    ft.scope(() => {
      batch.copy_(ft.randn([8, 8]).to(device));
      // At steps of each rank's own, the batch is at an address that it has never had.
      const hasMoved = i % (17 + 6 * rank) === rank;
      if (hasMoved) earlier.push(ft.keep(batch.clone()));
      return step(hasMoved ? earlier.at(-1) : batch).item();
    }),
  );
}

/** The gradients of compiled causal attention, in rings of two over a 2 × 2 mesh. */
function ring({ size, device }) {
  const mesh = ft.mesh({ context: Math.min(size, 2), data: Math.ceil(size / 2) });
  const leaves = [0, 1, 2].map(() => new ft.nn.Parameter(ft.randn([2, 12, 1, 16]).to(device)));
  for (const leaf of leaves) ft.markSharding(leaf, mesh, ['data', 'context', null, null]);
  const gradients = ft.compile(() =>
    ft.grad(
      ft
        .attention(...leaves, { causal: true })
        .sin()
        .sum(),
      leaves,
    ),
  );
  return gradients().flatMap((gradient) => [...gradient.dataSync()]);
}

/** Captures a graph while the watchdog has a collective's event to ask about. */
function capturing({ device }) {
  const x = ft.ones([4], { device });
  const step = ft.compile(() => Array.from({ length: 20 }).reduce((y) => y.add(x), x));
  return Array.from({ length: 5 }, () =>
    ft.scope(() => {
      const sum = ft.ops.allReduce({ x, ranks: [0, 1] });
      return step().add(sum).sum().item();
    }),
  );
}

/** Rank 1 does `act` where rank 0 calls the collective `name`. */
const failing =
  (name, act) =>
  ({ rank, device }) => {
    const args = { x: ft.ones([4], { device }), ranks: [0, 1] };
    if (rank === 1) act(args);
    return ft.ops[name](name === 'sendRecv' ? { ...args, to: 1, from: 1 } : args).toArray();
  };

const JOBS = {
  training: (world) => [moving(world), ring(world)],
  capturing,
  killed: failing('allReduce', () => process.kill(process.pid, 'SIGKILL')),
  unconnected: failing('sendRecv', sleep),
  mismatched: failing('allReduce', (args) => ft.ops.allGather(args)),
};

const [name, device] = process.argv.slice(2);
// Fused kernels would each take the host's compiler seconds.
ft.setDeterministic(true);
const world = ft.distributed.init({ device });
ft.manualSeed(0);
console.log(JSON.stringify({ world, result: JOBS[name](world) }));
