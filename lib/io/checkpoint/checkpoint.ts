// A training checkpoint: one safetensors file. docs/contributing/file-formats.md defines it.
import { isDeepStrictEqual } from 'node:util';
import { isDevice, type Device } from '../../backend/device';
import { badArgument, describe } from '../../backend/errors';
import { check, isPlainObject, KINDS, readOptions } from '../../core/checks';
import { breakGraph } from '../../core/mode';
import { scope, temporaries, tensorsIn } from '../../core/scope';
import { forThisRank } from '../../distributed/saving';
import type { StateDict } from '../../nn/state';
import { getRngState, isRngState, setRngState, type RngState } from '../../ops/random/generator';
import { badFile, InputFile, pathOf, type FileLocation } from '../files';
import { type Metadata } from '../safetensors/entries';
import { parseObject, readHeader } from '../safetensors/header';
import { readTensors } from '../safetensors/load';
import { writeTensors } from '../safetensors/save';
import { isIndex } from '../safetensors/shards';
import { completeFormat1 } from './format1';
import { devicesOf, indicesOf, isStateful, stateOf, type Indices, type Stateful } from './parts';
import { restore } from './restore';

const VERSION = 2;
const VERSION_KEY = 'flashtrace.checkpoint';
const MANIFEST_KEY = 'flashtrace.manifest';

export interface Checkpoint {
  /** Of the file's format. */
  readonly version: number;
  /** Each part's state dict. */
  readonly states: Record<string, StateDict>;
  readonly rngState: RngState;
  /** What `saveCheckpoint` was given, or null. */
  readonly data: unknown;
}

/** A part's name ends at the first dot of a tensor's. */
const isPartName = (name: unknown): name is string =>
  typeof name === 'string' && /^[^.]+$/.test(name);

function partsOf<T>(
  where: string,
  parts: Record<string, T>,
  expected: string,
  test: (part: unknown) => boolean,
): [string, T][] {
  if (!isPlainObject(parts))
    throw badArgument(where, 'parts', 'an object such as { model, optimizer }', parts);
  for (const [name, part] of Object.entries(parts)) {
    if (!isPartName(name)) throw badArgument(where, "each part's name", 'one with no dot', name);
    if (!test(part)) throw badArgument(where, `parts.${name}`, expected, part);
  }
  return Object.entries(parts);
}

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
 */
export async function saveCheckpoint(
  location: FileLocation,
  parts: Record<string, Stateful | StateDict>,
  options?: { data?: unknown },
): Promise<void> {
  const where = 'saveCheckpoint';
  breakGraph(where);
  const path = pathOf(where, location);
  if (isIndex(path)) throw badArgument(where, 'path', 'that of one file, not of an index', path);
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
  await scope(() => writeTensors(where, path, stateOf(where, named), { metadata }, true));
}

function isIndices(value: unknown): value is Indices {
  const isTable = (table: unknown): boolean =>
    isPlainObject(table) && Object.values(table).every((index) => KINDS.size.test(index));
  return isPlainObject(value) && Object.values(value).every(isTable);
}

interface Manifest {
  readonly version: number;
  readonly parts: string[];
  readonly indices: Indices;
  readonly devices: Device[];
  readonly rng: RngState;
  readonly data: unknown;
}

function readManifest(path: string, metadata: Metadata): Manifest {
  if (!Object.hasOwn(metadata, VERSION_KEY))
    throw badFile(path, 'holds tensors, but is not a training checkpoint. Read it with load()');
  const version = [1, VERSION].find((known) => String(known) === metadata[VERSION_KEY]);
  if (!version) {
    throw badFile(
      path,
      `is a checkpoint of format ${describe(metadata[VERSION_KEY])}, and this release reads formats up to ${VERSION}. Update flashtrace`,
    );
  }
  const {
    parts,
    indices = {},
    devices = [],
    rng,
    data = null,
  } = parseObject(path, 'a manifest', Buffer.from(metadata[MANIFEST_KEY] ?? ''));
  if (!Array.isArray(parts) || !parts.every(isPartName) || !isRngState(rng))
    throw badFile(
      path,
      `has a manifest whose parts or rng is not valid: ${describe({ parts, rng })}`,
    );
  if (!isIndices(indices) || !Array.isArray(devices) || !devices.every(isDevice))
    throw badFile(
      path,
      `has a manifest whose indices or devices are not valid: ${describe({ indices, devices })}`,
    );
  return { version, parts, indices, devices, rng, data };
}

