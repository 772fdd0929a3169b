// npm run bench:steps -- [CASE...] [--no-peers] [--autotune] [--device DEVICE] [--sizes JSON] [--against FOLDER]
//
// Times whole training steps, and the cost of a call, beside PyTorch's on one GPU. Each case runs in a
// process of its own, with empty caches of compiled code. bench/step_peers.py runs the peers.
// --autotune also runs torch.compile in its max-autotune mode, and the faster mode counts. --sizes changes
// the sizes that bench/step-cases.mjs gives the cases. --against also times another built copy of this
// package, such as the last release.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { table } from './report.mjs';
import { CASES } from './step-cases.mjs';

const defaultsOf = (name) => CASES[name].sizes ?? {};
const changesFor = (name, changes) =>
  Object.fromEntries(
    Object.entries(changes).filter(([size]) => Object.hasOwn(defaultsOf(name), size)),
  );
const sizesOf = (name, changes) => ({ ...defaultsOf(name), ...changes });

function inFreshProcess(command, script, ...args) {
  const cache = mkdtempSync(join(tmpdir(), 'flashtrace-bench-'));
  // NVRTC has a cache of its own, in the driver's.
  const caches = {
    FLASHTRACE_CACHE_DIR: cache,
    TORCHINDUCTOR_CACHE_DIR: cache,
    CUDA_CACHE_DISABLE: '1',
  };
  try {
    const options = { env: { ...process.env, ...caches }, stdio: ['ignore', 'pipe', 'inherit'] };
    const path = resolve(fileURLToPath(new URL('.', import.meta.url)), script);
    return JSON.parse(execFileSync(command, [path, ...args], options));
  } finally {
    rmSync(cache, { recursive: true });
  }
}

function describe(figures, tokens) {
  const { ms, firstSeconds, peakGib, extraGib, temporariesGib, worstMs, unbounded } = figures;
  const details = [
    tokens && `${Math.round((1000 * tokens) / ms).toLocaleString('en-US')} tokens/s`,
    firstSeconds && `first ${firstSeconds.toFixed(1)} s`,
    peakGib && `${peakGib.toFixed(2)} GiB`,
    extraGib && `${extraGib.toFixed(2)} GiB beyond the operands and their gradients`,
    temporariesGib && `${temporariesGib.toFixed(2)} GiB of temporaries`,
    worstMs && `worst ${worstMs.toPrecision(3)} ms`,
    unbounded && `and with no budget ${describe(unbounded)}`,
  ];
  return [`${ms.toPrecision(3)} ms`, ...details.filter(Boolean)].join(', ');
}

/** Another copy of the package has sizes of its own, so it gets only the changes to them. */
function row(name, { withPeer, autotune, against, device, changes }) {
  const sizes = sizesOf(name, changes);
  const tokens = name.startsWith('llama') && sizes.batch * sizes.length;
  // A side that fails has printed why, and the other figures are still worth having.
  const run = (command, script, given, ...first) => {
    const args = [name, '--device', device, '--sizes', JSON.stringify(given)];
    let side;
    try {
      const figures = inFreshProcess(command, script, ...first, ...args);
      side = { ms: figures.ms, text: describe(figures, tokens) };
    } catch (error) {
      process.exitCode = 1;
      side = { text: `failed (${error.signal ?? error.code ?? error.status ?? error.message})` };
    }
    console.error(`${name}, ${script}: ${side.text}`);
    return side;
  };
  const ours = run(process.execPath, 'steps.mjs', changes, '--alone');
  const other = against
    ? [run(process.execPath, resolve(against, 'bench/steps.mjs'), changes, '--alone').text]
    : [];
  const { peer } = CASES[name];
  if (!peer || !withPeer) return [name, ours.text, ...other, '', ''];
  const runPeer = (label, mode) => {
    const side = run(process.env.PYTHON ?? 'python3', 'step_peers.py', sizes, '--mode', mode);
    return { ms: side.ms, text: `${label}: ${side.text}` };
  };
  const theirs = [runPeer(peer, 'default')];
  if (autotune && peer.startsWith('torch.compile'))
    theirs.push(runPeer('max-autotune', 'max-autotune'));
  const ratio = Math.min(...theirs.map(({ ms }) => ms)) / ours.ms; // NaN if any side failed.
  const speedup = ratio ? `${ratio.toFixed(2)}×` : '';
  return [name, ours.text, ...other, theirs.map(({ text }) => text).join('; '), speedup];
}

const { values: flags, positionals: chosen } = parseArgs({
  allowPositionals: true,
  options: {
    'no-peers': { type: 'boolean' },
    autotune: { type: 'boolean' },
    against: { type: 'string' },
    alone: { type: 'boolean' },
    device: { type: 'string', default: ft.bestDevice() === 'hip:0' ? 'hip' : 'cuda' },
    sizes: { type: 'string', default: '{}' },
  },
});
const unknown = chosen.find((name) => !Object.hasOwn(CASES, name));
if (unknown) {
  console.error(`The cases are ${Object.keys(CASES).join(', ')}, but got ${unknown}.`);
  process.exit(1);
}
const names = chosen.length > 0 ? chosen : Object.keys(CASES);
const changes = JSON.parse(flags.sizes);
const known = [...new Set(names.flatMap((name) => Object.keys(defaultsOf(name))))];
const stray = Object.keys(changes).find((size) => !known.includes(size));
if (stray) {
  console.error(`These cases' sizes are ${known.join(', ') || 'fixed'}, but got ${stray}.`);
  process.exit(1);
}
if (flags.alone) {
  console.log(JSON.stringify(CASES[chosen[0]].measure(flags.device, sizesOf(chosen[0], changes))));
} else {
  console.log(`${ft.deviceInfo(flags.device).name}\n`);
  const { autotune, against, device } = flags;
  const rows = names.map((name) =>
    row(name, {
      withPeer: !flags['no-peers'],
      autotune,
      against,
      device,
      changes: changesFor(name, changes),
    }),
  );
  console.log(
    table(['case', 'flashtrace', ...(against ? [against] : []), 'PyTorch', 'speed-up'], rows),
  );
}
