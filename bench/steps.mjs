// npm run bench:steps -- [CASE...] [--no-peers] [--device DEVICE] [--sizes JSON] [--against FOLDER]
//
// Times whole training steps, and the cost of a call, beside PyTorch's on one GPU. Each case runs in a
// process of its own, with empty caches of compiled code. bench/step_peers.py runs the peers.
// --sizes changes fields of LLAMA in bench/models.mjs. --against also times another built copy of this
// package, such as the last release.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { gptStep, LLAMA, llamaStep, MIXTURE, smallStep } from './models.mjs';
import { table } from './report.mjs';
import { median } from './timing.mjs';

/** Until the device has finished. */
function wallMilliseconds(fn) {
  ft.synchronize();
  const start = performance.now();
  fn();
  ft.synchronize();
  return performance.now() - start;
}

/** The median of five rounds, after one that warms up. */
function eachCall(call, calls) {
  const round = () => wallMilliseconds(() => Array.from({ length: calls }, () => void call()));
  const [, ...rounds] = Array.from({ length: 6 }, round);
  return median(rounds) / calls;
}

function train(device, [step, args], compiles, calls) {
  const run = compiles ? ft.compile(step, { fullgraph: true }) : step;
  const loss = () => ft.scope(() => run(...args).item());
  let first;
  const firstSeconds = wallMilliseconds(() => (first = loss())) / 1000;
  const ms = eachCall(() => ft.scope(() => void run(...args)), calls);
  if (!(loss() < first)) throw new Error(`The loss did not fall from ${first}`);
  return { ms, firstSeconds, peakGib: ft.memoryStats(device).peakBytes / 2 ** 30 };
}

function tinyCall(device) {
  const [q, k, v] = [0, 1, 2].map(() => ft.randn([1, 64, 1, 64], { dtype: 'bfloat16', device }));
  return { ms: eachCall(() => ft.attention(q, k, v).dispose(), 4000) };
}

/** A product that autograd records. */
function tinyOp(device) {
  const [x, y] = [true, false].map((requiresGrad) => ft.randn([4, 4], { device, requiresGrad }));
  return { ms: eachCall(() => x.mul(y).dispose(), 20000) };
}

/** The first call at each of 100 lengths, without the wait for the device. */
function newLengths(device) {
  const run = ft.compile(smallStep(device, 'bfloat16')[0], { fullgraph: true });
  const [, ...times] = Array.from({ length: 101 }, (_, i) =>
    ft.scope(() => {
      const x = ft.randn([8, 256 - i, 1024], { device });
      const target = ft.randnLike(x);
      ft.synchronize();
      const start = performance.now();
      run(x, target);
      return performance.now() - start;
    }),
  );
  if (run.stats.compiles !== 1) throw new Error(`It took ${run.stats.compiles} compiles`);
  return { ms: median(times), worstMs: Math.max(...times) };
}

function llama(compiles, changes, autocast) {
  return (device, sizes) =>
    train(device, llamaStep(device, { ...sizes, ...changes }, autocast), compiles, 3);
}

/** What we run, what the peer is called, and any changes to LLAMA. */
const CASES = {
  'gpt2-compiled': [(device) => train(device, gptStep(device), true, 8), 'torch.compile'],
  'gpt2-eager': [(device) => train(device, gptStep(device), false, 8), 'eager'],
  'llama-full': [llama(true, { rank: 0 }), 'torch.compile by layer'],
  'llama-float8': [llama(true, { rank: 0 }, 'float8_e4m3'), 'torch.compile by layer, in bfloat16'],
  'llama-lora': [llama(true), 'torch.compile by layer'],
  'llama-full-eager': [llama(false, { rank: 0 }), 'eager'],
  'llama-lora-eager': [llama(false), 'eager'],
  'llama-mixture': [llama(true), 'torch.compile by layer', MIXTURE],
  'small-bfloat16': [(on) => train(on, smallStep(on, 'bfloat16'), true, 200), 'CUDA graph'],
  'small-float32': [(on) => train(on, smallStep(on, 'float32'), true, 200), 'CUDA graph'],
  'tiny-call': [tinyCall, 'eager'],
  'tiny-op': [tinyOp, 'eager'],
  'new-length': [newLengths],
};

const sizesOf = (name, changes) => ({ ...LLAMA, ...CASES[name][2], ...changes });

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

function describe({ ms, firstSeconds, peakGib, worstMs }, tokens) {
  const details = [
    tokens && `${Math.round((1000 * tokens) / ms).toLocaleString('en-US')} tokens/s`,
    firstSeconds && `first ${firstSeconds.toFixed(1)} s`,
    peakGib && `${peakGib.toFixed(2)} GiB`,
    worstMs && `worst ${worstMs.toPrecision(3)} ms`,
  ];
  return [`${ms.toPrecision(3)} ms`, ...details.filter(Boolean)].join(', ');
}

/** Another copy of the package has a LLAMA of its own, so it gets only the `changes` to that. */
function row(name, { withPeer, against, device, changes }) {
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
  const [, peer] = CASES[name];
  if (!peer || !withPeer) return [name, ours.text, ...other, '', ''];
  const theirs = run(process.env.PYTHON ?? 'python3', 'step_peers.py', sizes);
  const speedup = ours.ms && theirs.ms ? `${(theirs.ms / ours.ms).toFixed(2)}×` : '';
  return [name, ours.text, ...other, `${peer}: ${theirs.text}`, speedup];
}

const { values: flags, positionals: chosen } = parseArgs({
  allowPositionals: true,
  options: {
    'no-peers': { type: 'boolean' },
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
const changes = JSON.parse(flags.sizes);
const stray = Object.keys(changes).find((name) => !Object.hasOwn(LLAMA, name));
if (stray) {
  console.error(`The sizes are ${Object.keys(LLAMA).join(', ')}, but got ${stray}.`);
  process.exit(1);
}
if (flags.alone) {
  console.log(JSON.stringify(CASES[chosen[0]][0](flags.device, sizesOf(chosen[0], changes))));
} else {
  console.log(`${ft.deviceInfo(flags.device).name}\n`);
  const names = chosen.length > 0 ? chosen : Object.keys(CASES);
  const { against, device } = flags;
  const rows = names.map((name) =>
    row(name, { withPeer: !flags['no-peers'], against, device, changes }),
  );
  console.log(
    table(['case', 'flashtrace', ...(against ? [against] : []), 'PyTorch', 'speed-up'], rows),
  );
}
