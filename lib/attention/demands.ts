// What a call asks of a kernel, for choosing among those that lack something.
import { mode } from '../core/mode';
import type { Tensor } from '../core/tensor';

export const usesAny = (problem: object, options: readonly string[]): boolean =>
  Object.entries(problem).some(([name, value]) => Boolean(value) && options.includes(name));

export const needsGradient = (...tensors: (Tensor | undefined)[]): boolean =>
  mode.grad && tensors.some((x) => x?.requiresGrad);
