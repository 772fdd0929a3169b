// A kernel counts sequences, heads and positions from the start of its own tensors. Where those are
// parts of larger ones, a mod must see the larger ones' indices.
import type { Step } from '../../ir/expr';
import { Expression, type InputName } from './expression';
import type { Mods } from './schema';

export type Offsets = { readonly [Name in InputName]?: number };

/** Offsets are numbers of the expression, so all parts share one kernel. */
function offsetInputs({ steps: old, results }: Expression, offsets: Offsets) {
  const [steps, places] = [new Array<Step>(), new Array<number>()];
  const add = (step: Step): number => steps.push(step) - 1;
  for (const step of old) {
    let place = add({ ...step, operands: step.operands.map((operand) => places[operand]) });
    const offset = step.kind === 'input' ? offsets[step.input] : undefined;
    if (offset !== undefined) {
      const number = add({ kind: 'constant', value: offset, exact: true, operands: [] });
      place = add({ kind: 'apply', fn: 'add', exact: true, operands: [place, number] });
    }
    places.push(place);
  }
  return new Expression(steps, {
    value: places[results.value],
    slope: results.slope === undefined ? undefined : places[results.slope],
    partials: results.partials?.map(({ load, derivative }) => ({
      load: places[load],
      derivative: places[derivative],
    })),
  });
}

/** The two mods, with `offsets` added to their inputs. */
export function offsetMods({ scoreMod, maskMod }: Mods, offsets: Offsets): Mods {
  return {
    scoreMod: scoreMod && offsetInputs(scoreMod, offsets),
    maskMod: maskMod && offsetInputs(maskMod, offsets),
  };
}
