// Each multiprocessor has two blocks, each of which multiplies a run of a weight's rows by up to 8
// tokens. A tile of 16 rows is mma.sync's A, and the tokens are its B. The warps take turns along
// the rows, a line of 128 bytes at a time. A row's sum depends on no other row or token.
//
// Each lane copies just the chunks that it will read into a ring in shared memory, so the ring
// needs no barrier. Where no running kernel can be writing the weights, the rings fill before the
// last kernel has ended, so the memory stays busy through the norm between two products.
#pragma once

#include "cuda/skinny/formats.cuh"
#include "gpu/elements.cuh"
#include "gpu/skinny.h"

namespace ft::skinny {

inline constexpr int kRows = 16, kTokens = 8, kMostWarps = 16, kSlots = 2, kBlocksTogether = 2;

// A quad of lanes reads half a line at once, and that half must lie in one group. A row is a whole
// number of halves.
inline constexpr int kLineBytes = 128, kHalfBytes = kLineBytes / 2;

// A warp's copy of one line of a tile: [the quad's two rows][half][lane].
using Slot = Words[2][2][32];

struct Params : gpu::SkinnyProducts {
  int32_t block_rows;   // A multiple of kRows.
  int32_t passes;       // Over the same rows, with other tokens.
  int32_t row_length;   // In bytes.
  int32_t held_rows;    // How many rows' partial sums shared memory has room for.
  int32_t groups;       // In a row.
  uint32_t half_share;  // What part of a group half a line is, in units of 2^-20 and rounded up.
  bool has_constant_weights;
};

// A block's rows and tokens.
struct Task {
  const gpu::SkinnyProducts::Product* product;
  int32_t first_row, end_row, first_token, tokens;

  FT_DEVICE explicit Task(const Params& p) : product(p.products) {
    first_token = blockIdx.x % p.passes * kTokens;
    first_row = blockIdx.x / p.passes * p.block_rows;
    while (first_row >= product->n) first_row -= round_up(product++->n, p.block_rows);
    end_row = lesser(first_row + p.block_rows, product->n);
    tokens = lesser(p.m - first_token, kTokens);
  }
};

FT_DEVICE int quad() { return threadIdx.x % 32 / 4; }
FT_DEVICE int member() { return threadIdx.x % 4; }

// Where a lane's first line of a row starts for it, and how far apart its lines are.
FT_DEVICE int first_byte() { return threadIdx.x / 32 * kLineBytes + member() * sizeof(Words); }
FT_DEVICE int byte_step() { return blockDim.x / 32 * kLineBytes; }

// Goes through a warp's lines, tile by tile, ahead of the products.
class Loader {
 public:
  FT_DEVICE Loader(const Params& p, const Task& task)
      : weight_(task.product->weight),
        pitch_(uint32_t(task.product->pitch)),
        bytes_(p.row_length),
        row_(task.first_row),
        end_row_(task.end_row) {}

  // Past the weight's last row it repeats that, and past a row's end it gives 0. The copies
  // have no hint to evict them first, with which ptxas 13.0 writes an illegal instruction here.
  FT_DEVICE void copy_next(Slot& slot) {
    if (row_ < end_row_) {
      portable::unrolled<2, 2>([&](int i, int half) {
        const uint32_t row = lesser(row_ + quad() + 8 * i, end_row_ - 1);
        const char* const from = weight_ + byte_ + uint64_t(row) * pitch_ + half * kHalfBytes;
        mma::AsyncCopies::copy(&slot[i][half][threadIdx.x % 32], from,
                               byte_ + half * kHalfBytes < bytes_);
      });
      byte_ += byte_step();
      if (byte_ >= bytes_) byte_ = first_byte(), row_ += kRows;
    }
    mma::AsyncCopies::commit_copies();
  }

 private:
  const char* const weight_;
  const uint32_t pitch_;
  const int32_t bytes_;
  int32_t byte_ = first_byte(), row_;
  const int32_t end_row_;
};

// Asks L2 for all of the block's scales and zeros. That is safe whatever may yet write them.
FT_DEVICE void prefetch_scales(const Params& p, const Task& task) {
  const int64_t first = int64_t(task.first_row) * p.groups;
  const int count = (task.end_row - task.first_row) * p.groups;
  for (int i = threadIdx.x * 32; i < count; i += blockDim.x * 32) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(task.product->scales + first + i));
    if (task.product->zeros)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(task.product->zeros + first + i));
  }
}

// A lane's sums are of rows `quad` and `quad + 8`, for tokens `2 * member` and the next.
using Sums = float[2][2];

