// Writing a training checkpoint: one safetensors file, or one for each rank.
import { isDeepStrictEqual } from 'node:util';
import { check, isPlainObject, readOptions } from '../../core/checks';
import { breakGraph } from '../../core/mode';
import { scope } from '../../core/scope';
import type { StateDict } from '../../nn/state';
import { getRngState } from '../../ops/random/generator';
import { pathOf, type FileLocation } from '../files';
import { writeTensors } from '../safetensors/save';
import { isIndex } from '../safetensors/shards';
import { MANIFEST_KEY, VERSION, VERSION_KEY } from './manifest';
import { devicesOf, indicesOf, isStateful, partsOf, stateOf, type Stateful } from './parts';
import { writeRankFiles } from './rank-files';

const PLAIN_DATA = check<unknown>(
  'what JSON keeps as it is: plain objects, arrays, strings, finite numbers, booleans and null',
  (value) => {
    try {
      return isDeepStrictEqual(JSON.parse(JSON.stringify(value)), value);
    } catch {
      return false;
    }
  },
);

/**
 * Writes each part's state, the random generator's state and `data` to one file, atomically. A part
 * is a plain state dict, or anything with `stateDict` and `loadStateDict`. `data` is for your
 * settings and your position in the training data, and must survive JSON unchanged.
 *
 * Gradients that the optimizer has not yet used are stored too, so a run can be saved partway
 * through an accumulation. The parts must not change until the save is done.
 *
 * With several ranks, all must call it. If the path ends in `.json`, each rank writes its own shards
 * to a file beside that index, so the ranks must share the folder. Otherwise the tensors are
 * gathered, and rank 0 writes the one file. Both forms load on any mesh, or on none.
 */
export async function saveCheckpoint(
  location: FileLocation,
  parts: Record<string, Stateful | StateDict>,
  options?: { data?: unknown },
): Promise<void> {
  const where = 'saveCheckpoint';
  breakGraph(where);
  const path = pathOf(where, location);
  const { data = null } = readOptions(where, options, { data: PLAIN_DATA });
  const named = partsOf(
    where,
    parts,
    'a module, an optimizer or a state dict',
    (part) => isStateful(part) || isPlainObject(part),
  );
  const manifest = {
    parts: Object.keys(parts),
    indices: indicesOf(named),
    devices: devicesOf(named),
    rng: getRngState(),
    data,
  };
  const metadata = { [VERSION_KEY]: String(VERSION), [MANIFEST_KEY]: JSON.stringify(manifest) };
  await scope(() =>
    isIndex(path)
      ? writeRankFiles(where, path, stateOf(where, named), metadata)
      : writeTensors(where, path, stateOf(where, named), { metadata }, true),
  );
}
