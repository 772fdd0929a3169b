import { type Tensor } from '../../core/tensor';
import { checked, load } from '../../ir/trace';
import { elementwise } from '../sharding/rules';
import { registerBody } from './bodies';
import { indexOperand } from './operands';

const checkedBelowOp = registerBody({
  name: 'checkedBelow',
  schema: { x: 'tensor', limit: 'size' },
  meta: ({ x }) => ({ shape: x.shape, dtype: indexOperand('checkedBelow', 'x', x).dtype }),
  sharding: elementwise,
  body: ({ x, limit }, at) => checked(load(x, at), Math.min(limit, 2 ** 31 - 1)),
});

/** `x`, and a fault for any element that is not from 0 to below `limit`. */
export function checkedBelow(x: Tensor, limit: number): Tensor {
  return checkedBelowOp({ x, limit });
}
