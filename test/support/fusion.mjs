// Reaches below the public names, to test without a GPU what only a GPU's graphs go through.
import { createRequire } from 'node:module';
import * as ft from 'flashtrace';

const load = (path) => createRequire(import.meta.url)(`../../dist/${path}.js`);
const optimiser = load('compile/passes/optimise');
const cpuFusion = load('compile/fusion/cpu');
const { planFusion } = load('compile/fusion/fuse');
const { schedule } = load('compile/fusion/schedule');
const { withoutJoins } = load('compile/passes/joins');
const { withBlockedOutputLayers } = load('compile/passes/output-layer');
const { withRecomputation } = load('compile/passes/recompute');
const { Hopper } = load('ir/product');
export const { codeCounts, modulesOf } = load('backend/code');

function whyNoCompiler() {
  try {
    return void load('backend/addon').addonFor('cuda').compilerVersion();
  } catch (error) {
    if (process.env.FLASHTRACE_REQUIRE_NVRTC) throw error;
    return error;
  }
}

/** A suite that needs the CUDA addon and NVRTC, and no GPU. */
export const withCompiler = (...args) => (whyNoCompiler() ? describe.skip : describe)(...args);

/** Calls `fn`, while each graph's tasks go through `change`, and not the CPU's fusion. */
function intercepting(change, fn) {
  const [{ optimise }, { fusedOnCpu }] = [optimiser, cpuFusion];
  cpuFusion.fusedOnCpu = (tasks) => tasks;
  optimiser.optimise = (nodes, temporaries, specialised) =>
    change(optimise(nodes, temporaries, specialised), temporaries, specialised);
  try {
    return fn();
  } finally {
    optimiser.optimise = optimise;
    cpuFusion.fusedOnCpu = fusedOnCpu;
  }
}

const wholeStoresOf = (written) =>
  written.flatMap(({ dtype, strides }) => (strides.at(-1) ? dtype : []));

/** What a GPU would run for the graphs that `fn` compiles on the CPU. */
export function planOf(fn, hopperProcessors) {
  const chip = hopperProcessors && new Hopper(hopperProcessors);
  const plan = [];
  intercepting((tasks, temporaries, specialised) => {
    plan.push(...planFusion(tasks, temporaries, temporaries.has, specialised, chip));
    return tasks;
  }, fn);
  return {
    names: plan.map(({ name }) => name),
    /** For each generated kernel, the dtypes of the whole tensors that it stores. */
    stores: plan.flatMap(({ written }) => (written ? [wholeStoresOf(written)] : [])),
    sources: plan.flatMap(({ source }) => source ?? []),
  };
}

/** Calls `fn`, with Hopper's own product chosen wherever it can run, however small the matrices. */
export function withOwnProducts(fn) {
  const { isFilledBy, libraryTimeOf } = Hopper.prototype;
  Object.assign(Hopper.prototype, {
    isFilledBy: () => true,
    libraryTimeOf: ({ terms }) => terms.length * 1e9,
  });
  try {
    return fn();
  } finally {
    Object.assign(Hopper.prototype, { isFilledBy, libraryTimeOf });
  }
}

/** Of two chains that use every primitive of native/gpu/fused.cuh. */
export function everyPrimitiveSources() {
  const inRegisters = (x, state) => {
    const dropped = ft.dropout(x.to('bfloat16').softmax().to('float16'), { p: 0.5 });
    const least = dropped.min(-1, { keepdim: true });
    const counts = dropped.gt(least).add(state.to('int32'));
    return [least, counts, ft.rmsNorm(dropped), dropped.sum(1), dropped.sum()];
  };
  const inPasses = (x, ids) => {
    const logs = x.logSoftmax();
    return [
      logs.gather(1, ids),
      logs.scatter(1, ids, 0),
      logs.add(ft.embedding(ids.view([-1]), x)),
    ];
  };
  return planOf(() => {
    ft.compile(inRegisters)(ft.ones([2, 128, 8]), ft.ones([2, 128, 8]));
    ft.compile(inPasses)(ft.ones([64, 4104]), ft.zeros([64, 1], { dtype: 'int32' }));
  }).sources;
}

/** Calls `fn`, with the CPU running output layers in blocks of about `rows`, as a GPU runs large ones. */
export function inBlocksOf(rows, fn) {
  const limits = { unit: 1, rows, elements: 1, savedBytes: -Infinity };
  return intercepting(
    (tasks, temporaries) => withBlockedOutputLayers(tasks, temporaries, temporaries.has, limits),
    fn,
  );
}

/** Calls `fn`, with the CPU running its graphs' ops in the order that fusion would put them in. */
export function inFusedOrder(fn) {
  const reorder = (tasks, temporaries) =>
    schedule(
      withRecomputation(withoutJoins(tasks, temporaries.has), temporaries, temporaries.has),
    ).flatMap((unit) => unit.tasks);
  return intercepting(reorder, fn);
}
