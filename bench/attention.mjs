// npm run bench -- [SUITE...] [--json FILE] [--no-peers]
//
// Times our attention and PyTorch's on one GPU, turn about, and prints Markdown tables. The suites are
// dense, shapes, options, gallery, causal, documents and decode. The peers need a python3
// (or $PYTHON) that has PyTorch with CUDA.
import { spawn } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { measure } from './measure.mjs';
import { report } from './report.mjs';
import { WORKLOADS } from './workloads.mjs';

function fail(message) {
  console.error(message);
  process.exit(1);
}

async function startPeers() {
  const python = process.env.PYTHON ?? 'python3';
  const stopped = () =>
    fail(
      `${python} did not run the peers. Set PYTHON to one that has PyTorch with CUDA, or pass --no-peers.`,
    );
  const child = spawn(python, [fileURLToPath(new URL('peers.py', import.meta.url))], {
    stdio: ['pipe', 'pipe', 'inherit'],
  }).on('error', stopped);
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  const answer = async () => JSON.parse((await lines.next()).value ?? stopped());
  return {
    versions: await answer(),
    measure: (workload, peer) => (
      child.stdin.write(`${JSON.stringify({ workload, peer })}\n`),
      answer()
    ),
    stop: () => child.stdin.end(),
  };
}

const { values: flags, positionals: suites } = parseArgs({
  allowPositionals: true,
  options: { json: { type: 'string' }, 'no-peers': { type: 'boolean' } },
});
const known = [...new Set(WORKLOADS.map(({ suite }) => suite))];
for (const suite of suites)
  if (!known.includes(suite)) fail(`The suites are ${known.join(', ')}, but got ${suite}.`);
const device = ft.bestDevice();
if (device === 'cpu') fail('The benchmark needs a GPU, and none works here.');

const peers = flags['no-peers'] ? undefined : await startPeers();
const rows = [];
for (const workload of WORKLOADS.filter(
  ({ suite }) => suites.length === 0 || suites.includes(suite),
)) {
  if (process.stderr.isTTY) console.error(`${workload.suite}: ${workload.name}`);
  const times = {};
  for (const variant of workload.ours) times[variant] = measure(workload, variant, device);
  for (const peer of peers ? workload.peers : []) times[peer] = await peers.measure(workload, peer);
  rows.push({ suite: workload.suite, name: workload.name, flops: workload.flops, times });
}
peers?.stop();

const results = { gpu: ft.deviceInfo(device).name, ...peers?.versions, rows };
if (flags.json) writeFileSync(flags.json, `${JSON.stringify(results)}\n`);
console.log(report(results));