// Adds the line that starts, for this lane, at `byte` of the tile's rows. `x` is the quad's token.
template <class Format>
FT_DEVICE void add_line(Sums& sums, const Slot& slot, const Words* x, const Params& p,
                        const Task& task, int32_t first_row, int32_t byte) {
  constexpr int kUnits = Format::kUnits;
  const bool has_both = byte + kHalfBytes < p.row_length;
  const auto tokens_at = [&](uint32_t at) {
    return reinterpret_cast<const gpu::Pack<Words, kUnits>*>(x)[at / sizeof(Words)];
  };
  gpu::Pack<Words, kUnits> units[2] = {tokens_at(byte)};
  if (kUnits < 4 && has_both) units[1] = tokens_at(byte + kHalfBytes);

  // The quad's four lanes each fetch the scale and the zero of one row and half.
  float own_scale = 0.f;
  uint32_t own_zero = 0;
  if constexpr (Format::kScaled) {
    const uint32_t half = uint32_t(byte) / kHalfBytes + member() / 2;
    const uint32_t row = lesser(first_row + quad() + member() % 2 * 8, task.end_row - 1);
    const uint64_t place =
        uint64_t(row) * p.groups + lesser<uint32_t>(half * p.half_share >> 20, p.groups - 1);
    own_scale = task.product->scales[place];
    if constexpr (Format::kShifted) own_zero = task.product->zeros[place];
  }

  mma::AsyncCopies::await_copies<kSlots - 1>();
  portable::unrolled<2>([&](int half) {
    if (half == 1 && !has_both) return;
    // There are no registers to spare for these any earlier.
    if (kUnits == 4 && half == 1) units[1] = tokens_at(byte + kHalfBytes);
    const Words chunks[] = {slot[0][half][threadIdx.x % 32], slot[1][half][threadIdx.x % 32]};
    uint32_t zeros[2] = {};
    if constexpr (Format::kShifted)
      portable::unrolled<2>([&](int i) { zeros[i] = __shfl_sync(~0u, own_zero, 2 * half + i, 4); });
    Sums unscaled = {};
    auto& to = Format::kScaled ? unscaled : sums;
    portable::unrolled<kUnits>([&](int unit) {
      const Words b = Format::arranged(units[half][unit]),
                  top = Format::unit(chunks[0], unit, zeros[0]),
                  bottom = Format::unit(chunks[1], unit, zeros[1]);
      portable::unrolled<2>([&](int i) {
        mma::multiply_add_16x8x16<typename Format::Element>(
            to[0], to[1], {{top[2 * i], top[2 * i + 1]}, {bottom[2 * i], bottom[2 * i + 1]}},
            {b[2 * i], b[2 * i + 1]});
      });
    });
    if constexpr (Format::kScaled) {
      portable::unrolled<2>([&](int i) {
        const float scale = __shfl_sync(~0u, own_scale, 2 * half + i, 4);
        portable::unrolled<2>([&](int j) { sums[i][j] = fmaf(unscaled[i][j], scale, sums[i][j]); });
      });
    }
  });
}

// The warps' sums for the last few tiles, as [warp, token, row] in shared memory.
class Partials {
 public:
  FT_DEVICE Partials(void* memory, const Params& p, const Task& task)
      : data_(static_cast<float*>(memory)), rows_(p.held_rows), task_(task) {}

  FT_DEVICE void put(const Sums& sums, int row) const {
    portable::unrolled<2, 2>([&](int i, int j) {
      const int token = 2 * member() + j;
      if (token < task_.tokens) at(threadIdx.x / 32, token, row + quad() + 8 * i) = sums[i][j];
    });
  }

  // Adds up the warps, in their order.
  FT_DEVICE void write_results(int32_t first_row) const {
    const auto& product = *task_.product;
    const int rows = lesser(rows_, task_.end_row - first_row);
    __syncthreads();
    for (int i = threadIdx.x; i < rows * task_.tokens; i += blockDim.x) {
      const int token = i / rows, row = i % rows;
      float sum = 0.f;
#pragma unroll 4
      for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += at(warp, token, row);
      gpu::store_one(product.out, int64_t(task_.first_token + token) * product.n + first_row + row,
                     sum + gpu::load_or<1>(product.bias, first_row + row, 0.f)[0]);
    }
    __syncthreads();
  }

 private:
  FT_DEVICE float& at(int warp, int token, int row) const {
    return data_[(warp * task_.tokens + token) * rows_ + row];
  }

  float* const data_;
  const int rows_;
  const Task& task_;
};

// Every warp has at least one line of each row.
template <class Format>
__global__ void __launch_bounds__(kMostWarps * 32, kBlocksTogether)
    multiply_rows(const FT_GRID_CONSTANT Params p) {
  extern __shared__ __align__(128) uint4 memory[];
  Slot* const ring = reinterpret_cast<Slot*>(memory) + threadIdx.x / 32 * kSlots;
  const Task task(p);
  const Partials partials(reinterpret_cast<Slot*>(memory) + blockDim.x / 32 * kSlots, p, task);
  Loader loader(p, task);

  gpu::admit_next_kernel();
  if (!p.has_constant_weights) gpu::await_last_kernel();
  if constexpr (Format::kScaled) prefetch_scales(p, task);
#pragma unroll 1
  for (int slot = 0; slot < kSlots; ++slot) loader.copy_next(ring[slot]);
  gpu::await_last_kernel();

  const auto* const x = reinterpret_cast<const Words*>(
      static_cast<const typename Format::Element*>(p.x.data) +
      (task.first_token + lesser(quad(), task.tokens - 1)) * p.x_pitch);
  int slot = 0, held = 0;
  for (int32_t row = task.first_row; row < task.end_row; row += kRows) {
    Sums sums = {};
#pragma unroll 1
    for (int32_t byte = first_byte(); byte < p.row_length; byte += byte_step()) {
      add_line<Format>(sums, ring[slot], x, p, task, row, byte);
      loader.copy_next(ring[slot]);
      slot = slot + 1 < kSlots ? slot + 1 : 0;
    }
    partials.put(sums, held);
    held += kRows;
    if (held < p.held_rows && row + kRows < task.end_row) continue;
    partials.write_results(row + kRows - held);
    held = 0;
  }
}

}  // namespace ft::skinny
