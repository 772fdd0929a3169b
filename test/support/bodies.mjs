// Reaches below the public names, to give a GPU's compilers the bodies that run on the CPU.
import { createRequire } from 'node:module';
import * as ft from 'flashtrace';

const load = (path) => createRequire(import.meta.url)(`../../dist/${path}.js`);
const [program, { emit }] = [load('ir/program'), load('ir/emit-points')];

/** The distinct sources that a GPU would compile for the bodies that `fn` runs for the first time. */
export function bodySourcesOf(fn) {
  const { programOf } = program;
  const sources = new Map();
  program.programOf = (expression, ordered) => {
    const { source } = emit([[expression]]);
    sources.set(source.text, source);
    return programOf(expression, ordered);
  };
  try {
    fn();
  } finally {
    program.programOf = programOf;
  }
  return [...sources.values()];
}

let ofEveryStep;

/** Of ops that use every primitive of native/gpu/expression.cuh. */
export function everyStepSources() {
  return (ofEveryStep ??= bodySourcesOf(() => {
    const [x, index] = ['bfloat16', 'int32'].map((dtype) => ft.zeros([3, 13], { dtype }));
    x.scatterReduce(1, index, x, 'amax');
    index.scatterAdd(1, index, index);
    ft.ops.cummaxIndices({ x: x.to('int8'), dim: 1 });
  }));
}

/** A launch with the steps of the CPU's fused kernels, on tensors too small for the compiler to fuse. */
export function launchEveryElementwiseStep() {
  const { read, rounded, traceElements, write } = load('ir/trace');
  const [x, out] = [ft.ones([3]).expand([2, 3]), ft.zeros([2, 3])];
  const expression = traceElements(out.shape, () => {
    const half = rounded('bfloat16', read(x).mul(0.5));
    write(out, rounded('bool', half).add(half).add(read(out)));
  });
  load('backend/launch').launch('cpu', [program.programOf(expression)]);
}
