// Run in a user's project: compiles attention with mods from the installed package's own headers,
// for each family of kernels, and prints the compiler and the chip in each image's ELF header.
import * as ft from 'flashtrace';

const internal = (file) => import(`./node_modules/flashtrace/dist/${file}.js`);
const { sourcesOf } = await internal('attention/mods/kernels');
const { select } = await internal('attention/mods/selection');
const { moddedProblem } = await internal('attention/mods/problem');
const { modulesOf } = await internal('backend/code');
const { addonFor } = await internal('backend/addon');

const k = ft.zeros([1, 256, 2, 8], { dtype: 'float16' });
const mods = { scoreMod: (score) => score.tanh(), maskMod: (b, h, qIdx, kvIdx) => qIdx.ge(kvIdx) };

const chips = [
  ['sm_90', 'sm90', 256, false],
  ['sm_75', 'portable-sm75', 256, true],
  ['sm_80', 'portable-sm80', 1, false],
].map(([architecture, path, queries, backward]) => {
  const problem = { ...moddedProblem({ q: k.narrow(1, 0, queries), k, v: k }, mods), path };
  const sources = sourcesOf(select(problem, backward), problem);
  const [{ image }] = modulesOf(sources, { backend: 'cuda', architecture });
  // The chip is a byte of e_flags, which moved in version 8 of NVIDIA's ABI.
  const [ABI_VERSION, FLAGS] = [8, 48];
  return image[FLAGS + (image[ABI_VERSION] >= 8 ? 1 : 0)];
});
console.log(addonFor('cuda').compilerVersion(), chips.join());
