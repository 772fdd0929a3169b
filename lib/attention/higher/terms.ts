// Gradients of a sum of scalar terms, to any order, with one term's history in memory at a time.
// The derivative of such a gradient is again the gradient of a sum, with as many terms.
import { vjp } from '../../core/autograd/grad';
import { recordFunction } from '../../core/autograd/custom-gradient';
import { recomputing } from '../../core/autograd/recomputation';
import { variable } from '../../core/autograd/higher-order';
import { withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { zeros } from '../../ops/creation';

/** A float32 scalar, in differentiable ops. */
export type Term = (inputs: readonly Tensor[]) => Tensor;

/** One for each input, where it is wanted. */
export type Gradients = readonly (Tensor | undefined)[];

function placesOf(list: readonly unknown[]): number[] {
  return [...list.keys()].filter((place) => Boolean(list[place]));
}

function gradientsOf(
  term: Term,
  inputs: readonly Tensor[],
  places: readonly number[],
  createGraph: boolean,
): Gradients {
  const own = inputs.map((x, place) => (places.includes(place) ? variable(x) : x));
  const value = term(own);
  const variables = places.map((place) => own[place]);
  return vjp([value], [value.newFull([], 1)], variables, createGraph);
}

/** The slope of `term` by its inputs at `places`, in the directions that follow its `count` inputs. */
function slopeOf(term: Term, count: number, places: readonly number[]): Term {
  return (all) =>
    gradientsOf(term, all.slice(0, count), places, true).reduce<Tensor>(
      (sum, grad, i) => (grad ? sum.add(grad.mul(all[count + i]).sum()) : sum),
      zeros([], { device: all[0].device }),
    );
}

function sumOfGradients(
  terms: readonly Term[],
  inputs: readonly Tensor[],
  needed: readonly boolean[],
): Gradients {
  const places = placesOf(needed);
  const values = inputs.map((x, place) => (needed[place] ? x.detach().to('float32') : x.detach()));
  const sums = values.map((x, place) => (needed[place] ? x.newFull(x.shape, 0) : undefined));
  const add = (term: Term): void =>
    gradientsOf(term, values, places, false).forEach(
      (grad, i) => grad && sums[places[i]]?.add_(grad),
    );
  // A compiled function must not keep one pass's scores for the next.
  for (const term of terms)
    recomputing(() => withMode({ grad: true }, () => temporaries(() => add(term))));
  return sums;
}

/** Records that `gradients`, which have no history, are those of the sum of `terms` at `inputs`. */
export function recordGradients(
  gradients: Gradients,
  terms: readonly Term[],
  inputs: readonly Tensor[],
): void {
  const places = placesOf(gradients);
  const outputs = places.map((place) => gradients[place] as Tensor);
  recordFunction("attention's backward", inputs, outputs, backwardOf(terms, places), false);
}

function backwardOf(
  terms: readonly Term[],
  places: readonly number[],
): Parameters<typeof recordFunction>[3] {
  return (grads, inputs, _, needed) => {
    const given = placesOf(grads);
    const all = [...inputs, ...given.map((i) => grads[i] as Tensor)];
    const directed = given.map((i) => places[i]);
    const slopes = terms.map((term) => slopeOf(term, inputs.length, directed));
    const results = sumOfGradients(slopes, all, needed);
    recordGradients(results, slopes, all);
    return results;
  };
}
