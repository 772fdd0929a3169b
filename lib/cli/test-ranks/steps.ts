// A few training steps of a small transformer block under each sharding, against the same on one device.
import * as ft from '../..';

const [WIDTH, HEAD_DIM, STEPS] = [32, 16, 3];
const TOLERANCE = 1e-3;

/** Its sizes are multiples of the number of ranks, so that it can be split in every way. */
class Block extends ft.nn.Module {
  readonly query: ft.nn.Linear;
  readonly keyValue: ft.nn.Linear;
  readonly output: ft.nn.Linear;

  constructor(heads: number, kvHeads: number) {
    super();
    this.query = new ft.nn.Linear(WIDTH, heads * HEAD_DIM);
    this.keyValue = new ft.nn.Linear(WIDTH, kvHeads * 2 * HEAD_DIM);
    this.output = new ft.nn.Linear(heads * HEAD_DIM, WIDTH);
  }

  override forward(x: ft.Tensor): ft.Tensor {
    const [batch, length] = x.shape;
    const q = this.query.forward(x).view([batch, length, -1, HEAD_DIM]);
    const kv = this.keyValue.forward(x).view([batch, length, -1, 2 * HEAD_DIM]);
    const [k, v] = kv.split(HEAD_DIM, 3);
    return this.output.forward(ft.attention(q, k, v, { causal: true }).flatten(2));
  }
}

interface Plan {
  readonly input: ft.PartitionSpec;
  /** With one key head, the ranks cannot share out the heads, and so form a ring. */
  readonly oneKeyHead?: boolean;
  readonly shard?: (block: Block, mesh: ft.Mesh) => void;
}

export const PLANS: Record<string, Plan> = {
  'a split batch': { input: ['all', null, null] },
  fullyShard: {
    input: ['all', null, null],
    shard: (block, mesh) => ft.distributed.fullyShard(block, mesh, 'all'),
  },
  'split heads': {
    input: [null, null, null],
    shard({ query, keyValue, output }, mesh) {
      for (const { weight } of [query, keyValue]) ft.markSharding(weight, mesh, ['all', null]);
      ft.markSharding(output.weight, mesh, [null, 'all']);
    },
  },
  'a split sequence': { input: [null, 'all', null] },
  'ring attention': { input: [null, 'all', null], oneKeyHead: true },
};

/** The losses, and then the weights. With a mesh, the step is sharded and compiled. */
function train(plan: Plan, { size, device }: ft.distributed.World, mesh?: ft.Mesh): number[] {
  ft.manualSeed(1);
  const block = new Block(size, plan.oneKeyHead ? 1 : size).to(device);
  if (mesh) plan.shard?.(block, mesh);
  const optimizer = new ft.optim.SGD(block.parameters(), { lr: 1, momentum: 0.9 });
  const eager = (x: ft.Tensor): ft.Tensor => {
    optimizer.zeroGrad();
    const loss = ft.mseLoss(block.forward(x), x);
    loss.backward();
    optimizer.step();
    return loss;
  };
  const step = mesh ? ft.compile(eager) : eager;
  const shape = [2, 8, WIDTH].map((length, dim) => (plan.input[dim] ? length * size : length));
  const losses = Array.from({ length: STEPS }, () => {
    const x = ft.randn(shape, { device });
    return Number(step(mesh ? ft.markSharding(x, mesh, plan.input) : x).item());
  });
  return [...losses, ...block.parameters().flatMap((weight) => Array.from(weight.dataSync()))];
}

/** Gives what is wrong on this rank, if anything. */
export function checkStep(plan: Plan, world: ft.distributed.World): string | undefined {
  const expected = train(plan, world);
  const actual = train(plan, world, ft.mesh({ all: world.size }));
  const wrong = actual.findIndex((value, i) => !(Math.abs(value - expected[i]) <= TOLERANCE));
  if (wrong < 0) return undefined;
  const name = wrong < STEPS ? `the loss of step ${wrong + 1}` : 'a weight';
  return `${name} is ${actual[wrong]}, and on one device ${expected[wrong]}`;
}
