import { badArgument } from '../backend/errors';
import { expectShape, expectTensor, isPlainObject } from '../core/checks';
import type { Tensor } from '../core/tensor';

export type StateDict = Record<string, Tensor>;

export interface LoadResult {
  missingKeys: string[];
  unexpectedKeys: string[];
}

/** Checks all of a state against the shapes that it is to fill, before anything is changed. */
export function compareState(
  state: StateDict,
  targets: ReadonlyMap<string, Pick<Tensor, 'shape' | 'device'>>,
  strict: boolean,
): LoadResult {
  if (!isPlainObject(state))
    throw badArgument('loadStateDict', 'state', 'an object of tensors by name', state);
  const missingKeys = [...targets.keys()].filter((name) => !Object.hasOwn(state, name));
  const unexpectedKeys = Object.keys(state).filter((name) => !targets.has(name));
  if (strict && missingKeys.length + unexpectedKeys.length > 0) {
    throw badArgument('loadStateDict', 'state', 'one with the same keys as stateDict()', {
      missingKeys,
      unexpectedKeys,
    });
  }
  for (const [name, { shape, device }] of targets) {
    if (!Object.hasOwn(state, name)) continue;
    const source = expectTensor('loadStateDict', name, state[name]);
    expectShape('loadStateDict', name, source, shape);
    if (source.device === 'meta' && device !== 'meta')
      throw badArgument('loadStateDict', name, 'a tensor that has data', source, 'DEVICE_MISMATCH');
  }
  return { missingKeys, unexpectedKeys };
}
