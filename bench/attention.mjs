// npm run bench -- [SUITE...] [--json FILE] [--no-peers]
//
// Times our attention and PyTorch's, turn about, and prints Markdown tables. bench/workloads.mjs has
// the suites. The peers need a python3 (or $PYTHON) that has PyTorch, with CUDA for all but `cpu`.
import { writeFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { measureCpu, reportCpu } from './cpu.mjs';
import { measure } from './measure.mjs';
import { startPeer } from './peer.mjs';
import { report } from './report.mjs';
import { SUITES, WORKLOADS } from './workloads.mjs';

function fail(message) {
  console.error(message);
  process.exit(1);
}

async function measureGpu(suites, withPeers) {
  const device = ft.bestDevice();
  if (device === 'cpu') fail('The benchmark needs a GPU for all but `cpu`, and none works here.');
  const peers = withPeers
    ? await startPeer('peers.py').catch(({ message }) => fail(message))
    : undefined;
  const rows = [];
  for (const workload of WORKLOADS.filter(({ suite }) => suites.includes(suite))) {
    const { suite, name, flops } = workload;
    if (process.stderr.isTTY) console.error(`${suite}: ${name}`);
    const row = { suite, name, flops, times: {} };
    for (const setting of workload.ours)
      ({ times: row.times[setting], errors: row.errors } = measure(workload, setting, device));
    for (const peer of peers ? workload.peers : [])
      row.times[peer] = await peers.ask({ workload, peer });
    rows.push(row);
  }
  peers?.stop();
  return { gpu: ft.deviceInfo(device).name, ...peers?.greeting, rows };
}

const { values: flags, positionals: chosen } = parseArgs({
  allowPositionals: true,
  options: { json: { type: 'string' }, 'no-peers': { type: 'boolean' } },
});
for (const suite of chosen)
  if (!SUITES.includes(suite)) fail(`The suites are ${SUITES.join(', ')}, but got ${suite}.`);
const suites = chosen.length > 0 ? chosen : SUITES;
const peers = !flags['no-peers'];

const results = {};
function keep(part, text) {
  console.log(`${text}\n`);
  if (flags.json) writeFileSync(flags.json, `${JSON.stringify(Object.assign(results, part))}\n`);
}

if (suites.some((suite) => suite !== 'cpu')) {
  const gpu = await measureGpu(suites, peers);
  keep(gpu, report(gpu));
}
if (suites.includes('cpu')) {
  const cpu = await measureCpu({ peers }).catch(({ message }) => fail(message));
  keep({ cpu }, reportCpu(cpu));
}
