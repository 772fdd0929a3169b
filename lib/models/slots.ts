// Finds a model's layers, so that they can be replaced.
import * as ft from '..';
import { Conv1D } from './blocks/layers';

export type Projection = ft.nn.Linear | Conv1D;
type Fields = Record<string, unknown>;

/** A layer, and where a model keeps it. */
export interface Slot<T> {
  readonly name: string;
  readonly owner: Fields;
  readonly field: string;
  readonly layer: T;
}

export function slotsOf<T>(
  model: ft.nn.Module,
  isWanted: (layer: unknown) => layer is T,
): Slot<T>[] {
  return model.namedParameters().flatMap(([parameter]) => {
    const path = parameter.split('.');
    if (path.pop() !== 'weight' || path.length === 0) return [];
    const [name, field] = [path.join('.'), path.pop() as string];
    const owner = path.reduce<Fields | undefined>(
      (object, key) => object?.[key] as Fields | undefined,
      model as unknown as Fields,
    );
    const layer = owner?.[field];
    return owner && isWanted(layer) ? [{ name, owner, field, layer }] : [];
  });
}

export const linearLayersOf = (model: ft.nn.Module): Slot<Projection>[] =>
  slotsOf(model, (layer) => layer instanceof ft.nn.Linear || layer instanceof Conv1D);

export const projectionsOf = (model: ft.nn.Module): Slot<Projection>[] =>
  linearLayersOf(model).filter(
    ({ name }) => !/^(lm_head|classifier)(\.|$)|\.lora_[AB]$/.test(name),
  );
