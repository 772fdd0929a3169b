// Where the pass over keys sums dQ, which every tile of keys has a share in.
//
// In any order, the shares are added to floats that one kernel clears and another narrows. In turn,
// each tile of keys waits for the one before it: the first stores its share, and the last adds its
// own and writes dQ itself. That moves half the bytes, and gives the same bits on each run.
#pragma once

#include "cuda/sm90/plain_variant.cuh"

namespace ft::sm90 {

// Numbers the query tiles, for the scratch memory that each has. A packed sequence starts a tile of
// its own wherever it begins, so each sequence before it leaves one spare.
template <int kQueries>
struct QuerySlots {
  int heads, per_head, spare_per_sequence;

  explicit QuerySlots(const AttentionProblem& p)
      : heads(p.heads),
        per_head(ceil_div(p.queries, kQueries) + (p.query_offsets ? p.sequences : 0)),
        spare_per_sequence(p.query_offsets != nullptr) {}

  FT_DEVICE int of(const Sequence& s, int head, int tile) const {
    return (s.entry * heads + head) * per_head + s.first_query / kQueries +
           s.index * spare_per_sequence + tile;
  }
};

// A tile of dQ is made in parts of 64 queries by a panel of dims, or by all of them where they are
// not whole panels. Each is stored in the order of the registers, so that a warp moves whole lines.
template <class Shape>
struct DqTile {
  static constexpr int kPanel = kPanelColumns<gpu::Float16>;
  static constexpr int kDims = Shape::kDim % kPanel ? Shape::kDim : kPanel;
  static constexpr int kAlong = Shape::kDim / kDims, kParts = Shape::kQueries / kGroupRows * kAlong;
  using Part = Accumulator<kDims>;

  float4 quads[kParts][4][Part::kCount / 4][32];

  static FT_DEVICE int first_query(uint32_t part) { return part / kAlong * kGroupRows; }
  static FT_DEVICE int first_dim(uint32_t part) { return part % kAlong * kDims; }

  FT_DEVICE void put(int part, Part& from) {
    each_quad(part, from,
              [](float4& sums, float* own) { sums = {own[0], own[1], own[2], own[3]}; });
  }

  FT_DEVICE void add(int part, Part& from) {
    each_quad(part, from, [](float4& sums, float* own) { add_atomically(sums, own); });
  }

  FT_DEVICE void get(int part, Part& to) {
    each_quad(part, to, [](float4& sums, float* own) {
      const float4 quad = __ldcg(&sums);
      own[0] = quad.x, own[1] = quad.y, own[2] = quad.z, own[3] = quad.w;
    });
  }

  // Scales a whole sum, and writes it to the tile of `dq` that starts at `position`.
  template <class T>
  static FT_DEVICE void deliver(int part, const Part& from, const AttentionBackward& problem,
                                const Sequence& sequence, int head, int position) {
    HeadTensor to = problem.dq;
    to.data = static_cast<T*>(to.data) + first_dim(part);
    store_rows<T, Axis::Queries>(to, sequence, head, position + first_query(part),
                                 problem.head_dim - first_dim(part), from,
                                 {{problem.scale, problem.scale}});
  }

 private:
  // visit(a quad in memory, the same four of the thread's values)
  template <class Visitor>
  FT_DEVICE void each_quad(int part, Part& own, Visitor visit) {
#pragma unroll
    for (int i = 0; i < Part::kCount / 4; ++i)
      visit(quads[part][warp_in_group()][i][lane_index()], own.values + 4 * i);
  }
};

template <class Shape>
struct QuerySums {
  using Tile = DqTile<Shape>;

  Tile* tiles;  // One for each slot, or null where nothing is summed.
  int* turns;   // Likewise: the position up to which keys have had their turn. Null for any order.
};

// A tile of keys' place among those that a tile of queries sees.
struct Turn {
  bool is_first, is_last;

  template <class Shape>
  static FT_DEVICE Turn of(const Band& band, int first_key, int query_tile) {
    const int first_query = query_tile * Shape::kQueries;
    const Span keys = band.keys_of({first_query, first_query + Shape::kQueries});
    return {first_key <= keys.begin, keys.end <= first_key + Shape::kKeys};
  }
};

}  // namespace ft::sm90
