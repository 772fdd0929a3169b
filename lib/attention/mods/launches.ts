// How mods end a launch, in the order that native/binding/decode_mods.cc reads.
import type { Device } from '../../backend/device';
import type { Launch } from '../../backend/launch';
import type { View } from '../../backend/view';
import type { ViewsOf } from '../../core/dispatch/registry';
import type { Problem } from '../problem';
import { Expression, STEP_KINDS } from './expression';
import { kernelsOf } from './kernels';
import type { Mods } from './schema';
import { select, type Selection } from './selection';

interface Words {
  readonly tensors: (View | undefined)[];
  readonly numbers: (number | boolean | string)[];
}

function write(
  { tensors, numbers }: Words,
  expression: Expression | undefined,
  captured: readonly View[] = [],
  gradients: readonly View[] = [],
): void {
  if (!expression) return void numbers.push(0);
  numbers.push(expression.steps.length, captured.length);
  const differentiated = expression.differentiated();
  captured.forEach((view, i) => tensors.push(view, gradients[differentiated.indexOf(i)]));
  for (const { kind, isFloat, slot, operands } of expression.steps) {
    numbers.push(STEP_KINDS.indexOf(kind), isFloat);
    if (kind !== 'convert') numbers.push(kind === 'number' ? expression.numbers[+slot] : slot);
    if (kind === 'load') numbers.push(operands.length);
    numbers.push(...operands);
  }
  const { value, slope, partials = [] } = expression.results;
  numbers.push(value);
  if (slope === undefined) return;
  numbers.push(slope, partials.length);
  for (const { load, derivative } of partials) numbers.push(load, derivative);
}

/** `selection` says what a GPU runs. */
export function withMods(
  launch: Launch,
  mods: ViewsOf<Mods>,
  {
    device,
    selection,
    gradients,
  }: { device: Device; selection?: Selection; gradients?: readonly View[] },
): Launch {
  const words: Words = {
    tensors: [...launch.tensors, mods.blocks],
    numbers: [...(launch.numbers ?? [])],
  };
  write(words, mods.scoreMod, mods.scoreTensors, gradients);
  write(words, mods.maskMod, mods.maskTensors);
  const [first = -1, second = -1] =
    selection && device !== 'cpu' ? kernelsOf(selection, mods, device) : [];
  words.numbers.push(...(mods.blockSize ?? []), selection?.decodes ?? false, first, second);
  return { kernel: launch.kernel, ...words };
}

/**
 * Ends an attention launch with its problem's mods, if it has any. A backward pass gives the
 * `gradients` of the tensors that the score mod has derivatives for.
 */
export function withModsOf(
  launch: Launch,
  problem: ViewsOf<Problem>,
  gradients?: readonly View[],
): Launch {
  const { scoreMod, maskMod, q } = problem;
  if (!scoreMod && !maskMod) return launch;
  const mods = { ...problem, scoreMod: gradients ? scoreMod : scoreMod?.withoutDerivatives() };
  const selection = select(problem, gradients !== undefined);
  return withMods(launch, mods, { device: q.storage.device, selection, gradients });
}
