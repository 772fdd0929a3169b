// Reaches below the public names, to give a GPU's compilers the bodies that run on the CPU.
import { createRequire } from 'node:module';
import * as ft from 'flashtrace';

const load = (path) => createRequire(import.meta.url)(`../../dist/ir/${path}.js`);
const [program, { emit }] = [load('program'), load('emit')];

/** The distinct sources that a GPU would compile for the bodies that `fn` runs for the first time. */
export function bodySourcesOf(fn) {
  const { programOf } = program;
  const sources = new Map();
  program.programOf = (expression, ordered) => {
    const { source } = emit(expression);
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
