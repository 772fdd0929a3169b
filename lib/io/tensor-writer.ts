// What saves in every format share: holding the tensors, gathering their bytes, and the atomic write.
import { badArgument, describe, FlashtraceError } from '../backend/errors';
import { BYTES } from '../backend/view';
import { expectTensor, isPlainObject } from '../core/checks';
import { keep, temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { asPartOfSave, writeOnce } from '../distributed/saving';
import type { StateDict } from '../nn/state';
import { splitAs } from '../ops/sharding/marks';
import { AtomicWrite } from './atomic-write';
import { accessing, CHUNK_BYTES } from './files';
import { METADATA_KEY } from './safetensors/header';
import { removeSpareShards } from './safetensors/shard-writer';
import { isIndex } from './safetensors/shards';
import { ignore, removeAbandoned, removeTempFolder } from './temp-files';

/** A tensor that is being saved. The handle is our own, so the caller may dispose of theirs. */
export interface SavedTensor {
  readonly name: string;
  readonly tensor: Tensor;
  readonly bytes: number;
  readonly version: number;
  /** Whether this rank has done its part in gathering it. */
  isGathered?: boolean;
}

/** With the widest first, every tensor is aligned. */
export function widestFirst(held: readonly SavedTensor[]): SavedTensor[] {
  return held.toSorted((a, b) => BYTES[b.tensor.dtype] - BYTES[a.tensor.dtype]);
}

/** All of it, contiguous. The caller frees it. */
function gather(held: SavedTensor): Tensor {
  held.isGathered = true;
  return asPartOfSave(() => keep(temporaries(() => splitAs(held.tensor, undefined).contiguous())));
}

export function hold(where: string, tensors: StateDict): SavedTensor[] {
  if (!isPlainObject(tensors))
    throw badArgument(
      where,
      'tensors',
      'an object of tensors by name, such as model.stateDict()',
      tensors,
    );
  const named = Object.entries(tensors);
  for (const [name, tensor] of named) {
    if (name === METADATA_KEY || /\p{Surrogate}/u.test(name))
      throw badArgument(where, 'each name', `well-formed text other than ${METADATA_KEY}`, name);
    if (expectTensor(where, name, tensor).device === 'meta')
      throw badArgument(where, name, 'a tensor that has data', tensor, 'DEVICE_MISMATCH');
  }
  return named.map(([name, tensor]) => ({
    name,
    tensor: keep(tensor.detach()),
    bytes: tensor.numel() * BYTES[tensor.dtype],
    version: tensor.storage.version,
  }));
}

/** Its bytes, each piece in the same `buffer`. */
export function* chunksOf(
  where: string,
  held: SavedTensor,
  buffer = new Uint8Array(Math.min(held.bytes, CHUNK_BYTES)),
): Generator<Uint8Array, void> {
  const { name, tensor, bytes, version } = held;
  using dense = gather(held);
  for (let done = 0; done < bytes; done += CHUNK_BYTES) {
    if (tensor.storage.version !== version) {
      throw new FlashtraceError(
        'INVALID_ARGUMENT',
        `${where}: ${describe(name)} changed while it was being saved, so nothing was written. Await ${where}() before the next step, or give it clones`,
      );
    }
    const chunk = buffer.subarray(0, bytes - done);
    dense.storage.read(dense.offset * BYTES[dense.dtype] + done, chunk);
    yield chunk;
  }
}

async function cleanUp(folder: string): Promise<void> {
  await removeAbandoned(folder).catch(ignore);
  await removeSpareShards(folder).catch(ignore);
  await removeTempFolder(folder);
}

/** Fills a save's temporary file. */
type Fill = (atomic: AtomicWrite, held: readonly SavedTensor[]) => Promise<void>;

export async function writeFiles(
  path: string,
  held: readonly SavedTensor[],
  fill: Fill,
): Promise<void> {
  // An index names files beside itself, so it cannot be written to where a link leads.
  const atomic = new AtomicWrite(path, !isIndex(path));
  try {
    await atomic.complete(async () => {
      // This save may need the room that a killed one has taken.
      await cleanUp(atomic.folder);
      await fill(atomic, held);
    });
  } finally {
    await cleanUp(atomic.folder);
  }
}

/** A save in any format. Every rank must call it if `isShared`, or if a tensor is sharded. */
export async function writeAtomically(
  where: string,
  path: string,
  tensors: StateDict,
  isShared: boolean,
  fill: Fill,
): Promise<void> {
  const held = hold(where, tensors);
  const write = (members: readonly SavedTensor[]): Promise<void> =>
    accessing(path, 'written', () => writeFiles(path, members, fill));
  try {
    if (!isShared && !held.some(({ tensor }) => tensor.sharding)) return await write(held);
    // Sorted beforehand, so that the files take them in the order that the other ranks do.
    const ordered = widestFirst(held);
    await writeOnce(
      where,
      () => write(ordered),
      () => {
        for (const member of ordered) if (!member.isGathered) gather(member).dispose();
      },
    );
  } finally {
    for (const { tensor } of held) tensor.dispose();
  }
}
