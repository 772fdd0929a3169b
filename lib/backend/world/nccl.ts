// Collectives on a GPU's memory, as launches. On AMD the library is RCCL.
import { runtimeOf, type Device } from '../device';
import type { Launch } from '../kernels/launch';
import type { View } from '../view';
import { groupNumbers, peersOf, type Collective, type Ranks } from './collective';
import type { RankInfo } from './launcher';

const ID_BYTES = 128;

export class Nccl {
  private readonly groupOf: (ranks: Ranks) => number;

  /** `share` gives every rank what rank 0 passed it. */
  constructor(
    readonly device: Device,
    { rank, size }: RankInfo,
    timeout: number,
    share: (id: Uint8Array) => Uint8Array,
  ) {
    const { addon, ordinal } = runtimeOf(device);
    const id = share(rank === 0 ? addon.makeWorldId(ordinal) : new Uint8Array(ID_BYTES));
    addon.joinWorld(ordinal, id, rank, size, timeout);
    this.groupOf = groupNumbers((ranks) =>
      ranks.length === size && ranks.every((member, place) => member === place)
        ? 0
        : addon.splitWorld(ordinal, ranks[0], ranks.indexOf(rank)),
    );
  }

  launch(collective: Collective, source: View, target: View): Launch {
    const { kind, ranks, overlaps = false } = collective;
    const group = this.groupOf(ranks);
    const [to, from] = peersOf(collective);
    return {
      kernel: 'Collective',
      kind,
      source,
      target,
      group,
      ranks: ranks.length,
      to,
      from,
      overlaps,
    };
  }
}
