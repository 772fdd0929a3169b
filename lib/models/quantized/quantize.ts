import * as ft from '../..';
import { Conv1D } from '../blocks/layers';
import { expect, oneOf, readOptions } from '../checks';
import { expectNoLora, MODULE } from '../lora';
import { projectionsOf } from '../slots';
import { expectNotQuantized, GROUP_SIZE, padded, QuantizedLinear } from './layer';

/** @internal */
export const FORMAT = oneOf('float8_e4m3', 'int4');

/**
 * Replaces the weights of a model's linear layers with quantised ones, in place, and frees the old
 * ones. Each weight is rounded to its nearest code, with no calibration, so a small model loses
 * much in int4: a `groupSize` of 32 loses less.
 *
 * Embeddings, the output layer, and a mixture's routers and stacked experts stay as they are. A
 * quantised model cannot be fine-tuned, or saved by `saveModel`.
 */
export function quantize<M extends ft.nn.Module>(model: M, options: ft.QuantizeOptions): M {
  const where = 'quantize';
  expect(where, 'model', model, MODULE);
  const { weights, groupSize } = readOptions(where, options, {
    weights: FORMAT,
    groupSize: GROUP_SIZE,
  });
  const settings = { weights: expect(where, 'weights', weights, FORMAT), groupSize };
  expectNoLora(where, model);
  expectNotQuantized(where, model);
  const slots = projectionsOf(model);
  if (slots.length === 0)
    throw new ft.FlashtraceError(
      'INVALID_ARGUMENT',
      `${where}: the model has no linear layers in it`,
    );
  for (const { owner, field, layer } of slots) {
    ft.scope(() => {
      const weight = layer.weight.detach();
      const matrix = padded(layer instanceof Conv1D ? weight.transpose(0, 1) : weight);
      owner[field] = new QuantizedLinear(ft.quantizeWeight(matrix, settings), layer.bias).train(
        layer.training,
      );
    });
    if (!model.parameters().includes(layer.weight)) layer.weight.dispose();
  }
  return model;
}
