// npm run bench -- [SUITE...] [--runs N] [--json FILE] [--no-peers]
//
// Times our attention and PyTorch's, turn about, and prints Markdown tables. bench/workloads.mjs has
// the suites. With --runs, a GPU row is measured that many times, and each side's median counts.
// The peers need a python3 (or $PYTHON) that has PyTorch, with CUDA for all but `cpu`.
import { writeFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { measureCpu, reportCpu } from './cpu.mjs';
import { measure } from './measure.mjs';
import { startPeer } from './peer.mjs';
import { report } from './report.mjs';
import { medianTimes } from './timing.mjs';
import { SUITES, WORKLOADS } from './workloads.mjs';

function fail(message) {
  console.error(message);
  process.exit(1);
}

async function measureGpu(suites, withPeers, runs) {
  const device = ft.bestDevice();
  if (device === 'cpu') fail('The benchmark needs a GPU for all but `cpu`, and none works here.');
  const peers = withPeers
    ? await startPeer('peers.py').catch(({ message }) => fail(message))
    : undefined;
  const rows = [];
  for (const workload of WORKLOADS.filter(({ suite }) => suites.includes(suite))) {
    const { suite, name, flops, bytes } = workload;
    if (process.stderr.isTTY) console.error(`${suite}: ${name}`);
    const eachRun = Array.from({ length: runs }, () => ({}));
    let errors;
    for (const times of eachRun) {
      for (const setting of workload.ours)
        ({ times: times[setting], errors } = measure(workload, setting, device));
      for (const peer of peers ? workload.peers : [])
        times[peer] = await peers.ask({ workload, peer });
    }
    rows.push({ suite, name, flops, bytes, times: medianTimes(eachRun), errors });
  }
  peers?.stop();
  return { gpu: ft.deviceInfo(device).name, ...peers?.greeting, rows };
}

const { values: flags, positionals: chosen } = parseArgs({
  allowPositionals: true,
  options: {
    runs: { type: 'string', default: '1' },
    json: { type: 'string' },
    'no-peers': { type: 'boolean' },
  },
});
for (const suite of chosen)
  if (!SUITES.includes(suite)) fail(`The suites are ${SUITES.join(', ')}, but got ${suite}.`);
if (!/^[1-9]\d*$/.test(flags.runs))
  fail(`--runs must be a positive integer, but got ${flags.runs}.`);
const suites = chosen.length > 0 ? chosen : SUITES;
const peers = !flags['no-peers'];

const results = {};
function keep(part, text) {
  console.log(`${text}\n`);
  if (flags.json) writeFileSync(flags.json, `${JSON.stringify(Object.assign(results, part))}\n`);
}

if (suites.some((suite) => suite !== 'cpu')) {
  const gpu = await measureGpu(suites, peers, Number(flags.runs));
  keep(gpu, report(gpu));
}
if (suites.includes('cpu')) {
  const cpu = await measureCpu({ peers }).catch(({ message }) => fail(message));
  keep({ cpu }, reportCpu(cpu));
}
