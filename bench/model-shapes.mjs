// Attention as published models call it.
import { seeded } from '../selftest/random.mjs';

const row = (name, [batch, length, heads, dim], rest) => ({
  ...{ name, batch, length, heads, dim, peers: ['cudnn', 'fa2', 'efficient'] },
  ...rest,
});
const causal = true;
const cached = (keys, pageSize) => ({ keys, decode: true, withLengths: pageSize > 0, pageSize });

export const MODELS = [
  row('ViT-B/16', [256, 197, 12, 64]),
  row('BERT 128', [256, 128, 12, 64]),
  row('Swin windows, bias', [4096, 49, 4, 32], { bias: 'dense' }),
  row('temporal, 16 frames', [8192, 16, 8, 64]),
  row('SDXL cross, 77 keys', [16, 4096, 10, 64], { keys: 77 }),
  row('video', [1, 32760, 12, 128]),
  row('Perceiver, 64 queries', [4, 64, 8, 64], { keys: 50176 }),
  row('T5 dense bias', [8, 2048, 16, 64], { bias: 'dense' }),
  row('padding mask', [32, 1024, 16, 64], { bias: 'padding' }),
  row('Llama-8B, one sequence', [1, 2048, 32, 128], { kvHeads: 8, causal }),
  row('Qwen, 2 key heads', [1, 4096, 16, 128], { kvHeads: 2, causal }),
  row('one key head', [1, 4096, 32, 128], { kvHeads: 1, causal }),
  row('MLA 192/128', [1, 4096, 128, 192], { valueDim: 128, causal }),
  row('small causal', [1, 1024, 12, 64], { causal }),
  row('chunk of 128 on 32k', [1, 128, 32, 128], { kvHeads: 8, keys: 32768, forwardOnly: true }),
  row('chunk of 2048 on 16k, pages of 64', [1, 2048, 32, 128], {
    kvHeads: 8,
    ...cached(16384, 64),
  }),
  row('decode, pages of 16', [64, 1, 32, 128], { kvHeads: 8, ...cached(2048, 16) }),
  row('decode, 128 heads on one', [64, 1, 128, 256], { kvHeads: 1, ...cached(4096) }),
];

/** Heads, key heads, head dim, and the head dim of values where it differs. */
// prettier-ignore
const DECODERS = {
  'GPT-2 XL': [25, 25, 64], 'Llama-2-13B': [40, 40, 128], 'Llama-3.2-1B': [32, 8, 64],
  'Llama-3.2-3B': [24, 8, 128], 'Llama-3.1-70B': [64, 8, 128], 'Llama-3.1-405B': [128, 8, 128],
  'Qwen2.5-0.5B': [14, 2, 64], 'Qwen2.5-7B': [28, 4, 128], 'Qwen3-235B': [64, 4, 128],
  'Phi-2': [32, 32, 80], 'Phi-3-mini': [32, 32, 96], 'Gemma-2B': [8, 1, 256],
  'Gemma-2-9B': [16, 8, 256], 'Falcon-7B': [71, 1, 64], 'SmolLM2-135M': [9, 3, 64],
  'StarCoder2-3B': [24, 2, 128], 'GPT-NeoX-20B': [64, 64, 96], 'DeepSeek-V2-Lite': [16, 16, 192, 128],
};

/** Length, heads, head dim, and any options. */
// prettier-ignore
const ENCODERS = {
  'BERT-large': [512, 16, 64, { bias: 'padding' }], 'MiniLM': [256, 12, 32, { bias: 'padding' }],
  'T5-base': [512, 12, 64, { bias: 'dense' }], 'Whisper-large': [1500, 20, 64],
  'CLIP ViT-L/14': [257, 16, 64], 'DINOv2-g': [1370, 24, 64], 'SigLIP-400M': [729, 16, 72],
  'DiT-XL/2': [1024, 16, 72], 'FLUX.1': [4608, 24, 128], 'SD 1.5': [4096, 8, 40],
  'SD 1.5, cross': [1024, 8, 80, { keys: 77 }], 'Swin-B, 384': [144, 16, 32, { bias: 'dense' }],
};

/** What a model is doing, and its sizes, at random. */
function drawn(name, { pick }) {
  const batchOf = (length) => Math.ceil(pick([8192, 16384, 32768]) / length);
  if (name in ENCODERS) {
    const [length, heads, dim, rest] = ENCODERS[name];
    const batch = batchOf(length);
    return row(`${name}, ${batch} × ${length}`, [batch, length, heads, dim], rest);
  }
  const [heads, kvHeads, dim, valueDim = dim] = DECODERS[name];
  const length = pick([1024, 2048, 4096, 8192]);
  const isDecoding = pick([false, false, true]);
  const batch = isDecoding ? pick([8, 32, 128]) : batchOf(length);
  return row(
    `${name}, ${isDecoding ? 'decoding ' : ''}${batch} × ${length}`,
    [batch, isDecoding ? 1 : length, heads, dim],
    { kvHeads, valueDim, ...(isDecoding ? cached(length, 16) : { causal }) },
  );
}

const random = seeded(20270104);
const names = Object.keys({ ...DECODERS, ...ENCODERS });

/** Twenty of those models. Change the seed after tuning a kernel on any of these rows. */
export const DRAWN = Array.from({ length: 20 }, () =>
  drawn(names.splice(random.int(0, names.length), 1)[0], random),
);
