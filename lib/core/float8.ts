// float8 tensors are for storage and for attention. These are their refusals, and their gradients' dtype.
import { badArgument, FlashtraceError } from '../backend/errors';
import { FLOAT8, type DType, type View } from '../backend/view';
import { mode } from './mode';

export function refuseFloat8(where: string, name: string, value: View | DType): void {
  if ((typeof value === 'string' ? value : value.dtype) !== FLOAT8) return;
  const remedy =
    typeof value === 'string'
      ? `compute in another and convert with to('${FLOAT8}')`
      : "convert it with to('bfloat16')";
  throw badArgument(
    where,
    name,
    `of a dtype other than ${FLOAT8}, which is only for storage and attention() (${remedy})`,
    value,
    'DTYPE_MISMATCH',
  );
}

/** Gradients span more than float8 does. */
export const gradientDtype = (dtype: DType): DType => (dtype === FLOAT8 ? 'float32' : dtype);

/** For where dropping a tensor's history would leave a model silently untrained. */
export function refuseGradient(
  where: string,
  name: string,
  tensor: { requiresGrad: boolean },
  through: string,
): void {
  if (!mode.grad || !tensor.requiresGrad) return;
  throw new FlashtraceError(
    'AUTOGRAD',
    `${where}: ${name} has requiresGrad, but no gradient passes through ${through}. Use detach() or noGrad()`,
  );
}
