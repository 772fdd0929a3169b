// A checkpoint with a safetensors file for each rank, which holds that rank's shards. An index lists the
// files, and is replaced last. docs/contributing/file-formats.md defines the format.
import { join } from 'node:path';
import { FlashtraceError } from '../../backend/errors';
import { localShape, type Shape } from '../../backend/view';
import { axesOf, meshOf, type Sharding } from '../../backend/world/mesh';
import { job } from '../../backend/world/world';
import { expectTensor } from '../../core/checks';
import { localOf } from '../../core/shards';
import type { Tensor } from '../../core/tensor';
import { exchange } from '../../distributed/exchange';
import { asPartOfSave, writeOnce } from '../../distributed/saving';
import type { StateDict } from '../../nn/state';
import { empty } from '../../ops/creation';
import { accessing, badFile, isMissing, writeContents } from '../files';
import type { Metadata } from '../safetensors/entries';
import { contentsOf } from '../safetensors/save';
import { reserveShards, shardNames } from '../safetensors/shard-writer';
import { encodeIndex, RANK_FILES } from '../safetensors/shards';
import { hold, writeFiles } from '../tensor-writer';

export const PLACEMENTS_KEY = 'flashtrace.placements';
/** Equal in the files of one save. */
export const SAVE_KEY = 'flashtrace.save';

/** Where a shard lies in its tensor. */
export interface Placement {
  readonly shape: Shape;
  readonly start: Shape;
}

export function startOf(shape: Shape, sharding: Sharding | undefined): Shape {
  return shape.map((size, dim) => {
    const split = sharding?.[dim];
    return split ? (split.index * size) / split.ranks.length : 0;
  });
}

/** Of the ranks that have the same shard, the first writes it. */
function isWriter({ sharding }: Tensor, rank: number): boolean {
  const mesh = meshOf(sharding);
  if (!mesh) return rank === 0;
  const used = axesOf(sharding);
  return Object.entries(mesh.coordinates).every(([axis, at]) => at === 0 || used.includes(axis));
}

function ownShards(where: string, tensors: StateDict, rank: number): [StateDict, Metadata] {
  const [shards, placements] = [new Map<string, Tensor>(), new Map<string, Placement>()];
  for (const [name, given] of Object.entries(tensors)) {
    const { shape, dtype, device } = expectTensor(where, name, given);
    const tensor = given.numel() > 0 ? given.detach() : empty(shape, { dtype, device });
    if (!isWriter(tensor, rank)) continue;
    shards.set(name, localOf(tensor));
    if (localShape(tensor).some((size, dim) => size < shape[dim]))
      placements.set(name, { shape, start: startOf(shape, tensor.sharding) });
  }
  const metadata = { [PLACEMENTS_KEY]: JSON.stringify(Object.fromEntries(placements)) };
  return [Object.fromEntries(shards), metadata];
}

/** What rank 0 tells the others once it has made the files: the save's tag, and whether their names have it. */
interface Reservation {
  readonly tag: string;
  readonly isTagged: boolean;
}

function broadcast(given: Reservation | undefined): Reservation | undefined {
  const words = Int32Array.of(
    Number(!!given),
    parseInt(given?.tag ?? '0', 16),
    Number(given?.isTagged),
  );
  const [isMade, tag, isTagged] = asPartOfSave(() => exchange(words));
  if (!isMade) return undefined;
  return { tag: (tag >>> 0).toString(16).padStart(8, '0'), isTagged: isTagged === 1 };
}

/** Every rank calls it, in a scope. No tensor leaves its rank. `metadata` goes in rank 0's file. */
export async function writeRankFiles(
  where: string,
  path: string,
  tensors: StateDict,
  metadata: Metadata,
): Promise<void> {
  const { rank, size } = job.world ?? { rank: 0, size: 1 };
  const [shards, placements] = ownShards(where, tensors, rank);
  const held = hold(where, shards);

  const writeOwn = async ({ tag, isTagged }: Reservation): Promise<void> => {
    const file = join(path, '..', shardNames(path, size, isTagged ? tag : undefined)[rank]);
    const own = { ...(rank === 0 && metadata), ...placements, [SAVE_KEY]: tag };
    await accessing(file, 'written', () =>
      writeContents(file, contentsOf(where, held, own)).catch((cause: unknown) => {
        if (rank === 0 || !isMissing(cause)) throw cause;
        throw badFile(
          file,
          `was made by rank 0, and rank ${rank} cannot see it. The ranks must share the folder`,
          cause,
        );
      }),
    );
  };
  let hasJoined = false;
  const writeTogether = async (given?: Reservation): Promise<void> => {
    hasJoined = true;
    const reservation = broadcast(given);
    if (!reservation) return;
    const [outcome] = await Promise.allSettled([writeOwn(reservation)]);
    const hasFailed = Int32Array.of(Number(outcome.status === 'rejected'));
    const failed = asPartOfSave(() => exchange(hasFailed)).indexOf(1);
    if (outcome.status === 'rejected') throw outcome.reason;
    if (failed >= 0)
      throw new FlashtraceError('DISTRIBUTED', `${where}: rank ${failed} could not write its file`);
  };
  const lead = (): Promise<void> =>
    writeFiles(path, held, async (atomic) => {
      const { tag, data } = atomic.temp;
      const files = await reserveShards(atomic, size);
      const index = encodeIndex(path, { [RANK_FILES]: files });
      await writeTogether({ tag, isTagged: files[0] === shardNames(path, size, tag)[0] });
      await writeContents(data, [index].values());
    });
  try {
    await writeOnce(
      where,
      () => accessing(path, 'written', lead),
      () => (hasJoined ? undefined : writeTogether()),
    );
  } finally {
    for (const { tensor } of held) tensor.dispose();
  }
}
