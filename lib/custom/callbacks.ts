// A user's meta function, kernel and derivative, each wrapped in the checks that built-in ones need not pay for.
import { badArgument, FlashtraceError, formatShape } from '../backend/errors';
import { check, expect, isPlainObject, KINDS } from '../core/checks';
import { listOf, tensorsOf } from '../core/dispatch/arguments';
import type { Arguments, Op, Spec } from '../core/dispatch/registry';
import { isFloating } from '../core/dtype';
import { mode } from '../core/mode';
import { broadcastsTo, keepsElementsApart, repeatsElements } from '../core/shape';
import { Tensor } from '../core/tensor';
import { expectFields, tensorNamesOf, type OpSchema, type OutputSpec } from './definition';

type Kernel = (args: Arguments, out: Tensor | readonly Tensor[]) => unknown;

function readSpec(where: string, name: string, given: unknown): Spec {
  if (!(given instanceof Tensor))
    expectFields(
      where,
      name,
      given,
      { shape: KINDS.shape, dtype: KINDS.dtype },
      { strides: KINDS.shape },
    );
  const { shape, dtype, strides } = given as OutputSpec;
  if (strides && !(strides.length === shape.length && keepsElementsApart(shape, strides))) {
    const expected = `one for each dim of ${formatShape(shape)}, with no two elements in one place`;
    throw badArgument(where, `${name}.strides`, expected, strides);
  }
  // Copies, since a tensor freezes its own.
  return { shape: [...shape], dtype, strides: strides && [...strides] };
}

function expectWritable(op: string, name: string, tensor: Tensor): void {
  if (repeatsElements(tensor))
    throw badArgument(op, name, 'a tensor that is not expanded, since it is written', tensor);
  if (!mode.grad || !tensor.requiresGrad) return;
  throw new FlashtraceError(
    'AUTOGRAD',
    `${op}: ${name} has requiresGrad, and gradients cannot follow the change to it. Call the op inside noGrad()`,
  );
}

/** For an op with no derivative: what it writes would depend on an argument, with no history. */
function expectNoLostGradient(op: string, args: Arguments, mutates: readonly string[]): void {
  const tensors = tensorsOf(args);
  const target = tensors.find(
    ({ name, tensor }) => mutates.includes(name) && isFloating(tensor.dtype),
  );
  const source = mode.grad && target && tensors.find(({ tensor }) => tensor.requiresGrad);
  if (!source) return;
  throw new FlashtraceError(
    'AUTOGRAD',
    `${op}: ${source.name} has requiresGrad, and gradients cannot follow the change to ${target.name}. Pass its detach(), or call the op inside noGrad()`,
  );
}

export function checkedMeta(
  op: string,
  meta: (args: Arguments) => unknown,
  mutates: readonly string[],
  hasDerivative: boolean,
): Op['meta'] {
  const where = `${op}'s meta`;
  return (args) => {
    for (const { name, tensor } of tensorsOf(args))
      if (mutates.includes(name)) expectWritable(op, name, tensor);
    if (!hasDerivative) expectNoLostGradient(op, args, mutates);
    const specs = meta({ ...args });
    return Array.isArray(specs)
      ? Array.from(specs, (spec, i) => readSpec(where, `result[${i}]`, spec))
      : readSpec(where, 'result', specs);
  };
}

/** A result that the kernel hands back, and does not write, would leave the output as garbage. */
export function checkedKernel(op: string, kernel: Kernel, mutates: readonly string[]): Kernel {
  const where = `${op}'s kernel`;
  return (args, out) => {
    const outputs = listOf(out);
    const given = out instanceof Tensor ? out : [...out];
    const returned = kernel({ ...args }, given);
    if (returned instanceof Promise) {
      returned.catch(() => undefined); // The error below is the one to report.
      throw badArgument(where, 'the function', 'synchronous', 'one that returned a promise');
    }
    const written = [
      ...outputs,
      ...mutates.flatMap((name) => listOf(args[name] ?? []) as Tensor[]),
    ];
    for (const result of [...listOf(returned), ...listOf(given)]) {
      if (!(result instanceof Tensor) || written.some(({ storage }) => storage === result.storage))
        continue;
      const alias = tensorsOf(args).find(({ tensor }) => tensor.storage === result.storage);
      const origin = alias ? `that aliases ${alias.name}` : 'of its own';
      throw new FlashtraceError(
        'INVALID_ARGUMENT',
        `${where} gave back a ${result.summary()} ${origin}. It must fill the outputs that it is given, as with out.copy_(result)`,
      );
    }
  };
}

function expectGradient(where: string, name: string, grad: unknown, input: Tensor): void {
  if (grad === null || grad === false) return;
  if (!(grad instanceof Tensor))
    throw badArgument(where, `the gradient of ${name}`, 'a tensor, or null for zero', grad);
  grad.expectUsable(where, `the gradient of ${name}`);
  if (!broadcastsTo(input.shape, grad.shape)) {
    const expected = `of shape ${formatShape(input.shape)}, or one that this broadcasts to`;
    throw badArgument(where, `the gradient of ${name}`, expected, grad, 'SHAPE_MISMATCH');
  }
  if (grad.device !== input.device)
    throw badArgument(
      where,
      `the gradient of ${name}`,
      `on ${input.device}`,
      grad,
      'DEVICE_MISMATCH',
    );
}

function expectGradients(
  where: string,
  schema: OpSchema,
  grads: unknown,
  args: Arguments,
  needs: object,
): void {
  const names = tensorNamesOf(schema);
  if (!isPlainObject(grads) || Object.keys(grads).some((name) => !names.includes(name)))
    throw badArgument(where, 'the result', `gradients by name, as { ${names.join(', ')} }`, grads);
  for (const name in needs) {
    const input = args[name] as Tensor | readonly Tensor[];
    if (input instanceof Tensor) expectGradient(where, name, grads[name], input);
    else if (grads[name] !== null) {
      const oneEach = check<unknown[]>(
        `an array of ${input.length}`,
        (value) => Array.isArray(value) && value.length === input.length,
      );
      const list = expect(where, `the gradients of ${name}`, grads[name], oneEach);
      input.forEach((item, i) => expectGradient(where, `${name}[${i}]`, list[i], item));
    }
  }
}

/** An output that got no gradient gets zeros, as in PyTorch, which take no memory. */
function withZeros(grad: unknown, out: unknown): unknown {
  if (!Array.isArray(grad)) return grad;
  return (out as Tensor[]).map(
    (output, i) => (grad[i] as Tensor | null) ?? output.newFull([], 0).expand(output.shape),
  );
}

export function checkedBackward(
  op: string,
  schema: OpSchema,
  backward: (...given: Parameters<NonNullable<Op['backward']>>) => unknown,
): Op['backward'] {
  const where = `${op}'s backward`;
  return (grad, args, needs) => {
    try {
      const grads = backward(withZeros(grad, args.out), { ...args }, { ...needs });
      expectGradients(where, schema, grads, args, needs);
      return grads as Arguments;
    } catch (cause) {
      if (!(cause instanceof FlashtraceError && cause.code === 'DISPOSED')) throw cause;
      const message = `${where} used a tensor that has been freed. List each argument and output whose values it reads in saves`;
      throw new FlashtraceError('DISPOSED', message, { cause });
    }
  };
}
