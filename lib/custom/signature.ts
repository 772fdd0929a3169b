// Compiles a user's kernel, and learns its parameters' types from the compiler, with no GPU.
import { modulesOf, type Module, type Target } from '../backend/code';
import { FlashtraceError } from '../backend/errors';
import type { DType } from '../backend/view';

export type ScalarKind = 'bool' | 'int32' | 'int64' | 'float32' | 'float64';

/** A pointer takes a tensor of `dtype`, or of any. A whole number lies in `range`. */
export type ParameterType = { readonly name: string } & (
  | { readonly kind: 'pointer'; readonly dtype?: DType }
  | { readonly kind: ScalarKind; readonly range?: readonly [number, number] }
);

const SAFE = Number.MAX_SAFE_INTEGER;

const TYPES: readonly ParameterType[] = [
  { name: 'float*', kind: 'pointer', dtype: 'float32' },
  { name: 'half*', kind: 'pointer', dtype: 'float16' },
  { name: 'bfloat16*', kind: 'pointer', dtype: 'bfloat16' },
  { name: 'int*', kind: 'pointer', dtype: 'int32' },
  { name: 'unsigned*', kind: 'pointer', dtype: 'int32' },
  { name: 'bool*', kind: 'pointer', dtype: 'bool' },
  { name: 'unsigned char*', kind: 'pointer', dtype: 'bool' },
  { name: 'void*', kind: 'pointer' },
  { name: 'bool', kind: 'bool' },
  { name: 'int', kind: 'int32', range: [-(2 ** 31), 2 ** 31 - 1] },
  { name: 'unsigned', kind: 'int32', range: [0, 2 ** 32 - 1] },
  { name: 'long', kind: 'int64', range: [-SAFE, SAFE] },
  { name: 'long long', kind: 'int64', range: [-SAFE, SAFE] },
  { name: 'unsigned long', kind: 'int64', range: [0, SAFE] },
  { name: 'unsigned long long', kind: 'int64', range: [0, SAFE] },
  { name: 'float', kind: 'float32' },
  { name: 'double', kind: 'float64' },
];

const MARKER = 'flashtrace-signature:';
const FIRST_LETTER = 'a'.charCodeAt(0);

/** A constant that leaves the marker in the image, then a letter for each parameter's place in `TYPES`. */
function probe(entry: string): string {
  const letters = TYPES.map(
    ({ name }, i) => `template <> constexpr char letter<${name}> = ${FIRST_LETTER + i};`,
  );
  return `namespace ft::probe {
template <class T> constexpr char letter = '?';
template <class T> constexpr char letter<const T*> = letter<T*>;
${letters.join('\n')}
template <class Kernel> struct Signature;
template <class... Parameters> struct Signature<void(Parameters...)> {
  char text[${MARKER.length + 1} + sizeof...(Parameters)] = {${Buffer.from(MARKER).join()}, letter<Parameters>..., 0};
};
}
__device__ ft::probe::Signature<decltype(${entry})> flashtrace_signature;`;
}

export interface CompiledKernel {
  readonly module: Module;
  /** The entry's name in the image, which is mangled unless it is `extern "C"`. */
  readonly symbol: string;
  readonly parameters: readonly ParameterType[];
}

export function compileKernel(
  op: string,
  { source, entry }: { source: string; entry: string },
  target: Target,
): CompiledKernel {
  // hipRTC declares a `half` of its own, whose product with a float is ambiguous.
  const text = `#include "${target.backend}/intrinsics.cuh"
${target.backend === 'hip' ? '#define half flashtrace_half' : ''}
using half = ft::gpu::Float16;
using bfloat16 = ft::gpu::BFloat16;
#line 1
${source}
#line 1 "entry"
${probe(entry)}`;
  const [module] = modulesOf([{ name: `${op.replace(/\W/g, '_')}.cu`, text }], target);
  const image = Buffer.from(module.image).toString('latin1');
  const name = `(${entry}|_Z${entry.length}${entry}\\w*)`;
  // A cubin has a section for each kernel, and AMD's code object a descriptor.
  const pattern = target.backend === 'hip' ? `\0${name}\\.kd\0` : `\\.text\\.${name}\0`;
  const symbol = new RegExp(pattern).exec(image)?.[1];
  const letters = new RegExp(`${MARKER}([a-z?]*)\0`).exec(image)?.[1];
  if (symbol === undefined || letters === undefined) {
    throw new FlashtraceError(
      'BAD_SOURCE',
      `${op}: the entry ${entry} must be a __global__ function that is not static, a template or in a namespace`,
    );
  }
  const parameters = Array.from(letters, (letter, i) => {
    if (letter !== '?') return TYPES[letter.charCodeAt(0) - FIRST_LETTER];
    throw new FlashtraceError(
      'BAD_SOURCE',
      `${op}: parameter ${i} of ${entry} must be one of ${TYPES.map(({ name }) => name).join(', ')}. Take any other pointer as void*, and cast it`,
    );
  });
  return { module, symbol, parameters };
}
