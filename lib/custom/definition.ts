// What `defineOp` takes, and the checks on it.
import { badArgument } from '../backend/errors';
import type { DType, Shape } from '../backend/view';
import { check, expect, isPlainObject, KINDS, oneOf, type Check } from '../core/checks';
import type { ArgumentsOf, Each, Needs } from '../core/dispatch/registry';
import type { Tensor } from '../core/tensor';

const ARGUMENT_KINDS = [
  ...(['tensor', 'tensors', 'number', 'int', 'ints', 'shape'] as const),
  ...(['boolean', 'string', 'dtype', 'device'] as const),
];
type ArgumentKind = (typeof ARGUMENT_KINDS)[number];

/** Each argument's kind, by name. A trailing `?` makes it optional. */
export type OpSchema = Readonly<Record<string, ArgumentKind | `${ArgumentKind}?`>>;

/** One output. Without `strides` it is contiguous. */
export interface OutputSpec {
  readonly shape: Shape;
  readonly dtype: DType;
  readonly strides?: Shape;
}

/** A tensor as `launch` sees it: a layout, with no values. */
export interface KernelTensor {
  readonly shape: Shape;
  readonly strides: Shape;
  readonly dtype: DType;
  readonly ndim: number;
  numel(): number;
}

export interface KernelLaunch {
  /** Blocks, as x or as [x, y, z]. */
  readonly grid: number | readonly number[];
  /** Threads in a block, likewise. */
  readonly block: number | readonly number[];
  /** Dynamic shared memory. */
  readonly sharedBytes?: number;
  /**
   * One value for each of the kernel's parameters, which is checked against that parameter's type.
   *
   * | parameter | takes |
   * | --- | --- |
   * | `float*`, `half*`, `bfloat16*` | a float32, float16 or bfloat16 tensor |
   * | `int*`, `unsigned*` | an int32 tensor |
   * | `bool*`, `unsigned char*` | a bool tensor |
   * | `void*` | any tensor |
   * | `int`, `long`, `long long`, and their unsigned forms | a whole number in range |
   * | `float`, `double` | a number |
   * | `bool` | a boolean |
   *
   * A pointer may be `const`, and also takes null. It points at the tensor's first element, and is
   * aligned only to that element's size.
   */
  readonly args: readonly (KernelTensor | number | boolean | null)[];
}

type ForLaunch<T> = T extends Tensor
  ? KernelTensor
  : T extends readonly Tensor[]
    ? readonly KernelTensor[]
    : T;

export interface SourceKernel<Args, Out> {
  readonly source: string;
  /** The name of a `__global__` function. */
  readonly entry: string;
  /** Takes inputs as they lie in memory. By default each that is not contiguous is copied first. */
  readonly strided?: boolean;
  launch(args: { readonly [Name in keyof Args]: ForLaunch<Args[Name]> }, out: Out): KernelLaunch;
}

type Outputs = OutputSpec | readonly OutputSpec[];
type TypeScriptKernel<Args, M> = (args: Args, out: Each<M, Tensor>) => unknown;
type GpuKernel<Args, M> = TypeScriptKernel<Args, M> | SourceKernel<Args, Each<M, KernelTensor>>;
type Gradient = Tensor | false | null | undefined;

export interface CustomOpDefinition<S extends OpSchema, M extends Outputs> {
  readonly name: string;
  /**
   * Each argument's kind: `tensor`, `tensors`, `number`, `int`, `ints`, `shape`, `boolean`,
   * `string`, `dtype` or `device`. A trailing `?` makes the argument optional.
   */
  readonly schema: S;
  /** Checks the arguments and describes the outputs, without reading any tensor's values. */
  meta(args: ArgumentsOf<S>): M;
  /**
   * A kernel for any of `cpu`, `cuda` and `hip`. It fills the outputs that it is given, which start
   * uninitialised.
   *
   * A TypeScript kernel, `(args, out) => { ... }`, may use any op and read any value. It runs
   * without gradients or autocast, the tensors that it makes are freed, and returning one of them
   * is an error. In a compiled function it runs where the body calls it, after the ops before it.
   * That does not count as a graph break, so `fullgraph` allows it.
   *
   * A GPU kernel, `{ source, entry, launch }`, is compiled by NVRTC or hipRTC at first use and
   * cached on disk. `entry` names a `__global__` function that is not static, a template or in a
   * namespace. There are no standard headers, but CUDA's maths and intrinsics are built in, and so
   * are `int32_t`, `int64_t` and their unsigned forms. `half` and `bfloat16` convert to and from
   * `float`. `launch` must depend only on its arguments.
   *
   * An input that is not contiguous is copied for a GPU kernel, or refused if the op mutates it.
   * With `strided: true` it is passed as it is, and `launch` must pass on the strides.
   */
  readonly kernels: {
    readonly cpu?: TypeScriptKernel<ArgumentsOf<S>, M>;
    readonly cuda?: GpuKernel<ArgumentsOf<S>, M>;
    readonly hip?: GpuKernel<ArgumentsOf<S>, M>;
  };
  /**
   * Returns the gradient of each argument that `needs` one, by name: a tensor, null for zero, or
   * for `tensors` an array of those. Each is summed to its argument's shape and cast to its dtype.
   * `args.out` is the op's result. With several outputs `grad` is an array, with zeros for an
   * output that got no gradient.
   */
  backward?(
    grad: Each<M, Tensor>,
    args: ArgumentsOf<S> & { readonly out: Each<M, Tensor> },
    needs: Needs<S>,
  ): { readonly [Name in keyof S]?: Gradient | readonly Gradient[] };
  /**
   * The tensors whose values `backward` reads: names of arguments, `'out'` or `'out[1]'`. Of the
   * others it may read only the layout.
   */
  readonly saves?: readonly ((keyof S & string) | 'out' | `out[${number}]`)[];
  /**
   * The arguments that the kernels write. Gradients do not follow such a write. So outside `noGrad`
   * it is an error to mutate an argument that has `requiresGrad`, or to pass one to an op that
   * mutates floats and has no `backward`.
   */
  readonly mutates?: readonly (keyof S & string)[];
}

