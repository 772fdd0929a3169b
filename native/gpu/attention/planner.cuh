// How the tiles of plan.h are worked out on the device.
#pragma once

#include "gpu/attention/plan.h"
#include "gpu/elements.cuh"

namespace ft::gpu {

template <class Combine>
FT_DEVICE int32_t across_warp(int32_t value, Combine combine) {
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2)
    value = combine(value, shuffle_xor(value, lanes));
  return value;
}

// Narrows what a tile sees to the hull of the positions whose ids lie between its own least and
// greatest. That is exact for ids in order, and safe for any.
FT_DEVICE void apply_segments(PlannedTile& tile, Span own, const int32_t* own_ids,
                              const int32_t* other_ids) {
  const int lane = threadIdx.x % kWarpSize;
  int32_t least = INT32_MAX, greatest = INT32_MIN;
  for (int at = own.begin + lane; at < own.end; at += kWarpSize) {
    least = lesser(least, own_ids[at]);
    greatest = greater(greatest, own_ids[at]);
  }
  least = across_warp(least, lesser<int32_t>);
  greatest = across_warp(greatest, greater<int32_t>);

  int32_t first = INT32_MAX, last = -1, matches = 0;
#pragma unroll 8
  for (int at = tile.visible.begin + lane; at < tile.visible.end; at += kWarpSize) {
    const int32_t id = other_ids[at];
    if (least <= id && id <= greatest) first = lesser(first, at), last = at, ++matches;
  }
  matches = across_warp(matches, [](int32_t a, int32_t b) { return a + b; });
  const Span hull{across_warp(first, lesser<int32_t>), across_warp(last, greater<int32_t>) + 1};
  tile.visible = matches ? hull : Span{0, 0};
  tile.unmixed = least == greatest && matches == tile.visible.size() ? tile.visible : Span{0, 0};
}

struct Planner {
  AttentionProblem problem;
  Axis axis;
  int32_t length, count;
  const int32_t* ends;  // The running sums of the sequences' tiles, or null if all have as many.

  // Launches what fills `ends`.
  Planner(const Context& context, const AttentionProblem& problem, Axis axis, int length);

  FT_DEVICE int positions(const Sequence& sequence) const {
    return axis == Axis::Queries ? sequence.band.queries : sequence.band.keys;
  }

  // A warp calls this together.
  FT_DEVICE PlannedTile tile(int32_t index) const {
    const AttentionProblem& p = problem;
    const int even = ends ? 0 : count / p.sequences;
    int owner = ends ? 0 : index / even;
    for (int high = ends ? p.sequences : 0; owner < high;) {
      const int middle = owner + (high - owner) / 2;
      ends[middle] <= index ? owner = middle + 1 : high = middle;
    }
    if (owner == p.sequences) return {{-1}};

    const Sequence sequence = p.sequence(owner);
    // Offsets that overlap can make the sums wrap around.
    const int64_t position =
        (int64_t(index) - (ends ? (owner ? ends[owner - 1] : 0) : owner * even)) * length;
    if (position < 0 || position >= positions(sequence)) return {{-1}};

    const bool of_queries = axis == Axis::Queries;
    const Span own{int32_t(position), lesser(int32_t(position) + length, positions(sequence))};
    const Span visible = of_queries ? sequence.band.keys_of(own) : sequence.band.queries_of(own);
    PlannedTile tile{sequence, own.begin, visible.empty() ? Span{0, 0} : visible, {0, INT32_MAX}};
    if (p.query_segments) {
      const int32_t* query_ids =
          p.query_segments + int64_t(sequence.entry) * p.queries + sequence.first_query;
      const int32_t* key_ids =
          p.key_segments + int64_t(sequence.entry) * p.keys + sequence.first_key;
      apply_segments(tile, own, of_queries ? query_ids : key_ids, of_queries ? key_ids : query_ids);
    }
    return tile;
  }
};

}  // namespace ft::gpu
