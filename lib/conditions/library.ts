// Which of this package's functions are sure to give a tensor. Others run ops too, such as `item`.
import { Tensor } from '../core/tensor';

const words = (text: string): ReadonlySet<string | undefined> => new Set(text.split(/\s+/));

const PREDICATES = words('eq ne lt le gt ge and or not');

const OTHER_METHODS = words(`backward data dataSync dispose isContiguous item numel split topk
  toArray unbind constructor toString`);

const FUNCTIONS = words(`arange attention cat crossEntropy dropout embedding empty full gelu
  layerNorm linear memoryEfficientAttention mseLoss ones onesLike rand randint randn randnLike relu
  rmsNorm rotary sampleLogits sampleRows scaledDotProductAttention silu splashAttention stack tensor where zeros
  zerosLike`);

/** These give what their callback does. */
export const WRAPPERS = words('autocast noGrad scope');

export function givesBool(name: string | undefined): boolean {
  return PREDICATES.has(name);
}

/** An op in place is called for its effect, as in `x.add_(1) && y`, and is left out. */
export function isTensorMethod(name: string | undefined): boolean {
  if (name?.endsWith('_')) return false;
  const member = Object.getOwnPropertyDescriptor(Tensor.prototype, name ?? '');
  return typeof member?.value === 'function' && !OTHER_METHODS.has(name);
}

export function isTensorFunction(name: string | undefined): boolean {
  return FUNCTIONS.has(name);
}
