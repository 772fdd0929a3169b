import { badArgument } from '../backend/errors';
import { check, isPlainObject, KINDS, readOptions } from '../core/checks';
import { checked } from '../core/dispatch/arguments';
import { definitions, type Arguments, type Op, type OpFunction } from '../core/dispatch/registry';
import { breakGraph, withMode } from '../core/mode';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { valuesOf } from './compare';
import { checkDerivative } from './derivative';
import { checkKernel } from './kernel';
import { checkCompiled, checkMetaDevice, checkReference } from './modes';
import { Subject } from './subject';

export interface OpcheckOptions<Args = Arguments> {
  /** Computes the outputs another way, for their shapes, dtypes and values. */
  reference?: (args: Args) => Tensor | readonly Tensor[];
  /** The places of the outputs whose gradients are checked. By default, of all that are floating. */
  differentiableOutputs?: readonly number[];
}

const OPTIONS = {
  reference: check<(args: Arguments) => unknown>(
    'a function',
    (value) => typeof value === 'function',
  ),
  differentiableOutputs: KINDS.ints,
};

function byName(op: Op, args: unknown): Arguments {
  if (isPlainObject(args)) return args;
  if (Array.isArray(args) && args.length <= op.parameters.length)
    return Object.fromEntries(args.map((value, i) => [op.parameters[i].name, value]));
  const names = Object.keys(op.schema).join(', ');
  throw badArgument('opcheck', 'args', `{ ${names} } or [${names}]`, args);
}

/**
 * Tests an op on copies of `args`, and throws an `OPCHECK` error for the first fault that it finds.
 * Keep the tensors small, and use float32 where you can, since 16 bits show only gross errors. It
 * leaves the arguments and the random state as they were.
 *
 * - It runs the kernel twice in deterministic mode, on outputs that are filled with patterns and
 *   set between margins. That finds elements left unwritten, writes outside the output, reads of
 *   the output, and results that do not repeat.
 * - It compares the inputs before and after, to find undeclared mutations and aliases.
 * - It compares the real outputs' shapes, strides and dtypes with what `meta` gives on the `'meta'`
 *   device and in a trace, and with what a TypeScript kernel passes to `out.copy_`.
 * - It compares `backward` with finite differences, at up to 32 elements of each argument that has
 *   `requiresGrad`, or if none has, of each floating argument.
 * - It compares the compiled op with eager mode, bit for bit.
 */
export function opcheck<Args>(
  op: OpFunction<Args, unknown>,
  args: NoInfer<Args> | readonly unknown[],
  options?: OpcheckOptions<NoInfer<Args>>,
): void {
  breakGraph('opcheck');
  const definition = definitions.get(op);
  if (!definition) throw badArgument('opcheck', 'op', 'one from defineOp or ops', op);
  const { reference, differentiableOutputs } = readOptions('opcheck', options, OPTIONS);
  const subject = new Subject(
    definition,
    op as OpFunction,
    checked(definition, byName(definition, args)),
  );
  if (subject.device === 'meta')
    throw badArgument('opcheck', 'args', 'on a device that has data', 'meta', 'DEVICE_MISMATCH');

  const runChecks = (): void => {
    // First, since the kernel has margins to overrun only here.
    if (!definition.aliases) checkKernel(subject);
    const real = subject.call(subject.freshArguments()).map(valuesOf);
    if (differentiableOutputs?.some((place) => !(place in real))) {
      const expected = `places among the ${real.length} outputs`;
      throw badArgument('opcheck', 'differentiableOutputs', expected, differentiableOutputs);
    }
    checkMetaDevice(subject, real);
    if (reference) checkReference(subject, real, reference);
    checkCompiled(subject, checkDerivative(subject, differentiableOutputs ?? [...real.keys()]));
  };
  try {
    withMode({ grad: true, autocast: undefined, deterministic: true, tracer: undefined }, () =>
      temporaries(runChecks),
    );
  } finally {
    subject.rewind();
  }
}
