import { badArgument } from '../../backend/errors';
import { KINDS, readOptions } from '../../core/checks';
import { breakGraph } from '../../core/mode';
import type { StateDict } from '../../nn/state';
import { CHUNK_BYTES, pathOf, writeContents, type FileLocation } from '../files';
import { chunksOf, widestFirst, writeAtomically, type SavedTensor } from '../tensor-writer';
import { Checksum, withChecksums } from './checksums';
import { CODES } from './encodings';
import { type Metadata } from './entries';
import { precedenceOf } from './folders';
import { encodeHeader, METADATA } from './header';
import { writeShards, type Shard } from './shard-writer';
import { isIndex } from './shards';

export interface SaveOptions {
  /** Stored in the header. `{ format: 'pt' }` by default, which `transformers` looks for. */
  metadata?: Readonly<Record<string, string>>;
  /** Where `path` is an index: 5 GB by default. A larger tensor has a shard to itself. */
  maxShardBytes?: number;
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
