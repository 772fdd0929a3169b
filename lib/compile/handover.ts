// A function's first break comes in the middle of an ordinary trace. The body is never restarted, so
// all that it holds is made what it would be had it run lazily from the start.
import { reachableFrom } from '../core/history';
import { mode } from '../core/mode';
import { Tensor } from '../core/tensor';
import { gradInputs, Places, type Inputs } from './inputs';
import type { LazyTracer } from './lazy';
import { nodeOf } from './node';
import type { Trace } from './trace';

/** The real tensor for each stand-in of an argument or a gradient, and the real places of their storages. */
function realsOf(trace: Trace): { reals: Map<Tensor, Tensor>; places: Places } {
  const reals = new Map<Tensor, Tensor>();
  const places = new Places();
  const add = (inputs: Inputs, standIns: readonly Tensor[]): void => {
    inputs.bind(standIns, places);
    standIns.forEach((standIn, i) => reals.set(standIn, inputs.tensors[i]));
  };
  add(trace.inputs, trace.standIns);
  for (const [owner, { initial }] of trace.gradSlots) if (initial) add(gradInputs(owner), initial);
  return { reals, places };
}

/** From now on the two handles are one tensor, with one state and one place in a history. */
function merge(standIn: Tensor, real: Tensor): void {
  real.exposed ||= standIn.exposed;
  for (const field of Object.keys(standIn)) {
    Object.defineProperty(standIn, field, {
      get: (): unknown => Reflect.get(real, field),
      set: (value) => Reflect.set(real, field, value),
    });
  }
  for (const method of ['source', 'dispose', 'peekGrad', 'replaceGrad'] as const)
    Object.defineProperty(standIn, method, { value: real[method].bind(real) });
}

function moveViews(tensors: Iterable<Tensor>, places: Places): void {
  for (const tensor of tensors) {
    if (tensor.disposed || !places.has(tensor.storage)) continue;
    const detached = tensor.epoch === undefined;
    tensor.point(places.view(tensor));
    if (detached) tensor.epoch = undefined;
  }
  for (const storage of places.keys()) storage.fake = undefined;
}

/** A trace ends each history at the tensors from outside. Now it goes on into theirs. */
function joinHistories(tensors: Iterable<Tensor>): void {
  for (const node of reachableFrom([...tensors].flatMap(({ origin }) => origin ?? [])))
    node.redirect((source) => (source instanceof Tensor ? source.source() : source));
}

export function handOver(trace: Trace, lazy: LazyTracer): void {
  const { reals, places } = realsOf(trace);
  mode.tracer = lazy;
  trace.scope?.close([...trace.scope.members]);
  for (const storage of trace.storages) lazy.own(storage).fake = undefined;
  for (const { op, args, out, device } of trace.nodes)
    lazy.defer(nodeOf(op, args, out, device, (view) => places.view(view)));
  moveViews(trace.tensors, places);
  reals.forEach((real, standIn) => merge(standIn, real));
  joinHistories(trace.tensors);

  // What frees memory comes last, when the ops that still need it have their hold on it.
  for (const [owner, { initial, current }] of trace.gradSlots) {
    if (!initial || current !== initial[0])
      owner.storeGrad(current && (reals.get(current) ?? current));
  }
  for (const tensor of trace.spared) tensor.dispose();
}
