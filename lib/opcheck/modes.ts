// Compares eager results with those on the meta device, in a compiled function, and of a reference.
import { compile } from '../compile';
import { listOf, tensorsOf } from '../core/dispatch/arguments';
import type { Arguments } from '../core/dispatch/registry';
import { temporaries } from '../core/scope';
import { Tensor } from '../core/tensor';
import {
  largestFinite,
  layoutDifference,
  outputDifference,
  ROUNDING,
  valueDifference,
  valuesOf,
  type Described,
  type Values,
} from './compare';
import { gradientsOf, variablesOf, withLeaves } from './derivative';
import { labelOf, type Subject } from './subject';

type Call = (args: Arguments) => readonly Tensor[];

/** A reference may sum in another order: so many float32 roundings of the largest value are allowed. */
const REORDERING = 256 * ROUNDING.float32;

function expectNone(subject: Subject, difference: string | undefined): void {
  if (difference) throw subject.failure(difference);
}

export function checkMetaDevice(subject: Subject, real: readonly Described[]): void {
  const hasTensors = tensorsOf(subject.args).length > 0;
  // An op that moves tensors to the device it is given has nothing to move from 'meta'.
  if (hasTensors && subject.op.schema.device === 'device') return;
  const args = subject.freshArguments('meta');
  const fake = subject.attempt('meta, on the meta device,', () =>
    subject.call(hasTensors || !subject.op.schema.device ? args : { ...args, device: 'meta' }),
  );
  const sides = ['on the meta device', `on ${subject.device}`] as const;
  expectNone(subject, outputDifference<Described>(fake, real, sides, layoutDifference));
}

export function checkReference(
  subject: Subject,
  real: readonly Values[],
  reference: (args: Arguments) => unknown,
): void {
  const results = listOf(reference(subject.freshArguments()));
  if (!results.every((result) => result instanceof Tensor))
    throw subject.failure('the reference must return a tensor, or an array of them');
  const expected = results.map((result): Values => ({ ...valuesOf(result), strides: undefined }));
  const difference = outputDifference(
    real,
    expected,
    ['by the op', 'by the reference'],
    (name, a, b, sides) => {
      const share = ROUNDING[a.dtype] && REORDERING + 4 * ROUNDING[a.dtype];
      const tolerance = share * largestFinite(b.values) + Number.MIN_VALUE;
      return layoutDifference(name, a, b, sides) ?? valueDifference(name, a, b, sides, tolerance);
    },
  );
  expectNone(subject, difference);
}

/** All that a caller can see of one call, by name, with the gradients from one output if it is given. */
function observe(subject: Subject, call: Call, differentiated?: number): Map<string, Values> {
  return temporaries(() => {
    const variables = differentiated === undefined ? [] : variablesOf(subject);
    const [args, leaves] = withLeaves(subject, variables);
    const outputs = call(args);
    const seen = new Map(outputs.map((output, i) => [`output ${i}`, valuesOf(output)]));
    for (const input of tensorsOf(args))
      seen.set(`${labelOf(input)}, afterwards,`, valuesOf(input.tensor));
    if (differentiated === undefined) return seen;
    gradientsOf(outputs[differentiated], leaves).forEach((grad, i) =>
      seen.set(`the gradient of ${labelOf(variables[i])}`, {
        ...valuesOf(grad),
        strides: undefined,
      }),
    );
    return seen;
  });
}

export function checkCompiled(subject: Subject, differentiable: readonly number[]): void {
  const call: Call = (args) => subject.call(args);
  let eager: Map<string, Values>;
  const expectEager = (name: string, seen: Described | Values, where: string): void => {
    const [expected, sides] = [eager.get(name), [where, 'in eager mode'] as const];
    if (!expected) throw subject.failure(`${name} exists ${where}, but not in eager mode`);
    expectNone(subject, layoutDifference(name, seen, expected, sides));
    if ('values' in seen) expectNone(subject, valueDifference(name, seen, expected, sides));
  };
  const traced: Call = (args) => {
    const outputs = call(args);
    outputs.forEach((output, i) => expectEager(`output ${i}`, output, 'in a trace'));
    return outputs;
  };
  const compiled = compile(traced, { fullgraph: true });
  // The later calls are replays, on other memory. On a GPU the first of them captures a graph.
  for (const differentiated of [undefined, undefined, undefined, ...differentiable]) {
    eager = observe(subject, call, differentiated);
    const seen = subject.attempt('the compiled op', () =>
      observe(subject, compiled, differentiated),
    );
    for (const [name, values] of seen) expectEager(name, values, 'when compiled');
  }
}
