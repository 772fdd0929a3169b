// Moves rows to their experts and back, with the indices left on the device. A slot is one token's
// choice of one expert. Each move's gradient is a lookup too, where `embedding`'s would have to sort.
import type { DType } from '../backend/view';
import { recordLinearMap, recordPureFunction } from '../core/autograd/custom-gradient';
import { withMode } from '../core/mode';
import type { Tensor } from '../core/tensor';
import { arange } from '../ops/creation';
import { countingSort } from '../ops/indexing/counting-sort';
import { embedding } from '../ops/indexing/lookup';

const WHERE = 'mixExperts';

/** The slots, in the order of their experts. */
export interface Slots {
  /** `[tokens, chosen]`: each slot's place in that order. */
  readonly places: Tensor;
  /** For each place, its slot and its token. */
  readonly order: Tensor;
  readonly tokens: Tensor;
  /** The place at which each expert's slots end. */
  readonly ends: Tensor;
}

export function slotsOf(indices: Tensor, experts: number): Slots {
  const { places, ends } = countingSort(indices.flatten(), experts);
  const order = places.scatter(0, places, arange(places.numel(), { device: places.device }));
  return {
    places: places.view(indices.shape),
    order,
    tokens: order.floorDiv(indices.shape[1]),
    ends,
  };
}

/** `results` has a row for each slot. */
export function weightedSum(results: Tensor, weights: Tensor): Tensor {
  return results
    .view([...weights.shape, results.shape[1]])
    .mul(weights.unsqueeze(-1))
    .sum(1);
}

const dispatchedBackward = (grad: Tensor, places: Tensor): Tensor => embedding(places, grad).sum(1);

/** The row of `x` for each place. */
export function dispatched(
  x: Tensor,
  { tokens, places }: Pick<Slots, 'tokens' | 'places'>,
): Tensor {
  const out = embedding(tokens, x.detach());
  recordLinearMap(WHERE, x, places, out, dispatchedBackward);
  return out;
}

/** Multiplies the row for each place by its slot's weight. */
export function weighed(rows: Tensor, weights: Tensor, slots: Slots): Tensor {
  const bySlot = { tokens: slots.order, places: slots.places.view([-1, 1]) };
  return rows.mul(dispatched(weights.reshape([-1, 1]), bySlot)).to(rows.dtype);
}

const collectedBackward = (grad: Tensor, tokens: Tensor, dtype: DType): Tensor =>
  embedding(tokens, grad.to(dtype));

/** Each token's float32 sum of `results`, which has a row for each place. */
export function collected(results: Tensor, { places, tokens }: Slots): Tensor {
  const out = embedding(places, results.detach()).sum(1, { dtype: 'float32' });
  recordLinearMap(WHERE, results, tokens, out, collectedBackward);
  return out;
}

/** It works in the experts' order, so that neither pass has to keep the results in the tokens'. */
function combinedBackward(
  [grad]: readonly (Tensor | null)[],
  [results, weights, places, order, tokens]: readonly Tensor[],
  _: readonly Tensor[],
  needed: readonly boolean[],
): (Tensor | undefined)[] {
  const byPlace = embedding(order, weights.reshape([-1, 1]));
  // Each row is read once for each slot. It is rounded first, as the gradient of a Linear's result is.
  const spread = embedding(tokens, (grad as Tensor).to(results.dtype)).to((grad as Tensor).dtype);
  const ofResults = needed[0] ? spread.mul(byPlace).to(results.dtype) : undefined;
  const ofWeights = needed[1] ? spread.mul(results).sum(1, { keepdim: true }) : undefined;
  return [ofResults, ofWeights && embedding(places, ofWeights).squeeze(2)];
}

/** Each token's weighted sum of `results`, which has a row for each place. */
export function combined(results: Tensor, weights: Tensor, slots: Slots): Tensor {
  const { places, order, tokens } = slots;
  const out = withMode({ grad: false }, () =>
    weightedSum(embedding(places.flatten(), results), weights),
  );
  recordPureFunction(WHERE, [results, weights, places, order, tokens], out, combinedBackward);
  return out;
}
