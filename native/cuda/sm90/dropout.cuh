// Dropout's draws for a tile, and the variant that has no other option but the band.
#pragma once

#include "common/score.h"
#include "cuda/sm90/plain_variant.cuh"

namespace ft::sm90 {

// Which of a thread's elements of a tile dropout takes, a bit for each.
template <int kColumns>
class Dropped {
 public:
  static_assert(kColumns % 64 == 0, "a word serves 64 columns");

  // Lanes l and l ^ 4 hold the two halves of the same Philox groups, so each draws for every other
  // block of 16 columns and they trade.
  template <Axis kDown>
  FT_DEVICE void draw(const DropoutMask& mask, Patch patch) {
    constexpr bool kQueriesDown = kDown == Axis::Queries;
    const bool odd_row = thread_row() % 2;
    const uint32_t row_group = mask.group_of(patch.first_row + thread_row());
    const uint32_t first_group = mask.group_of(patch.first_column + 16 * odd_row + thread_column());
#pragma unroll
    for (int pair = 0; pair < kColumns / 32; ++pair) {
      const uint32_t column_group = first_group + 8 * pair;
      const RandomWords drawn =
          kQueriesDown ? mask.draw(row_group, column_group) : mask.draw(column_group, row_group);
#pragma unroll
      for (int odd_column = 0; odd_column < 2; ++odd_column) {
        const uint32_t of_even_row = drawn.word[kQueriesDown ? odd_column : 2 * odd_column];
        const uint32_t of_odd_row = drawn.word[kQueriesDown ? 2 + odd_column : 2 * odd_column + 1];
        const uint32_t traded = gpu::shuffle_xor(odd_row ? of_even_row : of_odd_row, 4);
        const uint32_t words[] = {odd_row ? traded : of_even_row, odd_row ? of_odd_row : traded};
#pragma unroll
        for (int i = odd_column; i < 16; i += 2) {
          const int half = Accumulator<kColumns>::half_of(i), far_column = i / 4 % 2;
          const int byte = kQueriesDown ? 2 * half + far_column : 2 * far_column + half;
          if (!mask.keeps(words[i / 8], byte)) bits_[pair / 2] |= 1u << (pair % 2 * 16 + i);
        }
      }
    }
#pragma unroll
    for (uint32_t& word : bits_) asm volatile("" : "+r"(word));
  }

  // What uses this comes after every draw.
  FT_DEVICE uint32_t any() const {
    uint32_t all = 0;
#pragma unroll
    for (const uint32_t word : bits_) all |= word;
    return all != 0;
  }

  // Calls drop(weight) on each.
  template <class Drop>
  FT_DEVICE void each(Accumulator<kColumns>& weights, Drop drop) const {
#pragma unroll
    for (int i = 0; i < weights.kCount; ++i)
      if (bits_[i / 32] & 1u << i % 32) drop(weights.values[i]);
  }

 private:
  uint32_t bits_[kColumns / 64] = {};
};

// For a variant in which dropout may be off. Calls drop(weight) on each that it takes.
template <Axis kDown, int kColumns, class Drop>
FT_DEVICE void draw_and_drop(Accumulator<kColumns>& weights, const AttentionDropout& dropout,
                             int sequence, Patch patch, Drop drop) {
  if (!dropout.state) return;
  patch = opaque(patch);
  Dropped<kColumns> dropped;
  dropped.template draw<kDown>(DropoutMask(dropout, sequence, patch.head), patch);
  dropped.each(weights, drop);
}

// A draw needs no score, so this variant makes them while the tile's products run.
struct DropoutVariant : PlainVariant {
  static constexpr bool kDrops = true;

  struct Job : PlainVariant::Job {
    RandomState state;

    FT_DEVICE Job for_warp() const {
      Job job{PlainVariant::Job::for_warp()};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        job.state.seed[i] = warp_uniform(state.seed[i]);
        job.state.offset[i] = warp_uniform(state.offset[i]);
      }
      return job;
    }
  };

  template <int kColumns>
  struct Draws : Visit {
    Dropped<kColumns> dropped;
  };

  AttentionDropout dropout;

  DropoutVariant(const gpu::Context& context, const AttentionProblem& problem, Tiling tiling)
      : PlainVariant(context, problem, tiling), dropout(problem.dropout) {}

  FT_DEVICE Job job(Ticket ticket) const { return {PlainVariant::job(ticket), *dropout.state}; }
  FT_DEVICE bool drops() const { return true; }
  FT_DEVICE float keep_scale() const { return dropout.scale; }
  FT_DEVICE float value_scale(const Job&) const { return dropout.scale; }

  template <Axis kDown, int kColumns>
  FT_DEVICE Draws<kColumns> visit(const Job& job, int head, int first_row, int stop) const {
    // With the job's copy of the state, the head's key is worked out once and not for each tile.
    AttentionDropout own = dropout;
    own.state = &job.state;
    Draws<kColumns> draws{{stop}, {}};
    draws.dropped.template draw<kDown>(DropoutMask(own, job.entry, head),
                                       {head, first_row, stop * kColumns});
    return draws;
  }

  template <Axis, int kColumns, class Drop>
  FT_DEVICE void each_dropped(Accumulator<kColumns>& weights, const Job&, Patch,
                              const Draws<kColumns>& draws, Drop drop) const {
    draws.dropped.each(weights, drop);
  }
};

}  // namespace ft::sm90