export type AnySourceKernel = SourceKernel<Readonly<Record<string, unknown>>, unknown>;

const FUNCTION = check('a function', (value) => typeof value === 'function');
const OBJECT = check<Record<string, unknown>>('an object', isPlainObject);
const NAMES = check<readonly string[]>(
  'an array of names',
  (value) => Array.isArray(value) && Array.from(value).every((name) => KINDS.string.test(name)),
);
const GPU_KERNEL = check(
  'a function, or { source, entry, launch }',
  (value) => FUNCTION.test(value) || isPlainObject(value),
);
const IDENTIFIER = check<string>(
  'an identifier',
  (value) => KINDS.string.test(value) && /^[A-Za-z_]\w*$/.test(value),
);
const KIND = oneOf(...ARGUMENT_KINDS);
const TEXT = check<string>(
  'a string that is not empty',
  (value) => KINDS.string.test(value) && value !== '',
);

/** Checks an object's fields, and refuses any others. */
export function expectFields(
  where: string,
  name: string,
  value: unknown,
  required: Record<string, Check<unknown>>,
  optional: Record<string, Check<unknown>> = {},
): Record<string, unknown> {
  const kinds = { ...required, ...optional };
  const listed = Object.keys(kinds).join(', ');
  if (!isPlainObject(value))
    throw badArgument(where, name, `an object such as { ${listed} }`, value);
  for (const field in value) {
    if (!Object.hasOwn(kinds, field))
      throw badArgument(where, `each field of ${name}`, `one of ${listed}`, field);
  }
  for (const field in kinds) {
    if (field in required || value[field] !== undefined)
      expect(where, `${name}.${field}`, value[field], kinds[field]);
  }
  return value;
}

function expectSchema(where: string, schema: Record<string, unknown>): void {
  for (const [name, kind] of Object.entries(schema)) {
    // An object lists number-like keys first, which would reorder positional arguments.
    if (name === 'out' || name in Object.prototype || !IDENTIFIER.test(name))
      throw badArgument(
        where,
        'each name in schema',
        "an identifier other than 'out' and Object's own",
        name,
      );
    if (typeof kind !== 'string' || !KIND.test(kind.replace(/\?$/, '')))
      throw badArgument(
        where,
        `schema.${name}`,
        `${KIND.expected}, with ? after it if optional`,
        kind,
      );
  }
}

export function tensorNamesOf(schema: OpSchema): string[] {
  return Object.keys(schema).filter((name) => schema[name].startsWith('tensor'));
}

export function expectDefinition(definition: unknown): void {
  expectFields(
    'defineOp',
    'definition',
    definition,
    { name: TEXT, schema: OBJECT, meta: FUNCTION, kernels: OBJECT },
    { backward: FUNCTION, saves: NAMES, mutates: NAMES },
  );
  const {
    name,
    schema,
    kernels,
    saves = [],
    mutates = [],
  } = definition as CustomOpDefinition<OpSchema, Outputs>;
  const where = `defineOp ${name}`;
  expectSchema(where, schema);
  expectFields(where, 'kernels', kernels, {}, { cpu: FUNCTION, cuda: GPU_KERNEL, hip: GPU_KERNEL });
  for (const [backend, kernel] of Object.entries(kernels)) {
    if (typeof kernel !== 'object') continue;
    const required = { source: TEXT, entry: IDENTIFIER, launch: FUNCTION };
    expectFields(where, `kernels.${backend}`, kernel, required, { strided: KINDS.boolean });
  }
  const tensors = tensorNamesOf(schema);
  const expected = `a tensor argument (${tensors.join(', ')})`;
  for (const mutated of mutates)
    if (!tensors.includes(mutated)) throw badArgument(where, 'each of mutates', expected, mutated);
  for (const saved of saves) {
    if (!tensors.includes(saved) && !/^out(\[(0|[1-9]\d*)\])?$/.test(saved))
      throw badArgument(where, 'each of saves', `${expected}, 'out' or 'out[N]'`, saved);
  }
}
