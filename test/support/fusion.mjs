// Reaches below the public names, to test without a GPU what only a GPU's graphs go through.
import { createRequire } from 'node:module';

const load = (path) => createRequire(import.meta.url)(`../../dist/${path}.js`);
const optimiser = load('compile/optimise');
const { planFusion } = load('compile/fusion/fuse');
const { schedule } = load('compile/fusion/schedule');
const { withoutJoins } = load('compile/passes/joins');
const { withRecomputation } = load('compile/passes/recompute');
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
export const withCompiler = whyNoCompiler() ? describe.skip : describe;

/** Calls `fn`, while each graph's one stretch of tasks goes through `change`. */
function intercepting(change, fn) {
  const { optimise } = optimiser;
  optimiser.optimise = (nodes, temporaries, specialised) =>
    optimise(nodes, temporaries, specialised).map((tasks) =>
      change(tasks, temporaries, specialised),
    );
  try {
    return fn();
  } finally {
    optimiser.optimise = optimise;
  }
}

/** What a GPU would run for the graphs that `fn` compiles on the CPU. */
export function planOf(fn) {
  const plan = [];
  intercepting((tasks, temporaries, specialised) => {
    plan.push(...planFusion(tasks, temporaries, temporaries.has, specialised));
    return tasks;
  }, fn);
  return {
    names: plan.map(
      ({ name, group }) => name ?? group.parts.map(({ task }) => task.name).join('+'),
    ),
    sources: plan.flatMap(({ source }) => source ?? []),
  };
}

/** Calls `fn`, with the CPU running its graphs' ops in the order that fusion would put them in. */
export function inFusedOrder(fn) {
  const reorder = (tasks, temporaries) =>
    schedule(
      withRecomputation(withoutJoins(tasks, temporaries.has), temporaries, temporaries.has),
    ).flatMap((unit) => unit.tasks);
  return intercepting(reorder, fn);
}
