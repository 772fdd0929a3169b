// Reads the quantised layers of a published checkpoint into a model.
import * as ft from '../..';
import { badFile, show } from '../checks';
import { linearLayersOf } from '../slots';
import type { FloatType, PretrainedModel } from '../model';
import type { Format, StoredLayer } from './formats';
import { QuantizedLinear, type StoredWeight } from './layer';

const layerOf = (name: string): string => name.slice(0, name.lastIndexOf('.'));

/** The names of the quantised layers' tensors, without their biases. `headers` keeps float8. */
export function quantizedNames(headers: ft.nn.StateDict): Set<string> {
  const names = Object.keys(headers);
  const isCodes = (name: string): boolean =>
    name.endsWith('.qweight') ||
    (name.endsWith('.weight') && headers[name].dtype === 'float8_e4m3');
  const layers = new Set(names.filter(isCodes).map(layerOf));
  return new Set(names.filter((name) => layers.has(layerOf(name)) && !name.endsWith('.bias')));
}

/** What `take` gives is deleted from `stored`, and added to `taken`. */
function storedLayer(
  source: string,
  path: string,
  [outputs, inputs]: ft.Shape,
  stored: ft.nn.StateDict,
  taken: ft.Tensor[],
): StoredLayer {
  const fault = (message: string): Error =>
    badFile(`the weights of ${source} do not fit its config.json: ${path}.${message}`);
  const has = (name: string): boolean => `${path}.${name}` in stored;
  const take = (name: string, dtype: ft.DType, ...shapes: ft.Shape[]): ft.Tensor => {
    if (!has(name)) throw fault(`${name} is missing`);
    const tensor = stored[`${path}.${name}`];
    if (tensor.dtype !== dtype || !shapes.some((shape) => shape.join() === tensor.shape.join()))
      throw fault(
        `${name} must be ${dtype} ${show(shapes[0])}, but is ${tensor.dtype} ${show(tensor.shape)}`,
      );
    delete stored[`${path}.${name}`];
    taken.push(tensor);
    return tensor;
  };
  return { outputs, inputs, has, take, fault };
}

function matrixOf({ order, ...weight }: StoredWeight, dtype: FloatType): ft.Tensor {
  const matrix = ft.dequantize(weight, dtype);
  return order ? matrix.indexSelect(1, order.argsort()) : matrix;
}

/**
 * Gives the model its quantised layers, and replaces their tensors in `state` with those that its
 * state dict then has. A mixture's experts are stacked, and so are converted to `dtype`.
 */
export function adoptQuantized(
  source: string,
  model: PretrainedModel,
  format: Format,
  state: ft.nn.StateDict,
  names: readonly string[],
  dtype: FloatType,
): void {
  const slots = new Map(linearLayersOf(model).map((slot) => [slot.name, slot]));
  const matrices = Object.entries(model.toStored(model.stateDict()));
  const shapes = new Map(matrices.map(([name, { shape }]) => [model.nameOf(name), shape]));
  for (const path of new Set(names.map(layerOf))) {
    const slot = slots.get(path);
    const shape = slot
      ? [slot.layer.outFeatures, slot.layer.inFeatures]
      : shapes.get(`${path}.weight`);
    if (shape?.length !== 2) continue; // The caller reports what has no place.
    const taken: ft.Tensor[] = [];
    const parts = ft.scope(() => {
      const weight = format(storedLayer(source, path, shape, state, taken));
      if (!slot) return { weight: matrixOf(weight, dtype) };
      // AutoGPTQ stores a bias of zeros for a layer that has none.
      const bias = state[`${path}.bias`] as ft.Tensor | undefined;
      if (!slot.layer.bias && bias?.abs().max().item() === 0) delete state[`${path}.bias`];
      const layer = new QuantizedLinear(weight, slot.layer.bias);
      slot.owner[slot.field] = layer;
      return Object.fromEntries(layer.namedBuffers());
    });
    for (const tensor of taken) tensor.dispose();
    for (const [name, tensor] of Object.entries(parts)) state[`${path}.${name}`] = tensor;
  }
}