/** Reads the tensors of the parts that `wants` takes. */
function readParts(
  path: string,
  device: Device,
  wants: (part: string) => boolean,
): Promise<Manifest & Pick<Checkpoint, 'states'>> {
  return InputFile.with(path, async (file) => {
    const header = await readHeader(file);
    const manifest = readManifest(path, header.metadata);
    const states = new Map(
      manifest.parts.map((part) => [part, new Map<string, StateDict[string]>()]),
    );
    const partOf = (name: string): string => name.slice(0, Math.max(name.indexOf('.'), 0));
    const stray = header.entries.find(({ name }) => !states.has(partOf(name)));
    if (stray)
      throw badFile(path, `has a tensor ${describe(stray.name)} that is in none of its parts`);
    const filter = (name: string): boolean => wants(partOf(name));
    for (const [name, tensor] of await readTensors(file, header, { device, filter }))
      states.get(partOf(name))?.set(name.slice(name.indexOf('.') + 1), tensor);
    return {
      ...manifest,
      states: Object.fromEntries(
        [...states].map(([part, state]) => [part, Object.fromEntries(state)]),
      ),
    };
  });
}

/** All that a checkpoint holds, applied to nothing. With `device: 'meta'` only its header is read. */
export async function readCheckpoint(
  location: FileLocation,
  options?: { device?: Device },
): Promise<Checkpoint> {
  breakGraph('readCheckpoint');
  const path = pathOf('readCheckpoint', location);
  const { device = 'cpu' } = readOptions('readCheckpoint', options, { device: KINDS.device });
  const { version, states, rng, data } = await scope(() => readParts(path, device, () => true));
  return { version, states, rngState: rng, data };
}

/** Each device counts its own draws, so a run that has moved would make its earlier ones again. */
function movedTo(now: readonly Device[], { devices, rng: { seed, offsets } }: Manifest): RngState {
  const moved = now
    .filter((device) => !devices.includes(device))
    .map(
      (device) =>
        [device, Math.max(...[device, ...devices].map((each) => offsets[each] ?? 0))] as const,
    )
    .filter(([, offset]) => offset > 0);
  return { seed, offsets: { ...offsets, ...Object.fromEntries(moved) } };
}

/**
 * Restores the given parts and the random generator, and returns the `data` that was saved. It
 * copies in place, so compiled steps continue without a new trace. If it throws, every part is as
 * it was, for which it needs host memory for a copy of their states.
 *
 * Make the optimizer with the same groups, in the same order, and the same options. Only its
 * learning rates are restored. Gradients that the checkpoint does not hold are cleared.
 *
 * Under `setDeterministic`, on the same device and build, a resumed run matches an unbroken one bit
 * for bit. A checkpoint also loads on another device, whose generator continues after the draws
 * that the run has made.
 */
export async function loadCheckpoint(
  location: FileLocation,
  parts: Record<string, Stateful>,
): Promise<{ data: unknown }> {
  const where = 'loadCheckpoint';
  breakGraph(where);
  const path = pathOf(where, location);
  const named = partsOf(
    where,
    parts,
    'a module, an optimizer or another object with stateDict and loadStateDict',
    isStateful,
  );
  const wants = (name: string): boolean => Object.hasOwn(parts, name);
  const { states, ...manifest } = await scope(() => readParts(path, 'cpu', wants));
  // No scope goes around this, since it would free what a part keeps.
  try {
    const lacking = Object.keys(parts).find((name) => !Object.hasOwn(states, name));
    if (lacking !== undefined) {
      const expected = `one that ${path} has (${Object.keys(states).join(', ')})`;
      throw badArgument(where, 'each part', expected, lacking);
    }
    if (manifest.version === 1) temporaries(() => completeFormat1(path, named, states));
    restore(path, named, states, manifest.indices);
  } finally {
    for (const tensor of tensorsIn(states)) tensor.dispose();
  }
  setRngState(forThisRank(movedTo(devicesOf(named), manifest)));
  return { data: manifest.data };
}
