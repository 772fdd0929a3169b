// The conditions, beyond its arguments' signature, under which a trace holds. Guards outlive their
// trace, and made out here they cannot hold it.
import { describe } from '../backend/errors';
import type { Storage } from '../backend/storage';
import type { Tensor } from '../core/tensor';
import { gradInputs, Inputs, resolve, type Outsider } from './inputs';

export interface Guard {
  /** What must be so. */
  condition(): string;
  /** What has changed, if it no longer is. */
  failure(inputs: Inputs): string | undefined;
}

export function changed(name: string, before: string, now: string): string {
  return `${name} was ${before}, and is now ${now}`;
}

export function historyOf({ origin, isLeaf }: Pick<Tensor, 'origin' | 'isLeaf'>): string {
  return origin ? 'true (computed)' : String(isLeaf);
}

export function holdsStill(read: () => unknown, name: string): Guard {
  const value = read();
  return {
    condition: () => `${name} is ${describe(value)}`,
    failure() {
      const now = read();
      return Object.is(now, value) ? undefined : changed(name, describe(value), describe(now));
    },
  };
}

export function unchanged(tensor: Tensor): Guard {
  const { storage, offset, isLeaf } = tensor;
  const computed = tensor.origin !== undefined;
  const history = historyOf(tensor);
  const name = `a captured ${tensor.summary()}`;
  return {
    condition: () => `${name} keeps its memory, and its requiresGrad is ${history}`,
    failure() {
      if (tensor.disposed) return `${name} has been disposed of`;
      if (tensor.storage !== storage || tensor.offset !== offset)
        return `${name} has moved to other memory, as a ${tensor.summary()}`;
      if (tensor.isLeaf === isLeaf && (tensor.origin !== undefined) === computed) return undefined;
      return changed(`requiresGrad of ${name}`, history, historyOf(tensor));
    },
  };
}

export function nameOf(outsider: Outsider): string {
  return typeof outsider === 'number'
    ? `tensor argument ${outsider}`
    : `a captured ${outsider.summary()}`;
}

/** Which arguments are captured tensors too, or show their memory. */
export function sameAliasing(captured: Iterable<Tensor>, traced: Inputs): Guard {
  const known = new Set<Tensor | Storage>();
  for (const tensor of captured) known.add(tensor).add(tensor.storage);
  const aliasOf = (tensor: Tensor): Tensor | Storage | undefined =>
    known.has(tensor) ? tensor : known.has(tensor.storage) ? tensor.storage : undefined;
  const aliases = traced.tensors.map(aliasOf);
  return {
    condition: () =>
      aliases.some(Boolean)
        ? 'the same arguments share memory with the same captured tensors'
        : 'no argument shares memory with a captured tensor',
    failure({ tensors }) {
      const place = tensors.findIndex((tensor, i) => aliasOf(tensor) !== aliases[i]);
      if (place < 0) return undefined;
      return `${nameOf(place)} has changed in which captured tensor it shares memory with`;
    },
  };
}

/** For a gradient that the trace read before it wrote it. */
export function sameGradient(owner: Outsider, traced: Inputs): Guard {
  const gradIn = (inputs: Inputs): Inputs => gradInputs(resolve(owner, inputs));
  const describeGrad = ({ tensors: [grad] }: Inputs): string =>
    grad ? `a ${grad.summary()} with strides ${describe(grad.strides)}` : 'null';
  const name = `the grad of ${nameOf(owner)}`;
  const signature = gradIn(traced).signature();
  const before = describeGrad(gradIn(traced));
  return {
    condition: () => `${name} is ${before}`,
    failure(inputs) {
      const grad = gradIn(inputs);
      return grad.signature() === signature ? undefined : changed(name, before, describeGrad(grad));
    },
  };
}

/** For all such gradients: the passes reorder what does not share memory. */
export function sameGradientSharing(
  owners: readonly Outsider[],
  captured: Iterable<Tensor>,
  traced: Inputs,
): Guard {
  const known = new Set([...captured].map(({ storage }) => storage));
  const sharingIn = (inputs: Inputs): string => {
    const grads = owners.flatMap((owner) => gradInputs(resolve(owner, inputs)).tensors);
    const all = new Inputs([...inputs.tensors, ...grads]);
    return grads
      .map(({ storage }) => (known.has(storage) ? `#${storage.serial}` : all.placeOf(storage)))
      .join();
  };
  const before = sharingIn(traced);
  return {
    condition: () => 'each grad shares memory with the same tensors, or with none',
    failure: (inputs) =>
      sharingIn(inputs) === before ? undefined : 'a grad has changed in what it shares memory with',
  };
}
