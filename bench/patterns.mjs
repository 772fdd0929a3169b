// npm run bench:patterns -- [PATTERN...] [--no-peers] [--two-graphs] [--device DEVICE] [--sizes JSON]
//
// Times memory-bound patterns in bfloat16, compiled, forward and backward together, beside
// torch.compile. Each is first checked against the peer's values and gradients, small and in float32.
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';
import { bothPasses, heldApart, inputsOf, patternsOf } from './pattern-list.mjs';
import { startPeer } from './peer.mjs';
import { geometricMean, table } from './report.mjs';
import { medianMilliseconds } from './timing.mjs';

const SIZES = { batch: 16, length: 1024, heads: 16, width: 1024, few: 1024, vocabulary: 131072 };
const SMALL = { batch: 2, length: 3, heads: 2, width: 8, few: 3, vocabulary: 11 };

/** A call that gives the result and the floating inputs' gradients, and the gradient that it starts from. */
function compiledCall(fn, inputs) {
  const dOut = ft.noGrad(() => ft.randnLike(fn(...inputs)));
  const call = flags['two-graphs']
    ? bothPasses(ft.compile(fn, { fullgraph: true }), inputs, dOut)
    : ft.compile(bothPasses(heldApart(fn, dOut), inputs, dOut), { fullgraph: true });
  return [call, dOut];
}

async function check(name, peer, device) {
  const [fn, ...specs] = patternsOf(SMALL)[name];
  const inputs = inputsOf(specs, 'float32', device);
  const [call, dOut] = compiledCall(fn, inputs);
  const expected = await peer.ask({ name, specs, values: inputs, dOut });
  call().forEach((actual, i) =>
    ft.assertClose(actual.to('float32'), ft.tensor(expected[i], { device }), {
      rtol: 1e-4,
      atol: 1e-5,
    }),
  );
}

const { values: flags, positionals: chosen } = parseArgs({
  allowPositionals: true,
  options: {
    'no-peers': { type: 'boolean' },
    'two-graphs': { type: 'boolean' },
    device: { type: 'string', default: 'cuda' },
    sizes: { type: 'string', default: '{}' },
  },
});
const { device } = flags;
const patterns = patternsOf({ ...SIZES, ...JSON.parse(flags.sizes) });
const unknown = chosen.find((name) => !Object.hasOwn(patterns, name));
if (unknown) {
  console.error(`The patterns are ${Object.keys(patterns).join(', ')}, but got ${unknown}.`);
  process.exit(1);
}

const peer = flags['no-peers'] ? undefined : await startPeer('pattern_peers.py', device);
const [rows, speedups] = [[], []];
try {
  for (const name of chosen.length > 0 ? chosen : Object.keys(patterns)) {
    const [fn, ...specs] = patterns[name];
    if (peer) await check(name, peer, device);
    const ours = ft.scope(() => {
      const [call] = compiledCall(fn, inputsOf(specs, 'bfloat16', device));
      for (let i = 0; i < 3; i++) ft.scope(() => void call());
      return medianMilliseconds(call, device);
    });
    const theirs = await peer?.ask({ name, specs });
    if (peer) speedups.push(theirs / ours);
    rows.push([
      name,
      ours.toPrecision(3),
      theirs?.toPrecision(3),
      peer && `${(theirs / ours).toFixed(2)}×`,
    ]);
  }
} finally {
  peer?.stop();
}
if (peer) rows.push(['geometric mean', '', '', `${geometricMean(speedups).toFixed(2)}×`]);
console.log(`${ft.deviceInfo(device).name}${peer ? `, PyTorch ${peer.greeting.torch}` : ''}\n`);
console.log(table(['milliseconds', 'flashtrace', 'torch.compile', 'speed-up'], rows));
