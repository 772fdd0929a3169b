// What bench/steps.mjs times. A case's `measure` takes a device and its sizes, and gives its figures.
import * as ft from 'flashtrace';
import { DIT, ditStep, VIT, vitStep } from './image-models.mjs';
import { gptStep, LLAMA, llamaStep, MIXTURE, smallStep } from './models.mjs';
import { median } from './timing.mjs';

const GIB = 2 ** 30;

/** Gemma-2-2B's output layer. */
const OUTPUT_LAYER = { tokens: 8192, width: 2304, classes: 256000 };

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
  return { ms, firstSeconds, peakGib: ft.memoryStats(device).peakBytes / GIB };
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

/**
 * A full Llama step whose `memoryBudget` is half of what its temporaries take without one. A compiled
 * function keeps the block that holds them, so the allocator's count gives its size.
 */
function halfBudget(device, sizes) {
  const [step, args] = llamaStep(device, { ...sizes, rank: 0 });
  const allocated = () => ft.memoryStats(device).allocatedBytes;
  const timed = (memoryBudget) => {
    const before = allocated();
    const run = ft.compile(step, { fullgraph: true, memoryBudget });
    const ms = eachCall(() => ft.scope(() => void run(...args)), 3);
    // While `run` is held, no collection can free its block during the next count.
    return { run, ms, bytes: allocated() - before };
  };
  const runs = [timed()]; // This one's count includes the gradients and the optimizer's state.
  runs.push(timed());
  runs.push(timed(Math.floor(runs[1].bytes / 2)));
  const [, whole, half] = runs;
  const [temporariesGib, wholeGib] = [half.bytes / GIB, whole.bytes / GIB];
  return { ms: half.ms, temporariesGib, unbounded: { ms: whole.ms, temporariesGib: wholeGib } };
}

/** An output layer and its loss, forward and backward. `extraGib` leaves out the operands and their gradients. */
function outputLayer(lossOf) {
  return (device, { tokens, width, classes }) => {
    const options = { device, dtype: 'bfloat16' };
    const hidden = ft.randn([tokens, width], options);
    const weight = ft.empty([classes, width], options);
    ft.nn.init.normal_(weight, { std: 0.02 });
    const targets = ft.randint(0, classes, [tokens], { device });
    for (const leaf of [hidden, weight]) leaf.requiresGrad = true;
    const gradients = () => ft.grad(lossOf(hidden, weight, targets), [hidden, weight]);
    const run = ft.compile(gradients, { fullgraph: true });
    ft.resetPeakMemoryStats(device);
    const operandBytes = ft.memoryStats(device).allocatedBytes;
    const ms = eachCall(() => ft.scope(() => void run()), 3);
    return { ms, extraGib: (ft.memoryStats(device).peakBytes - 2 * operandBytes) / GIB };
  };
}

const wholeLoss = (hidden, weight, targets) => ft.crossEntropy(ft.linear(hidden, weight), targets);

const BY_LAYER = 'torch.compile by layer';

const gpt2 = (compiles) => ({
  measure: (device) => train(device, gptStep(device), compiles, 8),
  peer: compiles ? 'torch.compile' : 'eager',
});

const llama = (compiles, changes, autocast) => ({
  measure: (device, sizes) =>
    train(device, llamaStep(device, { ...sizes, ...changes }, autocast), compiles, 3),
  peer: compiles ? BY_LAYER : 'eager',
  sizes: LLAMA,
});

const images = (stepOf, defaults, compiles) => ({
  measure: (device, sizes) => train(device, stepOf(device, sizes), compiles, 4),
  peer: compiles ? 'torch.compile' : 'eager',
  sizes: defaults,
});

const lossCase = (lossOf) => ({
  measure: outputLayer(lossOf),
  peer: 'torch.compile',
  sizes: OUTPUT_LAYER,
});

const small = (dtype) => ({
  measure: (device) => train(device, smallStep(device, dtype), true, 200),
  peer: 'CUDA graph',
});

/** `peer` is what PyTorch's side is called, if there is one, and `--sizes` can change `sizes`. */
export const CASES = {
  'gpt2-compiled': gpt2(true),
  'gpt2-eager': gpt2(false),
  'llama-full': llama(true, { rank: 0 }),
  'llama-float8': { ...llama(true, { rank: 0 }, 'float8_e4m3'), peer: `${BY_LAYER}, in bfloat16` },
  'llama-lora': llama(true),
  'llama-full-eager': llama(false, { rank: 0 }),
  'llama-lora-eager': llama(false),
  'llama-mixture': { ...llama(true), sizes: { ...LLAMA, ...MIXTURE } },
  'llama-budget': { measure: halfBudget, sizes: LLAMA },
  'vit-compiled': images(vitStep, VIT, true),
  'vit-eager': images(vitStep, VIT, false),
  'dit-compiled': images(ditStep, DIT, true),
  'dit-eager': images(ditStep, DIT, false),
  'loss-in-blocks': lossCase(ft.linearCrossEntropy),
  'loss-whole': lossCase(wholeLoss),
  'small-bfloat16': small('bfloat16'),
  'small-float32': small('float32'),
  'tiny-call': { measure: tinyCall, peer: 'eager' },
  'tiny-op': { measure: tinyOp, peer: 'eager' },
  'new-length': { measure: newLengths },
};
