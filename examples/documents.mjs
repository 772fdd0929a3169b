// node examples/documents.mjs [TRACE_FILE]
//
// Attention over documents that are packed anew for each call, causal within each, with a learned
// bias for each key. The block mask is rebuilt inside the graph, so nothing compiles again.
import { pathToFileURL } from 'node:url';
import * as ft from 'flashtrace';

/** Ids in order, of `count` documents of random lengths. */
export function drawDocuments(length, count, device) {
  const ids = ft.scope(() => ft.randint(0, count, [length]).dataSync());
  return ft.tensor(ids.sort(), { device });
}

/** The output, and the gradients of q, k, v and the bias. */
export function attendToDocuments({ q, k, v, bias, dOut }, ids) {
  const [length] = ids.shape;
  const blockMask = ft.createBlockMask(
    (b, h, qIdx, kvIdx) => qIdx.ge(kvIdx).and(ids.at(qIdx).eq(ids.at(kvIdx))),
    { qLen: length, kvLen: length },
  );
  const scoreMod = (score, b, h, qIdx, kvIdx) => score.add(bias.at(kvIdx));
  const out = ft.flexAttention(q, k, v, { scoreMod, blockMask });
  return [out.detach(), ...ft.grad(out, [q, k, v, bias], { gradOutputs: dOut })];
}

export function drawInputs({ length, heads, dim, device }) {
  const options = { dtype: 'float16', device };
  const leaf = (shape) => ft.randn(shape, { ...options, requiresGrad: true });
  const shape = [1, heads, length, dim];
  const [q, k, v] = [leaf(shape), leaf(shape), leaf(shape)];
  return { q, k, v, bias: leaf([length]), dOut: ft.randn(shape, options) };
}

function main(traceFile = 'documents.trace.json') {
  const device = ft.bestDevice();
  const [length, heads] = device === 'cpu' ? [512, 2] : [2048, 32];
  const inputs = drawInputs({ length, heads, dim: 128, device });
  const step = ft.compile(attendToDocuments, { fullgraph: true, dynamic: true });
  const call = () =>
    ft.scope(() => {
      const ids = drawDocuments(length, 8, device);
      ft.recordFunction('documents', () => step(inputs, ids));
    });

  call();
  const profile = ft.profile(() => Array.from({ length: 99 }, call));
  profile.exportChromeTrace(traceFile);
  console.log(profile.table());
  console.log(`${length} tokens and ${heads} heads on ${device}:`, step.stats);
  console.log(`The Chrome trace is in ${traceFile}.`);
}

if (import.meta.url === pathToFileURL(process.argv[1] ?? '').href) main(process.argv[2]);
