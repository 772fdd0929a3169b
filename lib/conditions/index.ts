// JavaScript cannot trap a condition, and takes any tensor to be true. So the code that a mod or a
// compiled body runs is parsed, and each value that is known to be a tensor is followed to its uses.
import { stringConversion } from '../core/tensor';
import { checkIndex } from './stack';

export { ConditionError } from './misuse';
export { callChecked, checkModOp } from './mods';
export { checkParameters } from './parameters';
export { checkConditions } from './stack';

stringConversion.check = checkIndex;
