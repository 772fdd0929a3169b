// The sizes of a decoding block.
#pragma once

#include "gpu/attention/portable/tiles.cuh"

namespace ft::portable::decoding {

// Each warp has kBlock rows. Where those are all the rows there are, the warps share out a tile's
// keys; where there are more, they share out the rows.
enum class WarpsShare { Keys, Rows };

// `Chip` has the `Mma` trait for each element type; a `CacheCopier`, which has the trait's `copy`
// and is told whether L2 should give those bytes up first; a `Counter`, whose `increment` is an
// atomicInc that releases and acquires, and whose `read` acquires; the `kSharedBytes` that a block
// may take; and `kMaxSlots`, how many tiles of keys or values are worth holding at once.
template <class Chip, class Element, int kPaddedDim, WarpsShare kShare, class ItsVariant>
struct Shape {
  using Variant = ItsVariant;
  using T = Element;
  using Cached = Conditional<Variant::kHasFloat8Cache, Float8, T>;
  using Mma = typename Chip::template Mma<T>;
  using CacheCopier = typename Chip::CacheCopier;
  using Counter = typename Chip::Counter;
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kSharesKeys = kShare == WarpsShare::Keys;

  // A row that starts between two 32-byte sectors of shared memory has each of its sectors fetched
  // from L2 twice. Two chunks of padding avoid that, and few rows can afford the bank conflicts
  // they bring.
  template <int kTileRows>
  using Tile = SharedTile<Mma, kTileRows, kDim, kSharesKeys ? 2 : 1>;

  // Shared memory, in rows of queries, keys or values.
  static constexpr int kRoom = Chip::kSharedBytes / sizeof(Tile<1>);
  static constexpr int kMinSlots = lesser(Chip::kMaxSlots, 2);

  // Four warps, unless wide rows leave no room for them.
  static constexpr int kWarps =
      kBlock * (kSharesKeys ? 1 + 4 * kMinSlots : 4 + kMinSlots) <= kRoom ? 4 : 2;
  static constexpr int kThreads = kWarps * gpu::kWarpSize;
  static constexpr int kKeyWarps = kSharesKeys ? kWarps : 1;
  static constexpr int kRows = kWarps / kKeyWarps * kBlock;

  // With a full ring, a multiprocessor's share of the memory is busy once two blocks have tiles of
  // 192-byte rows in flight. Narrower rows take twice as many, and a third block must still fit.
  static constexpr bool kStreams = kSharesKeys && Chip::kMaxSlots > 2;
  static constexpr int kRowBytes = kDim * sizeof(T), kBlocks = kStreams && kRowBytes <= 256 ? 3 : 1;

  // A warp that takes whole tiles gets 16 KiB of keys, as far as its registers hold their scores.
  static constexpr int kWarpKeys =
      kStreams && kRowBytes <= 128 ? 2 * kBlock
      : kSharesKeys                ? kBlock
                                   : lesser<int>(Chip::kMaxSlots > 2 ? 128 : 64, 16384 / kRowBytes);
  static constexpr int kKeys = kKeyWarps * kWarpKeys;
  static constexpr int kSlots = lesser(Chip::kMaxSlots, (kRoom - kRows) / kKeys);
  static_assert(kSlots >= kMinSlots, "the queries and the least of rings fit in shared memory");

  static FT_DEVICE int first_warp_row() { return kSharesKeys ? 0 : warp_index() * kBlock; }
  static FT_DEVICE int first_warp_key() { return kSharesKeys ? warp_index() * kWarpKeys : 0; }
};

}  // namespace ft::portable::decoding
