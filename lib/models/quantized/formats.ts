// How published checkpoints store a quantised layer, by the `quantization_config` that names them.
import * as ft from '../..';
import { either, kind, KINDS, listOf, oneOf } from '../checks';
import { Settings } from '../settings';
import { GROUP_SIZE, type StoredWeight } from './layer';

/** One layer's tensors in the files. */
export interface StoredLayer {
  readonly outputs: number;
  readonly inputs: number;
  has(name: string): boolean;
  /** Takes the tensor of that name, which must have one of the shapes. */
  take(name: string, dtype: ft.DType, ...shapes: ft.Shape[]): ft.Tensor;
  fault(message: string): Error;
}

export type Format = (layer: StoredLayer) => StoredWeight;

/** -1 makes each row one group. */
const STORED_GROUP_SIZE = either(GROUP_SIZE, oneOf(-1));
const BLOCK = kind<readonly [number, number]>(
  '[rows, a multiple of 8 columns]',
  (block) => listOf(KINDS.count).test(block) && block.length === 2 && GROUP_SIZE.test(block[1]),
);

/** Where each of eight consecutive codes lies in its int32, in fours of bits. */
const IN_ORDER = [0, 1, 2, 3, 4, 5, 6, 7];
const AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7];

const unpacked = (words: ft.Tensor, places: readonly number[]): ft.Tensor =>
  ft
    .stack(
      places.map((place) => words.bitwiseRightShift(4 * place).bitwiseAnd(15)),
      2,
    )
    .flatten(1);

/** From codes `[inputs, outputs]` to words `[inputs / 8, outputs]`. */
const packed = (codes: ft.Tensor): ft.Tensor =>
  codes
    .view([-1, 8, codes.shape[1]])
    .unbind(1)
    .reduce((words, code, i) => words.bitwiseOr(code.bitwiseLeftShift(4 * i)));

const transposed = (x: ft.Tensor): ft.Tensor => x.transpose(0, 1).contiguous();

/** What GPTQ and AWQ share. `zeros` still has eight in each int32. */
function groupsOf(
  layer: StoredLayer,
  size: number,
): { groupSize: number; scales: ft.Tensor; zeros: ft.Tensor } {
  const groupSize = size === -1 ? layer.inputs : size;
  const groups = Math.ceil(layer.inputs / groupSize);
  return {
    groupSize,
    scales: transposed(layer.take('scales', 'float32', [groups, layer.outputs])),
    zeros: layer.take('qzeros', 'int32', [groups, layer.outputs / 8]),
  };
}

/** GPTQ may group the inputs by their importance. Gives the order that makes each group a run. */
function inputOrder(layer: StoredLayer, groupSize: number): number[] | undefined {
  if (!layer.has('g_idx')) return undefined;
  const groups = layer.take('g_idx', 'int32', [layer.inputs]).dataSync();
  const order = [...groups.keys()].sort((a, b) => groups[a] - groups[b]);
  if (order.some((input, i) => groups[input] !== Math.floor(i / groupSize)))
    throw layer.fault(`g_idx must put ${groupSize} inputs in each group`);
  return order.some((input, i) => input !== i) ? order : undefined;
}

function gptq(settings: Settings): Format {
  settings.refuse({
    bits: 4,
    is_marlin_format: false,
    pack_dtype: 'int32',
    dynamic: null,
    rotation: null,
    adapter: null,
  });
  const format = settings.values.checkpoint_format ?? settings.values.format ?? 'gptq';
  // The first version of the format stores each zero less one.
  const offset = settings.with({ format }).choose('format', { gptq: 0x11111111, gptq_v2: 0 });
  const size = settings.get('group_size', STORED_GROUP_SIZE);
  return (layer) => {
    const words = layer.take('qweight', 'int32', [layer.inputs / 8, layer.outputs]);
    const { zeros, ...groups } = groupsOf(layer, size);
    const at = { dtype: 'int32', device: words.device } as const;
    const raised = ft.tensor(
      Int32Array.from(zeros.dataSync(), (word) => word + offset),
      { ...at, shape: zeros.shape },
    );
    const inputs = inputOrder(layer, groups.groupSize);
    const order = inputs && ft.tensor(inputs, at);
    const codes = order
      ? packed(transposed(unpacked(transposed(words), IN_ORDER)).indexSelect(0, order))
      : words;
    return {
      ...groups,
      codes: transposed(codes),
      zeros: transposed(unpacked(raised, IN_ORDER)).to('uint8'),
      order,
    };
  };
}

function awq(settings: Settings): Format {
  const named = ['version', 'format'].map((name) => settings.optional(name, KINDS.string));
  const version = (named[0] ?? named[1])?.toLowerCase();
  settings.with({ version }).refuse({ bits: 4, version: 'gemm', zero_point: true });
  const size = settings.get('group_size', STORED_GROUP_SIZE);
  return (layer) => {
    const words = layer.take('qweight', 'int32', [layer.inputs, layer.outputs / 8]);
    const { zeros, ...groups } = groupsOf(layer, size);
    const codes = transposed(packed(unpacked(words, AWQ_ORDER)));
    return { ...groups, codes, zeros: transposed(unpacked(zeros, AWQ_ORDER)).to('uint8') };
  };
}

/** A scale for each block, or without one for each row or the whole. Activations stay unquantised. */
function float8(block?: readonly [number, number]): Format {
  return (layer) => {
    const { outputs, inputs } = layer;
    const codes = layer.take('weight', 'float8_e4m3', [outputs, inputs]);
    for (const name of ['input_scale', 'activation_scale'])
      if (layer.has(name)) layer.take(name, 'float32', [], [1]);
    const name = layer.has('weight_scale_inv') ? 'weight_scale_inv' : 'weight_scale';
    const [height, groupSize] = block ?? [1, inputs];
    const [rows, groups] = [Math.ceil(outputs / height), Math.ceil(inputs / groupSize)];
    const stored = layer.take(name, 'float32', [rows, groups], ...(block ? [] : [[], [1], [1, 1]]));
    const repeated = stored.view([-1, 1, groups]).expand([rows, height, groups]).flatten(0, 1);
    return { codes, scales: repeated.narrow(0, 0, outputs), groupSize };
  };
}

function compressedTensors(settings: Settings): Format {
  settings.refuse({
    format: 'float-quantized',
    kv_cache_scheme: null,
    sparsity_config: null,
    transform_config: null,
  });
  const within = (outer: Settings, name: string): Settings =>
    new Settings(outer.file, outer.get(name, KINDS.object));
  const groups = within(settings, 'config_groups');
  // A layer whose blocks differ from the first group's has scales of the wrong shape.
  const blocks = Object.keys(groups.values).map((name) => {
    const weights = within(within(groups, name), 'weights');
    weights.refuse({ num_bits: 8, type: 'float', symmetric: true, group_size: null });
    return weights.optional('block_structure', BLOCK);
  });
  return float8(blocks[0]);
}

const METHODS: Record<string, (settings: Settings) => Format> = {
  gptq,
  awq,
  fp8: (settings) => float8(settings.optional('weight_block_size', BLOCK)),
  fbgemm_fp8: () => float8(),
  'compressed-tensors': compressedTensors,
};

/** The format that a `config.json` names, if it names one. */
export function formatOf(config: Settings): Format | undefined {
  const values = config.optional('quantization_config', KINDS.object);
  if (!values || Object.keys(values).length === 0) return undefined;
  const settings = new Settings(`${config.file}, quantization_config`, values);
  return settings.choose('quant_method', METHODS)(settings);
}
