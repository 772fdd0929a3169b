// Reading a training checkpoint, from one safetensors file or from one for each rank.
import { type Device } from '../../backend/device';
import { badArgument, describe } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { KINDS, readOptions } from '../../core/checks';
import { breakGraph } from '../../core/mode';
import { scope, temporaries, tensorsIn } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { forThisRank } from '../../distributed/saving';
import type { StateDict } from '../../nn/state';
import { full } from '../../ops/creation';
import { setRngState, type RngState } from '../../ops/random/generator';
import { badFile, InputFile, pathOf, type FileLocation } from '../files';
import { readHeader } from '../safetensors/header';
import { readTensors, withShards } from '../safetensors/load';
import { isIndex } from '../safetensors/shards';
import { completeFormat1 } from './format1';
import { NO_CHECKPOINT, readManifest, type Manifest } from './manifest';
import { devicesOf, isStateful, partsOf, type Parts, type Stateful } from './parts';
import { PLACEMENTS_KEY } from './rank-files';
import { RankReader } from './rank-reader';
import { restore, shardingsFor } from './restore';

export interface Checkpoint {
  /** Of the file's format. */
  readonly version: number;
  /** Each part's state dict. */
  readonly states: Record<string, StateDict>;
  readonly rngState: RngState;
  /** What `saveCheckpoint` was given, or null. */
  readonly data: unknown;
}

const partOf = (name: string): string => name.slice(0, Math.max(name.indexOf('.'), 0));

type Filter = (name: string) => boolean;
type Contents = Manifest & Pick<Checkpoint, 'states'>;

function expectInParts(path: string, { parts }: Manifest, names: Iterable<string>): void {
  const known = new Set(parts);
  const stray = [...names].find((name) => !known.has(partOf(name)));
  if (stray !== undefined)
    throw badFile(path, `has a tensor ${describe(stray)} that is in none of its parts`);
}

function byPart(manifest: Manifest, tensors: Iterable<readonly [string, Tensor]>): Contents {
  const states = new Map(manifest.parts.map((part) => [part, new Map<string, Tensor>()]));
  for (const [name, tensor] of tensors)
    states.get(partOf(name))?.set(name.slice(name.indexOf('.') + 1), tensor);
  const entries = [...states].map(([part, state]) => [part, Object.fromEntries(state)] as const);
  return { ...manifest, states: Object.fromEntries(entries) };
}

/** Of a tensor that a part has sharded, it reads this rank's shard alone. */
function readRankFiles(
  path: string,
  device: Device,
  filter: Filter,
  parts?: Parts,
): Promise<Contents> {
  return withShards(path, async ({ isByRank }, files) => {
    if (!isByRank) throw badFile(path, NO_CHECKPOINT);
    const reader = await RankReader.open(path, files);
    const manifest = readManifest(path, reader.metadata);
    expectInParts(path, manifest, reader.shapes.keys());
    const names = [...reader.shapes.keys()].filter(filter);
    const split = new Set(parts ? names.filter((name) => reader.split.has(name)) : []);
    const others = names.filter((name) => !split.has(name));
    const whole = await reader.read(new Map(others.map((name) => [name, undefined])), device);
    // The parts match their tensors to the file's by name and shape, so these stand in until that is done.
    const blanks = [...split].map(
      (name) => [name, full([], 0).expand(reader.shapes.get(name) as Shape)] as const,
    );
    const { states } = byPart(manifest, [...whole, ...blanks]);
    const shardings = shardingsFor(path, parts ?? [], states, manifest.indices);
    const wanted = new Map(blanks.map(([name, blank]) => [name, shardings.get(blank)]));
    return byPart(manifest, [...whole, ...(await reader.read(wanted, device))]);
  });
}

/** Reads the tensors of `parts`, or else all. Call it in a scope. */
function readParts(path: string, device: Device, parts?: Parts): Promise<Contents> {
  const filter: Filter = (name) => parts?.some(([part]) => part === partOf(name)) ?? true;
  if (isIndex(path)) return readRankFiles(path, device, filter, parts);
  return InputFile.with(path, async (file) => {
    const header = await readHeader(file);
    if (Object.hasOwn(header.metadata, PLACEMENTS_KEY))
      throw badFile(
        path,
        "is one rank's file of a checkpoint. Give the path of its index, which ends in .json",
      );
    const manifest = readManifest(path, header.metadata);
    expectInParts(
      path,
      manifest,
      header.entries.map(({ name }) => name),
    );
    return byPart(manifest, await readTensors(file, header, { device, filter }));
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
  const { version, states, rng, data } = await scope(() => readParts(path, device));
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
  const { states, ...manifest } = await scope(() => readParts(path, 'cpu', named));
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
