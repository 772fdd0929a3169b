// Mods as the arguments of a launch.
import type { Device } from '../../backend/device';
import type { Fields } from '../../backend/kernels/launch';
import type { View } from '../../backend/view';
import type { ViewsOf } from '../../core/dispatch/registry';
import type { Problem } from '../problem';
import type { Expression } from './expression';
import { kernelsOf } from './kernels';
import type { Mods } from './schema';
import { select, type Selection } from './selection';

function modOf(
  expression: Expression,
  captured: readonly View[] = [],
  gradients: readonly View[] = [],
): Fields<'Mod'> {
  const differentiated = expression.differentiated();
  const { value, slope, partials = [] } = expression.results;
  return {
    steps: expression.steps as readonly Fields<'Step'>[],
    tables: captured.map((values, i) => ({
      values,
      gradient: gradients[differentiated.indexOf(i)],
    })),
    value,
    slope,
    partials,
  };
}

/** `selection` says what a GPU runs. */
export function modsOf(
  mods: ViewsOf<Mods>,
  device: Device,
  selection: Selection | undefined,
  gradients?: readonly View[],
): Fields<'Mods'> {
  const { scoreMod, maskMod, blocks, blockSize: [queries, keys] = [] } = mods;
  return {
    score: scoreMod && modOf(scoreMod, mods.scoreTensors, gradients),
    mask: maskMod && modOf(maskMod, mods.maskTensors),
    blocks: blocks && { kinds: blocks, queries, keys },
    kernels: selection && device !== 'cpu' ? kernelsOf(selection, mods, device) : [],
    decodes: selection?.decodes ?? false,
  };
}

/**
 * A problem's mods, if it has any. A backward pass gives the `gradients` of the tensors that the
 * score mod has derivatives for.
 */
export function modsOfProblem(
  problem: ViewsOf<Problem>,
  gradients?: readonly View[],
): Fields<'Mods'> | undefined {
  const { scoreMod, maskMod, q } = problem;
  if (!scoreMod && !maskMod) return undefined;
  const mods = { ...problem, scoreMod: gradients ? scoreMod : scoreMod?.withoutDerivatives() };
  return modsOf(mods, q.storage.device, select(problem, gradients !== undefined), gradients);
}
