// What the skinny kernels share. Each multiprocessor has two blocks, each of which takes a run of a
// weight's rows.
//
// Each lane copies just the chunks that it will read into a ring in shared memory, so the ring
// needs no barrier. Where no running kernel can be writing the weights, the rings fill before the
// last kernel has ended, so the memory stays busy between two products.
#pragma once

#include "cuda/skinny/formats.cuh"
#include "gpu/elements.cuh"
#include "gpu/skinny.h"
#include "gpu/store_row.cuh"

namespace ft::skinny {

inline constexpr int kTokens = 8, kMostWarps = 16, kSlots = 2, kBlocksTogether = 2;

// A quad of lanes reads half a line at once, and that half must lie in one group. A row is a whole
// number of halves.
inline constexpr int kLineBytes = 128, kHalfBytes = kLineBytes / 2;

// What a warp copies at once: four chunks for each lane.
using Slot = Words[2][2][32];

struct Params : gpu::SkinnyProducts {
  int32_t block_rows;
  int32_t team_warps;   // How many of a block's warps share a product: all, or half (see Task).
  int32_t passes;       // Over the same rows, with other tokens.
  int32_t row_length;   // In bytes.
  int32_t held_rows;    // How many rows' partial sums shared memory has room for.
  int32_t groups;       // In a row.
  uint32_t half_share;  // What part of a group half a line is, in units of 2^-20 and rounded up.
  int32_t token_place;  // With a norm: where its result is in shared memory, in bytes.
  bool has_constant_weights;
  Fault* fault;
};

// A block's rows and tokens, and a warp's product. The compiler keeps these in uniform registers.
//
// With a gate or a turn, a block has two teams, whose sums meet at the end. They take the same rows
// of the two products, or of a head's two halves.
struct Task {
  const gpu::SkinnyProducts::Product* product;
  int32_t first_row, end_row, first_token, tokens;
  int32_t warp, team, place;  // The last is the warp's number within its team.

  FT_DEVICE explicit Task(const Params& p) : warp(__reduce_max_sync(~0u, threadIdx.x / 32)) {
    team = warp >= p.team_warps;
    place = warp - team * p.team_warps;
    product = p.products + (p.gate.out ? team : 0);
    first_token = blockIdx.x % p.passes * kTokens;
    first_row = blockIdx.x / p.passes * p.block_rows;
    first_row += (first_row & -p.turn.pairs) + team * p.turn.pairs;
    while (first_row >= product->n) first_row -= round_up(product++->n, p.block_rows);
    end_row = lesser(first_row + p.block_rows, product->n);
    tokens = lesser(p.m - first_token, kTokens);
  }

  // `sum_of(team)` gives that team's sum for the token and the row.
  template <class T, class Sum>
  FT_DEVICE void write(const Params& p, int token, int32_t row, Sum sum_of) const {
    row -= team * p.turn.pairs;
    const auto store = [&](const auto& to, int team) {
      const int32_t own = row + team * p.turn.pairs;
      const float value = sum_of(team) + gpu::load_or<1>(to.bias, own, 0.f)[0];
      gpu::store_one(to.out, int64_t(first_token + token) * to.n + own, value);
      return float(T(value));
    };
    const float first = store(p.gate.out ? p.products[0] : *product, 0);
    if (!p.gate.out && !p.turn.pairs) return;
    const float second = store(p.gate.out ? p.products[1] : *product, 1);
    if (p.turn.pairs) return write_pair<T>(p, row, first, second);
    const T activated = T(scalar::silu(first));
    static_cast<T*>(p.gate.activated)[row] = activated;
    static_cast<T*>(p.gate.out)[row] = T(float(activated) * second);
  }

 private:
  template <class T>
  FT_DEVICE void write_pair(const Params& p, int32_t row, float first, float second) const {
    const auto write_to = [&](T* heads) {
      if (heads) heads[row] = T(first), heads[row + p.turn.pairs] = T(second);
    };
    T* const cached = product->stored.index ? gpu::target_of<T>(product->stored, p.fault) : nullptr;
    if (product->turned) {
      const int32_t pair = row & (p.turn.pairs - 1);
      Rotary::turn(first, second, p.turn.cos[pair], p.turn.sin[pair]);
    }
    write_to(static_cast<T*>(product->turned));
    write_to(cached);
  }
};

FT_DEVICE int quad() { return threadIdx.x % 32 / 4; }
FT_DEVICE int member() { return threadIdx.x % 4; }

// The shared address of the lane's first chunk in a slot.
FT_DEVICE uint32_t own_address(const void* slot) {
  return mma::hinted_address(static_cast<const Words*>(slot) + threadIdx.x % 32);
}

// To the lane's ith chunk from there. L2 gives these bytes up first, and so keeps the norms'
// weights and the code of the kernels in between.
FT_DEVICE void copy_chunk(uint32_t own, int i, const void* from, bool wanted) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(own + i * 32 * int(sizeof(Words))), "l"(from), "r"(wanted ? 16 : 0),
                 "l"(policy));
}

// Where the scale and the zero are for this half line of a row, or past its end for its last group.
FT_DEVICE uint64_t group_of(const Params& p, uint32_t row, uint32_t half) {
  return uint64_t(row) * p.groups + lesser<uint32_t>(half * p.half_share >> 20, p.groups - 1);
}

}  // namespace ft::skinny
