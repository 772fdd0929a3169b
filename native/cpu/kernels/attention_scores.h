// Attention's options, a tile at a time: `score_of` and `DropoutMask` of common/score.h, on tiles
// of [key, query]. Each option is a pass of its own over a tile in L1, so one not in use is free.
#pragma once

#include "cpu/kernels/attention_mods.h"
#include "cpu/simd/philox.h"

namespace ft::cpu::FT_ISA {

// Replaces each vector of a tile by `change(scores, key, lane)`, counting from the tile's corner.
template <class Change>
FT_INLINE void change_tile(Tile<float> tile, int32_t keys, int32_t queries, const Change& change) {
  for (int32_t lane = 0; lane < queries; lane += kLanes) {
    for (int32_t key = 0; key < keys; ++key) {
      store(tile[key] + lane, change(load(tile[key] + lane), key, lane));
    }
  }
}

inline void multiply_elements(Tile<float> tile, Tile<float> factors, int32_t keys,
                              int32_t queries) {
  change_tile(tile, keys, queries,
              [=](Floats x, int32_t key, int32_t lane) { return x * load(factors[key] + lane); });
}

class Scorer {
 public:
  Scorer(const AttentionProblem& problem, BumpAllocator& memory, FaultRecord* faults = nullptr)
      : problem_(problem),
        mods_(problem, memory, faults),
        tanhs_(memory.tile(problem.softcap != 0 ? kTileKeys : 0, kPanelQueries)),
        bias_(memory.tile(problem.bias.data ? kTileKeys : 0, kPanelQueries)) {}

  // Fills `scores` with what enters the softmax: -infinity where a query does not see a key.
  void score(Tile<float> scores, const Head& head, const QueryPanel& panel, const KeyTile& tile,
             Span keys) const {
    const Span queries = panel.queries;
    multiply({scores, as_is(tile.keys_from(keys.begin)), panel.scaled_queries, kNoAddend,
              keys.size(), queries.size(), problem_.head_dim});
    if (problem_.softcap != 0) cap(scores, queries, keys);
    if (problem_.slopes) add_alibi(scores, head, queries, keys);
    if (problem_.bias.data) add_bias(scores, head, queries, keys);
    if (!head.sequence.band.covers(queries, keys)) mask_band(scores, head, queries, keys);
    if (!panel.segments.all_match(tile.segments)) mask_segments(scores, panel, tile, keys);
    if (problem_.mods) mods_.apply(scores, head, queries, keys);
  }

  // Turns the gradient of the scores last made into that of their scaled products. That of a score
  // mod's tables lies on the way.
  void differentiate(Tile<float> d_scores, const Head& head, Span queries, Span keys,
                     const TableGradients& tables) const {
    if (problem_.mods) return mods_.differentiate(d_scores, head, queries, keys, tables);
    if (problem_.softcap == 0) return;
    const Tile<float> tanhs = tanhs_;
    change_tile(d_scores, keys.size(), queries.size(), [=](Floats x, int32_t key, int32_t lane) {
      const Floats tanh = load(tanhs[key] + lane);
      return x * (1.f - tanh * tanh);
    });
  }

 private:
  void cap(Tile<float> scores, Span queries, Span keys) const {
    const float softcap = problem_.softcap;
    for (int32_t key = 0; key < keys.size(); ++key) {
      for (int32_t lane = 0; lane < queries.size(); lane += kLanes) {
        float *const line = scores[key] + lane, *const tanhs = tanhs_[key] + lane;
        FT_INDEPENDENT
        for (int i = 0; i < kLanes; ++i) tanhs[i] = elementary::tanh(line[i] / softcap);
        store(line, load(tanhs) * softcap);
      }
    }
  }

  void add_alibi(Tile<float> scores, const Head& head, Span queries, Span keys) const {
    const float slope = problem_.slopes[int64_t(head.sequence.index) * problem_.heads + head.index];
    const Ints corner = keys.begin - queries.begin - head.sequence.diagonal - lane_numbers();
    change_tile(scores, keys.size(), queries.size(), [=](Floats x, int32_t key, int32_t lane) {
      const Ints distance = corner + (key - lane);
      return x - slope * __builtin_convertvector(distance < 0 ? -distance : distance, Floats);
    });
  }

