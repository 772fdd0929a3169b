// Times our attention on the CPU beside PyTorch's, on as many threads, after checking what each
// computes.
import { setTimeout as sleep } from 'node:timers/promises';
import * as ft from 'flashtrace';
import { startPeer } from './peer.mjs';
import { check } from './plain.mjs';
import { table } from './report.mjs';

const WORKLOADS = [
  { batch: 8, length: 512 },
  { batch: 1, length: 4096 },
].flatMap((shape) => [false, true].map((causal) => ({ ...shape, heads: 8, dim: 64, causal })));
const PASSES = ['forward', 'backward'];
const ROUNDS = 5;

/** Only a turn's first run has to wake its threads, so a short pass gets several. */
const TURN_MILLISECONDS = 200;

/** A thread pool spins for a while after its work, on the cores that the other side needs next. */
const SETTLING_MILLISECONDS = 30;

const nameOf = ({ batch, length, causal }) => `[${batch}, ${length}]${causal ? ', causal' : ''}`;

/** The two passes on fresh inputs, checked. */
function prepare(workload) {
  const { batch, length, heads, dim, causal } = workload;
  const draw = (requiresGrad) => ft.randn([batch, length, heads, dim], { requiresGrad });
  const [leaves, dOut] = [[true, true, true].map(draw), draw(false)];
  const forward = () => ft.attention(...leaves, { causal });
  const out = forward();
  const backward = () => ft.grad(out, leaves, { gradOutputs: dOut, retainGraph: true });
  const described = { ...workload, name: nameOf(workload), kvHeads: heads, dtype: 'float32' };
  ft.scope(() => check(described, [...leaves, dOut], [out, ...backward()]));
  return { forward, backward };
}

function milliseconds(fn) {
  const start = performance.now();
  ft.scope(() => void fn());
  return performance.now() - start;
}

/** The two sides take turns, and the best run of each counts, as other load only ever adds time. */
async function measure(workload, peer) {
  const passes = prepare(workload);
  await peer?.ask({ workload });
  const sides = { ours: (pass) => milliseconds(passes[pass]) };
  if (peer) sides.torch = (pass) => peer.ask({ pass });
  const times = Object.fromEntries(Object.keys(sides).map((side) => [side, {}]));
  for (const pass of PASSES) {
    for (let round = 0; round < ROUNDS; round++) {
      for (const [side, time] of Object.entries(sides)) {
        await sleep(SETTLING_MILLISECONDS);
        const end = performance.now() + TURN_MILLISECONDS;
        do times[side][pass] = Math.min(times[side][pass] ?? Infinity, await time(pass));
        while (performance.now() < end);
      }
    }
  }
  return times;
}

/** Runs the suite, and gives its results as plain data for `reportCpu`. */
export async function measureCpu({ peers = true } = {}) {
  const { name: cpu, architecture, processors: threads } = ft.deviceInfo('cpu');
  const peer = peers ? await startPeer('cpu_peer.py', threads) : undefined;
  try {
    const rows = [];
    for (const workload of WORKLOADS)
      rows.push({ name: nameOf(workload), times: await ft.scope(() => measure(workload, peer)) });
    return { cpu, architecture, threads, torch: peer?.greeting, rows };
  } finally {
    peer?.stop();
  }
}

export function reportCpu({ cpu, architecture, threads, torch, rows }) {
  const eachPass = (format) => PASSES.map(format).join(' / ');
  const cells = ({ name, times }) => [
    name,
    ...Object.values(times).map((side) => eachPass((pass) => side[pass].toFixed(1))),
    ...(torch ? [eachPass((pass) => `${(times.torch[pass] / times.ours[pass]).toFixed(2)}×`)] : []),
  ];
  const header = ['tokens', 'flashtrace', ...(torch ? [`PyTorch ${torch}`, 'speed-up'] : [])];
  const title = `cpu: milliseconds, forward / backward, on ${cpu}, ${architecture}, ${threads} threads`;
  return `${title}\n\n${table(header, rows.map(cells))}`;
}
