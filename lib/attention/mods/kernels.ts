// Compiling the selected kernels around the source of their mods.
import type { SourceFile } from '../../backend/addon-types';
import { modulesOf, targetOf } from '../../backend/code';
import type { Device } from '../../backend/device';
import type { View } from '../../backend/view';
import type { ViewsOf } from '../../core/dispatch/registry';
import type { Mods } from './schema';
import { MATH_HEADERS, type Selection } from './selection';
import { ELEMENT_TYPES, isDenseAt, maskSource, scoreSource } from './source';

export function sourcesOf(selection: Selection, mods: ViewsOf<Mods>): SourceFile[] {
  const { kernels, math, dtype = 'float32', constants } = selection;
  const declarations = Object.entries(constants).map(
    ([name, value]) => `  static constexpr auto ${name} = ${value};`,
  );
  return kernels.map(({ header, type, withPartials }) => ({
    name: 'mods.cu',
    text: `#include "${header}"
#include "${MATH_HEADERS[math]}"

namespace ft::generated {

namespace math = ${math};
using gpu::values::apply, gpu::values::converted;

struct Mods {
  using Element = ${ELEMENT_TYPES[dtype]};
${declarations.join('\n')}
${scoreSource(mods.scoreMod, mods.scoreTensors, withPartials)}
${maskSource(mods.maskMod, mods.maskTensors)}
};

using Kernel = ${type};

}  // namespace ft::generated

using ft::generated::Kernel;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, 1)
    modded(const FT_GRID_CONSTANT Kernel::Params params) {
  Kernel::run(params);
}
`,
  }));
}

function formOf(view: View): string {
  return `${view.dtype} ${view.shape.map((_, dim) => isDenseAt(view, dim)).join()}`;
}

/** Spares each eager call the writing of its source. */
const loaded = new Map<string, number[]>();

/** The addon's numbers for the kernels, which are compiled if no cache has them. */
export function kernelsOf(selection: Selection, mods: ViewsOf<Mods>, device: Device): number[] {
  const { scoreMod, maskMod, scoreTensors = [], maskTensors = [] } = mods;
  const forms = [...scoreTensors, ...maskTensors].map(formOf).join();
  const key = `${device} ${JSON.stringify(selection)} ${scoreMod?.structure} ${maskMod?.structure} ${forms}`;
  const ids =
    loaded.get(key) ??
    modulesOf(sourcesOf(selection, mods), targetOf(device)).map(
      (module) => module.kernels(device, ['modded'])[0].id,
    );
  loaded.set(key, ids);
  return ids;
}
