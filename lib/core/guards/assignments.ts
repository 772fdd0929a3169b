// Assignments to a tensor that JavaScript would accept, and that would change none of its values.
import { describe, FlashtraceError } from '../../backend/errors';
import { Tensor } from '../tensor';

function refuse(what: string, remedy: string): never {
  throw new FlashtraceError('INVALID_ARGUMENT', `a tensor's ${what} cannot be assigned. ${remedy}`);
}

const REMEDIES: Partial<Record<string, string>> = {
  data: 'Use noGrad(() => tensor.copy_(source))',
  device: 'Use to()',
  dtype: 'Use to()',
};

/** Sees each assignment to a name that the tensor does not have. A user's own field is fine. */
const NEW_NAMES: ProxyHandler<object> = {
  set(target, name, value, tensor: Tensor) {
    if (typeof name === 'symbol') return Reflect.set(target, name, value, tensor);
    if (!/^[\p{ID_Start}_$][\p{ID_Continue}$]*$/u.test(name)) {
      const remedy = 'Use fill_ or copy_ on a select() or narrow() of it, or where()';
      refuse(`element ${describe(name)}`, remedy);
    }
    if (/^requires_?grad_?$/i.test(name)) refuse(name, 'The name is requiresGrad');
    return Reflect.set(target, name, value, tensor);
  },
};

/** To be called once `Tensor` has all its members. */
export function refuseLostAssignments(): void {
  const { prototype } = Tensor;
  for (const [name, member] of Object.entries(Object.getOwnPropertyDescriptors(prototype))) {
    // Outside strict mode, an assignment to a getter is ignored. `data` is PyTorch's name for the values.
    if (name !== 'data' && (member.set || !member.get)) continue;
    Object.defineProperty(prototype, name, {
      ...(name === 'data' && { get: (): unknown => member.value }),
      set: () => refuse(name, REMEDIES[name] ?? 'Make another tensor, as with reshape()'),
    });
  }
  Object.setPrototypeOf(prototype, new Proxy({}, NEW_NAMES));
}
