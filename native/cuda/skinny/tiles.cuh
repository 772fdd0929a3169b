// The kernel for up to 8 tokens a block. A tile of 16 rows is mma.sync's A, and the tokens are its
// B. The warps take turns along the rows, a line of 128 bytes at a time. A row's sum depends on no
// other row or token.
#pragma once

#include "cuda/skinny/norm.cuh"

namespace ft::skinny {

inline constexpr int kRows = 16;

// Where a lane's first line of a row starts for it, and how far apart its lines are.
FT_DEVICE int first_byte(const Task& task) {
  return task.place * kLineBytes + member() * sizeof(Words);
}
FT_DEVICE int byte_step(const Params& p) { return p.team_warps * kLineBytes; }

// Goes through a warp's lines, tile by tile, ahead of the products.
class Loader {
 public:
  FT_DEVICE Loader(const Params& p, const Task& task, const Slot* ring)
      : to_(own_address(ring)),
        weight_(task.product->weight),
        pitch_(uint32_t(task.product->pitch)),
        bytes_(p.row_length),
        byte_step_(byte_step(p)),
        byte_(first_byte(task)),
        row_(task.first_row),
        end_row_(task.end_row) {}

  // Past the weight's last row it repeats that, and past a row's end it gives 0.
  FT_DEVICE void copy_next(const Task& task, int slot) {
    if (row_ < end_row_) {
      portable::unrolled<2, 2>([&](int i, int half) {
        const uint32_t row = lesser(row_ + quad() + 8 * i, end_row_ - 1);
        const char* const from = weight_ + byte_ + uint64_t(row) * pitch_ + half * kHalfBytes;
        copy_chunk(to_, 2 * i + half, from, byte_ + half * kHalfBytes < bytes_);
      });
      to_ += (slot + 1 < kSlots ? 1 : 1 - kSlots) * int(sizeof(Slot));
      byte_ += byte_step_;
      if (byte_ >= bytes_) byte_ = first_byte(task), row_ += kRows;
    }
    mma::AsyncCopies::commit_copies();
  }

 private:
  uint32_t to_;
  const char* const weight_;
  const uint32_t pitch_;
  const int32_t bytes_, byte_step_;
  int32_t byte_, row_;
  const int32_t end_row_;
};

// Asks L2 for all of the block's scales and zeros.
FT_DEVICE void prefetch_scales(const Params& p, const Task& task) {
  const int64_t first = int64_t(task.first_row) * p.groups;
  const int count = (task.end_row - task.first_row) * p.groups;
  for (int i = (task.place * 32 + threadIdx.x % 32) * 32; i < count; i += p.team_warps * 32 * 32) {
    gpu::prefetch(task.product->scales + first + i);
    if (task.product->zeros) gpu::prefetch(task.product->zeros + first + i);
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
  uint32_t own_offset = 0;
  if constexpr (Format::kScaled) {
    const uint32_t half = uint32_t(byte) / kHalfBytes + member() / 2;
    const uint32_t row = lesser(first_row + quad() + member() % 2 * 8, task.end_row - 1);
    const uint64_t group = group_of(p, row, half);
    own_scale = task.product->scales[group];
    if constexpr (Format::kShifted) own_offset = Format::offset_of(task.product->zeros[group]);
  }

  mma::AsyncCopies::await_copies<kSlots - 1>();
  portable::unrolled<2>([&](int half) {
    if (half == 1 && !has_both) return;
    // There are no registers to spare for these any earlier.
    if (kUnits == 4 && half == 1) units[1] = tokens_at(byte + kHalfBytes);
    const Words chunks[] = {slot[0][half][threadIdx.x % 32], slot[1][half][threadIdx.x % 32]};
    uint32_t offsets[2] = {};
    if constexpr (Format::kShifted)
      portable::unrolled<2>(
          [&](int i) { offsets[i] = __shfl_sync(~0u, own_offset, 2 * half + i, 4); });
    Sums unscaled = {};
    auto& to = Format::kScaled ? unscaled : sums;
    portable::unrolled<kUnits>([&](int unit) {
      add_unit<typename Format::Element>(to, Format::unit(chunks[0], unit, offsets[0]),
                                         Format::unit(chunks[1], unit, offsets[1]),
                                         Format::arranged(units[half][unit]));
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

  FT_DEVICE void put(const Sums& sums, float gain, int row) const {
    portable::unrolled<2, 2>([&](int i, int j) {
      const int token = 2 * member() + j;
      if (token < task_.tokens)
        at(threadIdx.x / 32, token, row + quad() + 8 * i) = sums[i][j] * gain;
    });
  }

  // Adds up the warps, in their order.
  template <class T>
  FT_DEVICE void write_results(const Params& p, int32_t first_row) const {
    const int rows = lesser(rows_, task_.end_row - first_row);
    __syncthreads();
    for (int i = threadIdx.x; i < rows * task_.tokens; i += blockDim.x) {
      const int token = i / rows, row = i % rows;
      task_.write<T>(p, token, first_row + row, [&](int team) {
        float sum = 0.f;
#pragma unroll 4
        for (int place = 0; place < p.team_warps; ++place)
          sum += at(team * p.team_warps + place, token, row);
        return sum;
      });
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
    multiply_tiles(const FT_GRID_CONSTANT Params p) {
  extern __shared__ __align__(128) uint4 memory[];
  Slot* const ring = reinterpret_cast<Slot*>(memory) + threadIdx.x / 32 * kSlots;
  const Task task(p);
  const Partials partials(reinterpret_cast<Slot*>(memory) + blockDim.x / 32 * kSlots, p, task);
  Loader loader(p, task, ring);

  gpu::admit_next_kernel();
  if (!p.has_constant_weights) gpu::await_last_kernel();
  if constexpr (Format::kScaled) prefetch_scales(p, task);
#pragma unroll 1
  for (int slot = 0; slot < kSlots; ++slot) loader.copy_next(task, slot);
  gpu::await_last_kernel();

  using T = typename Format::Element;
  const auto* const x = reinterpret_cast<const Words*>(
      tokens_of<T>(p, memory) + (task.first_token + lesser(quad(), task.tokens - 1)) * p.x_pitch);
  int slot = 0, held = 0;
  for (int32_t row = task.first_row; row < task.end_row; row += kRows) {
    Sums sums = {};
#pragma unroll 1
    for (int32_t byte = first_byte(task); byte < p.row_length; byte += byte_step(p)) {
      add_line<Format>(sums, ring[slot], x, p, task, row, byte);
      loader.copy_next(task, slot);
      slot = slot + 1 < kSlots ? slot + 1 : 0;
    }
    partials.put(sums, Format::kGain, held);
    held += kRows;
    if (held < p.held_rows && row + kRows < task.end_row) continue;
    partials.write_results<T>(p, row + kRows - held);
    held = 0;
  }
}

}  // namespace ft::skinny
