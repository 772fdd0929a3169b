// Each collective against the values that it must give, and the speed of a large one.
import * as ft from '../..';
import { COLLECTIVES } from '../../backend/world/collective';

const DTYPES = ['float32', 'bfloat16', 'float16', 'int32'] as const;
/** Odd, so that no part is aligned. */
const LENGTH = 1001;

/** What `rank` has at `index` of its part for `peer`. Sums over 256 ranks stay exact in bfloat16. */
const valueOf = (rank: number, peer: number, index: number): number =>
  Number(((rank + 1) * (index + 3) + (peer + 2) * index * index) % 257 < 100);

/** For each, the value at `index` of the result's part number `part`. */
function expectations({ rank, size }: ft.distributed.World) {
  const ranks = [...Array(size).keys()];
  const sum = (peer: number, index: number): number =>
    ranks.reduce((total, other) => total + valueOf(other, peer, index), 0);
  return {
    allReduce: sum,
    allGather: (part: number, index: number) => valueOf(part, 0, index),
    reduceScatter: (_: number, index: number) => sum(rank, index),
    allToAll: (part: number, index: number) => valueOf(part, rank, index),
    sendRecv: (part: number, index: number) => valueOf((rank + size - 1) % size, part, index),
  };
}

export const CHECKED = COLLECTIVES.filter((name) => name !== 'wait');

/** Gives what is wrong on this rank, if anything. */
export function checkCollective(
  name: (typeof CHECKED)[number],
  world: ft.distributed.World,
): string | undefined {
  const { rank, size, device } = world;
  const ranks = [...Array(size).keys()];
  const values = ranks.map((peer) =>
    Array.from({ length: LENGTH }, (_, i) => valueOf(rank, peer, i)),
  );
  const peers = name === 'sendRecv' && { to: (rank + 1) % size, from: (rank + size - 1) % size };
  const expected = expectations(world)[name];
  const faults = DTYPES.flatMap((dtype) => {
    const x = ft.tensor(name === 'allGather' ? values[0] : values, { dtype, device });
    const actual = (ft.ops[name]({ x, ranks, ...peers }) as ft.Tensor).dataSync();
    const wanted = (at: number): number => expected(Math.floor(at / LENGTH), at % LENGTH);
    const wrong = actual.findIndex((value, at) => value !== wanted(at));
    return wrong < 0
      ? []
      : `${dtype} element ${wrong} is ${actual[wrong]}, and not ${wanted(wrong)}`;
  });
  return faults.at(0);
}

const REPEATS = 5;

/** The bus bandwidth of an all-reduce, as NCCL's own tests define it. */
export function measureBandwidth({ size, device }: ft.distributed.World): string {
  const mebibytes = device === 'cpu' ? 4 : 128;
  const x = ft.zeros([mebibytes << 18], { device });
  const ranks = [...Array(size).keys()];
  const timeOf = (repeats: number): number => {
    const start = performance.now();
    for (let i = 0; i < repeats; i++) (ft.ops.allReduce({ x, ranks }) as ft.Tensor).dispose();
    ft.distributed.barrier();
    return (performance.now() - start) / repeats / 1000;
  };
  // The first one connects the ranks.
  timeOf(1);
  const bytes = (mebibytes * 2 ** 20 * 2 * (size - 1)) / size;
  return `${(bytes / timeOf(REPEATS) / 1e9).toPrecision(3)} GB/s of bus bandwidth in an all-reduce of ${mebibytes} MiB`;
}
