// A Llama's weights as a GGUF file with no vocabulary, for llama.cpp to be timed on. Its queries and
// keys keep our order of dims, so the file gives the right speed and not the right text.
import { writeFileSync } from 'node:fs';
import * as ft from 'flashtrace';

const ALIGNMENT = 32;
const VALUE_TYPES = { uint32: 4, float32: 6, string: 8 };
const TENSOR_TYPES = { float32: 0, bfloat16: 30 };
const NAMES = {
  'model.embed_tokens': 'token_embd',
  'model.norm': 'output_norm',
  'model.layers': 'blk',
  lm_head: 'output',
  input_layernorm: 'attn_norm',
  post_attention_layernorm: 'ffn_norm',
  'self_attn.q_proj': 'attn_q',
  'self_attn.k_proj': 'attn_k',
  'self_attn.v_proj': 'attn_v',
  'self_attn.o_proj': 'attn_output',
  'mlp.gate_proj': 'ffn_gate',
  'mlp.up_proj': 'ffn_up',
  'mlp.down_proj': 'ffn_down',
};

const bytesOf = (array) => Buffer.from(array.buffer);
const uint32 = (value) => bytesOf(Uint32Array.of(value));
const uint64 = (value) => bytesOf(BigUint64Array.of(BigInt(value)));
const string = (text) => Buffer.concat([uint64(text.length), Buffer.from(text)]);
const padded = (bytes) => Buffer.concat([bytes], Math.ceil(bytes.length / ALIGNMENT) * ALIGNMENT);

function valueOf(value) {
  if (typeof value === 'string') return [uint32(VALUE_TYPES.string), string(value)];
  if (Number.isInteger(value)) return [uint32(VALUE_TYPES.uint32), uint32(value)];
  return [uint32(VALUE_TYPES.float32), bytesOf(Float32Array.of(value))];
}

const upperHalves = (halves) => new Uint16Array(halves.length / 2).map((_, i) => halves[2 * i + 1]);

/** Vectors are float32, and matrices bfloat16. */
function tensorOf(name, weight) {
  const floats = ft.scope(() => weight.to('float32').dataSync());
  const data = weight.ndim > 1 ? upperHalves(new Uint16Array(floats.buffer)) : floats;
  return {
    name: Object.entries(NAMES).reduce((text, [ours, theirs]) => text.replace(ours, theirs), name),
    shape: weight.shape.toReversed(),
    type: TENSOR_TYPES[weight.ndim > 1 ? 'bfloat16' : 'float32'],
    data: padded(bytesOf(data)),
  };
}

export function writeGguf(path, model) {
  const { config } = model;
  const fields = Object.entries({
    'general.architecture': 'llama',
    'tokenizer.ggml.model': 'none',
    'llama.vocab_size': config.vocab_size,
    'llama.context_length': config.max_position_embeddings,
    'llama.embedding_length': config.hidden_size,
    'llama.feed_forward_length': config.intermediate_size,
    'llama.block_count': config.num_hidden_layers,
    'llama.attention.head_count': config.num_attention_heads,
    'llama.attention.head_count_kv': config.num_key_value_heads,
    'llama.attention.layer_norm_rms_epsilon': config.rms_norm_eps,
  });
  const tensors = model.namedParameters().map(([name, weight]) => tensorOf(name, weight));
  let end = 0;
  const header = [
    Buffer.from('GGUF'),
    uint32(3),
    uint64(tensors.length),
    uint64(fields.length),
    ...fields.flatMap(([key, value]) => [string(key), ...valueOf(value)]),
    ...tensors.flatMap(({ name, shape, type, data }) => [
      string(name),
      uint32(shape.length),
      ...shape.map(uint64),
      uint32(type),
      uint64((end += data.length) - data.length),
    ]),
  ];
  writeFileSync(path, padded(Buffer.concat(header)));
  for (const { data } of tensors) writeFileSync(path, data, { flag: 'a' });
}
