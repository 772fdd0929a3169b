// float8 is for storage and for attention's forward pass. These are its refusals everywhere else.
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
    `of a dtype other than ${FLOAT8}, which is only for storage and the forward pass of attention() (${remedy})`,
    value,
    'DTYPE_MISMATCH',
  );
}

/** For what goes into float8, where dropping its history would leave a model silently untrained. */
export function refuseGradient(
  where: string,
  name: string,
  tensor: { requiresGrad: boolean },
): void {
  if (!mode.grad || !tensor.requiresGrad) return;
  throw new FlashtraceError(
    'AUTOGRAD',
    `${where}: ${name} has requiresGrad, but no gradient passes through ${FLOAT8}. Use detach() or noGrad()`,
  );
}
