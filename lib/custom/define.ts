import type { BackendName } from '../backend/addon';
import { backendOf } from '../backend/device';
import { badArgument } from '../backend/errors';
import { mapTensors } from '../core/dispatch/arguments';
import { register } from '../core/dispatch/dispatch';
import type {
  ArgumentsOf,
  Each,
  Launcher,
  Op,
  OpDefinition,
  OpFunction,
  Spec,
} from '../core/dispatch/registry';
import type { Tensor } from '../core/tensor';
import { checkedBackward, checkedKernel, checkedMeta } from './callbacks';
import {
  expectDefinition,
  type AnySourceKernel,
  type CustomOpDefinition,
  type OpSchema,
  type OutputSpec,
} from './definition';
import { sourceLauncher } from './source-kernel';

type TypeScriptKernel = NonNullable<Op['kernels']>[BackendName];

/** A checked definition, with its types erased. */
interface Definition extends Pick<Op, 'name' | 'meta' | 'backward' | 'mutates'> {
  readonly schema: OpSchema;
  readonly kernels: Readonly<Record<string, TypeScriptKernel | AnySourceKernel>>;
  readonly saves?: readonly string[];
}

/** Makes the inputs contiguous, on the backends whose kernels take them so. */
function densifier(
  op: string,
  backends: readonly string[],
  mutates: readonly string[],
): Op['prepare'] {
  return (args) =>
    mapTensors(args, ({ name, tensor }) => {
      if (tensor.isContiguous() || !backends.includes(backendOf(tensor.device))) return tensor;
      if (!mutates.includes(name)) return tensor.clone();
      throw badArgument(
        op,
        name,
        'contiguous, since a kernel that is not strided writes it',
        tensor,
      );
    });
}

/**
 * Adds an op with your own kernels to `ops`, and returns it. The op takes its arguments in the
 * schema's order, or as one object by name. It takes part in autograd and works on the `'meta'`
 * device. The compiler never merges or fuses it, and autocast leaves its arguments alone.
 *
 * All of its tensors must be on one device, which chooses the kernel. An op with no tensor
 * arguments runs on the device in its argument named `device`, or on the CPU. Its outputs are
 * always new memory, and never views of an argument.
 */
export function defineOp<const S extends OpSchema, M extends OutputSpec | readonly OutputSpec[]>(
  definition: CustomOpDefinition<S, M>,
): OpFunction<ArgumentsOf<S>, Each<M, Tensor>> {
  expectDefinition(definition);
  const { name, meta, kernels, backward, ...rest } = definition as unknown as Definition;
  const schema = Object.freeze({ ...rest.schema });
  const mutates = [...(rest.mutates ?? [])];
  const functions: Record<string, TypeScriptKernel> = {};
  const launchesOn: Record<string, Launcher> = {};
  const denseOn: string[] = [];
  for (const [backend, kernel] of Object.entries(kernels)) {
    if (typeof kernel === 'function') functions[backend] = checkedKernel(name, kernel, mutates);
    else if (kernel) {
      launchesOn[backend] = sourceLauncher(name, { ...kernel });
      if (!kernel.strided) denseOn.push(backend);
    }
  }
  const op: Omit<Op, 'parameters'> = {
    name,
    schema,
    custom: true,
    prepare: denseOn.length > 0 ? densifier(name, denseOn, mutates) : undefined,
    meta: checkedMeta(name, meta, mutates, backward !== undefined),
    kernels: functions,
    launchesOn,
    backward: backward && checkedBackward(name, schema, backward),
    saves: [...(rest.saves ?? [])],
    mutates: mutates.length > 0 ? mutates : undefined,
  };
  return register(op as unknown as OpDefinition<S, M & Spec>);
}
