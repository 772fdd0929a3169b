// A kernel counts sequences, heads and positions from the start of its own tensors. Where those are
// parts of larger ones, a mod must see the larger ones' indices.
import { Expression, INPUTS, type InputName, type Step } from './expression';
import type { Mods } from './schema';

export type Offsets = { readonly [Name in InputName]?: number };

/** Offsets are numbers of the expression, so all parts share one kernel. */
function offsetInputs({ steps: old, numbers: given, results }: Expression, offsets: Offsets) {
  const [steps, numbers, places] = [new Array<Step>(), [...given], new Array<number>()];
  const add = (step: Step): number => steps.push(step) - 1;
  for (const step of old) {
    let place = add({ ...step, operands: step.operands.map((operand) => places[operand]) });
    const offset = step.kind === 'input' ? offsets[INPUTS[+step.slot]] : undefined;
    if (offset !== undefined) {
      const slot = numbers.push(offset) - 1;
      const number = add({ kind: 'number', isFloat: false, slot, operands: [] });
      place = add({ kind: 'apply', isFloat: false, slot: 'add', operands: [place, number] });
    }
    places.push(place);
  }
  return new Expression(steps, numbers, {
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
