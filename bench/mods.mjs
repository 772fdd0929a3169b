// The workloads that have mods. bench/mod_peers.py has the same for FlexAttention.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import * as ft from 'flashtrace';
import { drawDocuments } from '../examples/documents.mjs';
import * as gallery from '../examples/gallery.mjs';
import { checkedError, plainAttention, sliceOf } from './plain.mjs';
import { median } from './timing.mjs';

const MODS = {
  causal: () => ({ maskMod: gallery.causal }),
  document: ({ length }, device) => gallery.document(ft.arange(length, { device }).floorDiv(1100)),
  prefix: () => gallery.prefixLm(2000),
  sliding: () => gallery.slidingWindow(1024),
  dilated: () => gallery.dilatedWindow(1024, 2),
  neighbourhood: () => gallery.neighbourhood(128, 6),
  table: ({ heads, length }, device) =>
    gallery.relativePosition(ft.randn([heads, length], { device })),
  alibi: ({ heads }, device) =>
    gallery.alibi(
      ft
        .arange(1, heads + 1, { device })
        .to('float32')
        .mul(-Math.LN2 / 2)
        .exp(),
    ),
  softcap: () => gallery.softcap(50),
};

/** The options of a workload of the gallery, with its block mask built beforehand. */
export function modOptions(w, device) {
  const { scoreMod, maskMod } = MODS[w.mod](w, device);
  const blockMask = ft.createBlockMask(maskMod, { qLen: w.length, kvLen: w.keys, device });
  return { scoreMod, blockMask };
}

function documentsOf(w, device) {
  const { length, heads, dim, dtype } = w;
  const draw = (shape) => ft.randn(shape, { dtype, device });
  const [q, k, v] = [1, 2, 3].map(() => draw([1, length, heads, dim]).transpose(1, 2));
  const bias = draw([length]);
  const optionsOf = (ids) => ({
    scoreMod: (score, b, h, qIdx, kvIdx) => score.add(bias.at(kvIdx)),
    blockMask: ft.createBlockMask(gallery.document(ids).maskMod, { qLen: length, kvLen: length }),
  });
  const check = (out, ids) => {
    const [actual, ...inputs] = [out, q, k, v].map((x) => sliceOf(w, x.transpose(1, 2)));
    const expected = plainAttention({ ...w, mod: true }, inputs, { options: optionsOf(ids) });
    checkedError(w.name, actual, expected, 1e-3);
  };
  return { q, attend: (ids) => ft.flexAttention(q, k, v, optionsOf(ids)), check };
}

function withNewIds(w, device) {
  const batches = Array.from({ length: 16 }, () => drawDocuments(w.length, 8, device));
  const ids = batches[0].clone();
  const { attend, check } = documentsOf(w, device);
  const step = w.compiled ? ft.compile(attend, { fullgraph: true }) : attend;
  // As for the peer, the ids are copied into place before the compiled code runs.
  const call = (next) => step(ids.copy_(next));
  const time = (runs) => {
    const start = performance.now();
    for (let run = 0; run < runs; run++) ft.scope(() => void call(batches[run % batches.length]));
    ft.synchronize(device);
    return (performance.now() - start) / runs;
  };
  time(w.warmUp);
  check(call(batches[1]), batches[1]);
  return { forward: median(Array.from({ length: w.rounds }, () => time(w.runs))) };
}

/** In a process that has started its device, and has seen no mod. */
function firstCall(w, device) {
  const { q, attend } = documentsOf(w, device);
  const ids = drawDocuments(w.length, 8, device);
  q.requiresGrad = true;
  ft.synchronize(device);
  const start = performance.now();
  const elapsed = () => (ft.synchronize(device), performance.now() - start);
  const out = attend(ids);
  const forward = elapsed();
  out.backward(ft.onesLike(out));
  return { forward, backward: elapsed() };
}

function firstCallElsewhere(w, device) {
  const cache = mkdtempSync(join(tmpdir(), 'flashtrace-'));
  const run = () =>
    execFileSync(process.execPath, [fileURLToPath(import.meta.url), JSON.stringify(w), device], {
      // NVRTC has a cache of its own, in the driver's.
      env: { ...process.env, FLASHTRACE_CACHE_DIR: cache, CUDA_CACHE_DISABLE: '1' },
    });
  try {
    if (w.cached) run();
    return JSON.parse(run());
  } finally {
    rmSync(cache, { recursive: true });
  }
}

export function measureDocuments(w, device) {
  return w.firstCall ? firstCallElsewhere(w, device) : ft.scope(() => withNewIds(w, device));
}

if (process.argv[1] === fileURLToPath(import.meta.url))
  console.log(JSON.stringify(firstCall(JSON.parse(process.argv[2]), process.argv[3])));