  void add_bias(Tile<float> scores, const Head& head, Span queries, Span keys) const {
    const ScoreTensor& bias = problem_.bias;
    const Tile<float> terms = bias_;
    const Array corner = advance(bias, head.offset(bias, queries.begin, keys.begin));
    read_padded(terms, {corner, bias.key_stride, bias.query_stride}, keys.size(), queries.size());
    const bool is_mask = bias.dtype == DType::Bool;
    change_tile(scores, keys.size(), queries.size(), [=](Floats x, int32_t key, int32_t lane) {
      const Floats term = load(terms[key] + lane);
      if (is_mask) return term == 0.f ? splat(-kInfinity) : x;
      return term < kMaskingBias ? splat(-kInfinity) : x + term;
    });
  }

  static void mask_band(Tile<float> scores, const Head& head, Span queries, Span keys) {
    const Band band = head.sequence.band;
    const Ints corner = keys.begin - queries.begin - lane_numbers();
    change_tile(scores, keys.size(), queries.size(), [=](Floats x, int32_t key, int32_t lane) {
      const Ints distance = corner + (key - lane);
      const Floats not_ahead = distance <= band.highest ? x : splat(-kInfinity);
      return distance >= band.lowest ? not_ahead : splat(-kInfinity);
    });
  }

  static void mask_segments(Tile<float> scores, const QueryPanel& panel, const KeyTile& tile,
                            Span keys) {
    alignas(64) int32_t query_ids[kPanelQueries] = {};
    __builtin_memcpy(query_ids, panel.segments.ids, panel.queries.size() * sizeof(int32_t));
    const int32_t* const key_ids = tile.segments.ids + (keys.begin - tile.span.begin);
    change_tile(scores, keys.size(), panel.queries.size(),
                [&](Floats x, int32_t key, int32_t lane) {
                  return load(query_ids + lane) == key_ids[key] ? x : splat(-kInfinity);
                });
  }

  const AttentionProblem& problem_;
  ModTile mods_;
  Tile<float> tanhs_, bias_;
};

// What dropout multiplies a tile's weights by: its scale where one is kept, or else 0.
class DropoutTile {
 public:
  DropoutTile(const AttentionProblem& problem, BumpAllocator& memory)
      : factors_(memory.tile(problem.dropout.state ? kTileKeys : 0, kPanelQueries)) {}

  // The factors, from the first of `keys` on. They last until the next call.
  Tile<float> draw(const Head& head, Span queries, Span keys) const {
    const DropoutMask mask(head.problem.dropout, head.sequence.index, head.index);
    const Span blocks = keys.tiles(kBlock);
    for (int32_t block = blocks.begin; block < blocks.end; ++block) {
      for (int32_t pair = 0; pair < kHalf; pair += 2) {
        const int32_t key = block * kBlock + pair;
        draw_key_group(factors_.from(key % kTileKeys, 0), mask, head.problem.dropout.scale,
                       queries.begin, key);
      }
    }
    return factors_.from(keys.begin % kTileKeys, 0);
  }

 private:
  static constexpr int32_t kBlock = 16, kHalf = 8;  // Of DropoutMask's groups.
  static_assert(kTileKeys % kBlock == 0 && kPanelQueries % (2 * kBlock) == 0,
                "a tile is made of whole blocks, and a panel of whole vectors of draws");

  // Fills rows 0, 1, 8 and 9 of `to`, which belong to the group of `key`.
  static void draw_key_group(Tile<float> to, DropoutMask mask, float scale, int32_t first_query,
                             int32_t key) {
    // For the even key and the odd one, the words of the first half of each block of queries.
    alignas(64) uint32_t words[2][kPanelQueries / 2];
    FT_UNROLL
    for (int32_t lane = 0; lane < kPanelQueries / 2; lane += kLanes) {
      const WideWords query_groups =
          group_numbers() + (DropoutMask::group_of(first_query) + lane / 2);
      const WideDraw draw =
          philox_lanes(mask.state(), query_groups << 32 | uint64_t(DropoutMask::group_of(key)));
      for (int odd = 0; odd < 2; ++odd) {
        const WideWords pairs = join_words(draw.word[odd], draw.word[2 + odd]);
        __builtin_memcpy(words[odd] + lane, &pairs, sizeof(pairs));
      }
    }
    for (int odd = 0; odd < 2; ++odd) {
      for (int32_t block = 0; block < kPanelQueries / kBlock; ++block) {
        FT_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          float* const line = to[byte % 2 * kHalf + odd] + block * kBlock + byte / 2 * kHalf;
          FT_INDEPENDENT
          for (int i = 0; i < kHalf; ++i) {
            line[i] = mask.keeps(words[odd][block * kHalf + i], byte) ? scale : 0.f;
          }
        }
      }
    }
  }

  Tile<float> factors_;
};

}  // namespace ft::cpu::FT_ISA
