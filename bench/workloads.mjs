// What is timed. bench/peers.py gets these same workloads, as JSON.
import { cacheBytes } from './cache-reads.mjs';
import { DRAWN, MODELS } from './model-shapes.mjs';

const grid = (lengths) =>
  [64, 128, 256].flatMap((dim) =>
    [false, true].flatMap((causal) =>
      lengths.map((length) => ({
        name: `head dim ${dim}, ${causal ? 'causal' : 'no mask'}, length ${length}`,
        ...{ batch: 16384 / length, length, heads: 2048 / dim, dim, causal },
        flops: (4 * 16384 * length * 2048) / (causal ? 2 : 1),
        peers: ['cudnn'],
      })),
    ),
  );

const causal = (name, [batch, length, heads, dim], rest) => ({
  name,
  batch,
  length,
  heads,
  dim,
  causal: true,
  peers: ['cudnn', 'fa2'],
  ...rest,
});
const offTheTile = [
  [16, 1000, 16, 128],
  [4, 4100, 16, 128],
  [4, 4096, 16, 80],
  [4, 4096, 16, 96],
];

const decode = (batch, keys, withLengths) => ({
  name: `batch ${batch}, ${keys} keys${withLengths ? ', ours given lengths' : ''}`,
  withLengths,
  batch,
  length: 1,
  keys,
  heads: 32,
  kvHeads: 8,
  dim: 128,
  decode: true,
  ours: ['auto', 'float8'],
  peers: ['cudnn', 'fa2'],
});

const prefill = (pageSize) => ({
  ...decode(1, 16384, true),
  name: `2,048 queries on 16,384 keys, pages of ${pageSize}`,
  length: 2048,
  pageSize,
  ours: ['auto', 'unpaged'],
  peers: [],
});

function cacheReads([batch, keys, heads, kvHeads, dim, valueDim]) {
  const sizes = {
    batch,
    length: 1,
    keys,
    heads,
    kvHeads,
    dim,
    valueDim: valueDim ?? dim,
    isLatent: !!valueDim,
  };
  const dims = valueDim ? `${dim}/${valueDim}, latent` : dim;
  const bytes = cacheBytes(sizes);
  const name = `${batch} × ${keys}, ${heads} heads over ${kvHeads} of ${dims}, ${bytes / 2 ** 20} MiB`;
  return { name, ...sizes, bytes, pageSize: 16, decode: true, ours: ['auto', 'layers'], peers: [] };
}

const GALLERY = 'document prefix sliding dilated neighbourhood table alibi softcap'.split(' ');
const modded = (name, mod) =>
  causal(name, [2, 8192, 16, 128], { causal: false, mod, peers: ['flex'] });

const documents = (name, rest) => ({
  name,
  ...{ batch: 1, length: 2048, heads: 32, dim: 128, dtype: 'float16', warmUp: 500, runs: 500 },
  // A round is so short that one pause of the host's shows, so each side's median counts.
  rounds: 9,
  peers: rest.firstCall ? [] : ['flex'],
  ...rest,
});

const GPU_SUITES = {
  dense: grid([1024, 4096, 16384]).map((workload) => ({
    ...workload,
    ours: ['auto', 'portable', 'deterministic'],
    peers: ['cudnn', 'fa2'],
  })),
  sustained: grid([8192]).map((workload) => ({ ...workload, loadMs: 3000 })),
  float8: grid([16384])
    .filter(({ dim }) => dim >= 128)
    .map((workload) => ({ ...workload, forwardOnly: true })),
  shapes: [
    causal('grouped', [2, 8192, 32, 128], { kvHeads: 8 }),
    causal('dropout', [4, 4096, 16, 128], { dropout: 0.1 }),
    ...offTheTile.map((shape) => causal(`off the tile [${shape.join(', ')}]`, shape)),
  ],
  models: MODELS,
  drawn: DRAWN,
  options: [
    {
      name: 'float32',
      batch: 4,
      length: 4096,
      heads: 16,
      dim: 128,
      dtype: 'float32',
      peers: ['efficient'],
    },
    causal('local', [2, 8192, 32, 128], {
      kvHeads: 8,
      window: 1024,
      softcap: 50,
      segmentLength: 2731,
      peers: ['flex'],
    }),
    causal('packed', [1, 0, 16, 128], {
      lengths: Array.from({ length: 32 }, (_, i) => 37 + ((613 * i) % 2011)),
      peers: ['fa2'],
    }),
  ],
  gallery: GALLERY.map((mod) => modded(mod, mod)),
  causal: [modded('as a mod', 'causal'), causal('built in', [2, 8192, 16, 128], { peers: [] })],
  documents: [
    documents('new ids on each call, compiled, wall time', { compiled: true }),
    documents('new ids on each call, ours eager, wall time', { compiled: false }),
    documents('first call, the second figure including the first', { firstCall: true }),
    documents('the same from the disk cache', { firstCall: true, cached: true }),
  ],
  sparse: [
    causal('2,048 of 65,536 keys', [1, 65536, 64, 128], {
      kvHeads: 1,
      chosen: 2048,
      ours: ['auto', 'dense'],
      peers: [],
    }),
  ],
  prefill: [16, 64, 256].map(prefill),
  bandwidth: [
    [128, 4096, 14, 2, 64],
    [32, 2048, 32, 8, 128],
    [64, 8192, 16, 1, 128],
    [64, 2048, 32, 8, 128],
    [32, 8192, 32, 8, 128],
    [128, 4096, 16, 1, 576, 512],
    [64, 4096, 128, 1, 576, 512],
  ].map(cacheReads),
  decode: [false, true].flatMap((withLengths) => [
    decode(1, 32768, withLengths),
    decode(32, 8192, withLengths),
  ]),
};

/** bench/cpu.mjs has the workloads of the last. */
export const SUITES = [...Object.keys(GPU_SUITES), 'cpu'];

export const WORKLOADS = Object.entries(GPU_SUITES).flatMap(([suite, workloads]) =>
  workloads.map((workload) => {
    const length = workload.lengths?.reduce((a, b) => a + b) ?? workload.length;
    return {
      suite,
      dtype: 'bfloat16',
      keys: length,
      kvHeads: workload.heads,
      valueDim: workload.dim,
      causal: false,
      dropout: 0,
      ours: ['auto'],
      ...workload,
      length,
    };
  }),
);
