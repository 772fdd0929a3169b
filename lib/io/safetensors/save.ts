import { badArgument, describe, FlashtraceError } from '../../backend/errors';
import { BYTES } from '../../backend/view';
import { expectTensor, isPlainObject, KINDS, readOptions } from '../../core/checks';
import { breakGraph } from '../../core/mode';
import { keep, temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { asPartOfSave, writeOnce } from '../../distributed/saving';
import type { StateDict } from '../../nn/state';
import { splitAs } from '../../ops/sharding/marks';
import { AtomicWrite } from '../atomic-write';
import { accessing, CHUNK_BYTES, pathOf, writeContents, type FileLocation } from '../files';
import { ignore, removeAbandoned, removeTempFolder } from '../temp-files';
import { Checksum, withChecksums } from './checksums';
import { CODES } from './encodings';
import { type Metadata } from './entries';
import { precedenceOf } from './folders';
import { encodeHeader, METADATA, METADATA_KEY } from './header';
import { removeSpareShards, writeShards, type Shard } from './shard-writer';
import { isIndex } from './shards';

export interface SaveOptions {
  /** Stored in the header. `{ format: 'pt' }` by default, which `transformers` looks for. */
  metadata?: Readonly<Record<string, string>>;
  /** Where `path` is an index: 5 GB by default. A larger tensor has a shard to itself. */
  maxShardBytes?: number;
}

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
function widestFirst(held: readonly SavedTensor[]): SavedTensor[] {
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

export function* contentsOf(
  where: string,
  held: readonly SavedTensor[],
  metadata: Metadata,
): Generator<Uint8Array, Uint8Array> {
  const ordered = widestFirst(held);
  let filled = 0;
  const entries = ordered.map(({ name, tensor: { dtype, shape }, bytes }) => ({
    name,
    code: CODES[dtype],
    shape,
    begin: filled,
    end: (filled += bytes),
  }));
  const checksums = new Map<string, string>();
  const header = (): Uint8Array =>
    encodeHeader(where, entries, withChecksums(metadata, entries, checksums));
  yield header();

  const buffer = new Uint8Array(Math.min(filled, CHUNK_BYTES));
  for (const member of ordered) {
    const checksum = new Checksum();
    for (const chunk of chunksOf(where, member, buffer)) {
      checksum.add(chunk);
      yield chunk;
    }
    checksums.set(member.name, checksum.finish());
  }
  return header();
}

function divide(
  where: string,
  held: readonly SavedTensor[],
  metadata: Metadata,
  limit: number,
): Shard[] {
  const groups: { members: SavedTensor[]; bytes: number }[] = [];
  for (const member of held) {
    const last = groups.at(-1);
    if (last && last.bytes + member.bytes <= limit) {
      last.members.push(member);
      last.bytes += member.bytes;
    } else groups.push({ members: [member], bytes: member.bytes });
  }
  return groups.map(({ members, bytes }) => ({
    names: members.map(({ name }) => name),
    bytes,
    contents: contentsOf(where, members, metadata),
  }));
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

/** `save`, for a caller named `where`. */
export function writeTensors(
  where: string,
  path: string,
  tensors: StateDict,
  { metadata = { format: 'pt' }, maxShardBytes = 5e9 }: SaveOptions,
  isShared = false,
): Promise<void> {
  return writeAtomically(where, path, tensors, isShared, async (atomic, held) => {
    const precedence = await precedenceOf(path, atomic.calledAt);
    await (isIndex(path)
      ? writeShards(atomic, divide(where, held, metadata, maxShardBytes), precedence)
      : writeContents(atomic.temp.data, contentsOf(where, held, { ...metadata, ...precedence })));
  });
}

/**
 * Writes tensors to a safetensors file. A `path` that ends in `.json` is an index in Hugging Face's
 * layout, and the shards go beside it. A tied tensor is written once for each of its names.
 *
 * The save is atomic, so the disk needs room for the old and the new version. When saves to one
 * path overlap, the one that was called last wins. If a tensor changes before it has been written,
 * the save fails and the old file stays. To keep training meanwhile, save clones.
 *
 * If a tensor is sharded, every rank must call it, and rank 0 writes the whole tensors. Another
 * collective during the save is a `DISTRIBUTED` error.
 */
export async function save(
  path: FileLocation,
  tensors: StateDict,
  options?: SaveOptions,
): Promise<void> {
  breakGraph('save');
  const target = pathOf('save', path);
  const read = readOptions('save', options, { metadata: METADATA, maxShardBytes: KINDS.count });
  if (read.maxShardBytes && !isIndex(target))
    throw badArgument(
      'save',
      'path',
      "an index, such as 'model.safetensors.index.json', with maxShardBytes",
      path,
    );
  await writeTensors('save', target, tensors, read);
}
