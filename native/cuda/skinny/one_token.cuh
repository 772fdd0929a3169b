// The kernel for one token and a quantised weight. A code is so small that the other kernel would
// spend most of its time on fetching and arranging the token, eight times over for each tile.
//
// Here a warp keeps a strip of the token in registers, and goes down the same 512 bytes of its
// rows. Each quad has its own half line, as a row of mma.sync's A and as a column of its B, so the
// sums that count are on the diagonal.
#pragma once

#include "cuda/skinny/norm.cuh"

namespace ft::skinny {

// A step takes a row for each member of a quad.
inline constexpr int kStepRows = 4, kStripBytes = 8 * kHalfBytes;

struct StripParams : Params {
  int32_t strips;        // In a row.
  uint32_t strip_share;  // 2^16 / strips, rounded up.
  int32_t row_step;      // How many rows a team's warps take at once.
};

// A warp's strip, and its first rows.
struct Strip {
  int32_t index, first_row;

  FT_DEVICE Strip(const StripParams& p, const Task& task) {
    const int32_t turn = task.place * p.strip_share >> 16;
    index = task.place - turn * p.strips;
    first_row = task.first_row + turn * kStepRows;
  }

  // Of the lane's chunk in a row.
  FT_DEVICE uint32_t byte() const { return index * kStripBytes + threadIdx.x % 32 * sizeof(Words); }
};

// Loads return in order, so a lane's scale and zero go through the ring with its codes, as a fifth
// chunk. A copy takes an aligned word, so the zero lies `shift` bits into its own.
struct alignas(sizeof(Words)) Scaling {
  float scale;
  uint32_t zeros, shift;
};

inline constexpr uint32_t kStepBytes = sizeof(Slot) + 32 * sizeof(Scaling);

// The lane's ith chunk of the step in which its `own_address` is `own`.
template <class Chunk>
FT_DEVICE Chunk& chunk_at(uint32_t own, int i) {
  return *static_cast<Chunk*>(__cvta_shared_to_generic(own + i * 32 * sizeof(Words)));
}

// Copies the first `bytes` of a word.
FT_DEVICE void copy_word(uint32_t to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

// Goes down a warp's strip, ahead of the products. Past the block's last row, and past a row's end,
// it gives codes and scales of 0.
template <class Format>
class StripLoader {
 public:
  FT_DEVICE StripLoader(const StripParams& p, const Task& task, const Strip& strip)
      : p_(p), product_(*task.product) {
    rows_left_ = task.end_row - strip.first_row;
    is_inside_ = strip.byte() < p.row_length;
    codes_ = product_.weight + strip.first_row * product_.pitch + strip.byte();
    group_ = group_of(p, strip.first_row + member(), strip.byte() / kHalfBytes);
  }

  FT_DEVICE void copy_next(uint32_t to) {
    if (rows_left_ > 0) request(to);
    mma::AsyncCopies::commit_copies();
  }

 private:
  FT_DEVICE void request(uint32_t to) {
    const int32_t rows = is_inside_ ? rows_left_ : 0;
    const bool has_row = member() < rows;
    copy_word(to + sizeof(Slot), product_.scales + group_, has_row ? 4 : 0);
    if constexpr (Format::kShifted) {
      const uint8_t* const zero = product_.zeros + group_;
      const uint32_t place = reinterpret_cast<uintptr_t>(zero) % 4;
      copy_word(to + sizeof(Slot) + 4, zero - place, has_row ? place + 1 : 0);
      chunk_at<Scaling>(to, kStepRows).shift = 8 * place;
    }
    const uint32_t pitch = uint32_t(product_.pitch);
    portable::unrolled<kStepRows>([&](int i) { copy_chunk(to, i, codes_ + i * pitch, i < rows); });
    rows_left_ -= p_.row_step;
    codes_ += p_.row_step * pitch;
    group_ += p_.row_step * p_.groups;
  }

  const StripParams& p_;
  const gpu::SkinnyProducts::Product& product_;
  const char* codes_;
  int32_t rows_left_;
  uint32_t group_;
  bool is_inside_;
};

// Gives the sum of the member's row over the quad's half line.
template <class Format>
FT_DEVICE float multiply_step(uint32_t step, const Words (&x)[Format::kUnits]) {
  const Scaling scaling = chunk_at<Scaling>(step, kStepRows);
  const uint32_t offset = Format::kShifted ? Format::offset_of(scaling.zeros >> scaling.shift) : 0;
  float own = 0.f;
#pragma unroll 1  // Or ptxas unpacks both pairs at once, and spills.
  for (int pair = 0; pair < 2; ++pair) {
    const Words chunks[] = {chunk_at<Words>(step, 2 * pair), chunk_at<Words>(step, 2 * pair + 1)};
    uint32_t offsets[2] = {};
    if constexpr (Format::kShifted)
      portable::unrolled<2>([&](int i) { offsets[i] = __shfl_sync(~0u, offset, 2 * pair + i, 4); });
    float sums[2][2] = {};
    portable::unrolled<Format::kUnits>([&](int unit) {
      add_unit<typename Format::Element>(sums, Format::unit(chunks[0], unit, offsets[0]),
                                         Format::unit(chunks[1], unit, offsets[1]), x[unit]);
    });
    portable::unrolled<2>([&](int i) {
      const float diagonal = __shfl_sync(~0u, quad() % 2 ? sums[i][1] : sums[i][0], quad() / 2, 4);
      if (member() == 2 * pair + i) own = diagonal;
    });
  }
  return own * scaling.scale;
}

template <class Format>
__global__ void __launch_bounds__(kMostWarps * 32, kBlocksTogether)
    multiply_one_token(const FT_GRID_CONSTANT StripParams p) {
  extern __shared__ __align__(128) uint4 memory[];
  char* const rings = reinterpret_cast<char*>(memory);
  // [team, strip, row]
  float* const partials = reinterpret_cast<float*>(rings + blockDim.x / 32 * kSlots * kStepBytes);
  const Task task(p);
  const Strip strip(p, task);
  const uint32_t ring = own_address(rings + task.warp * kSlots * kStepBytes);
  StripLoader<Format> loader(p, task, strip);

  gpu::admit_next_kernel();
  if (!p.has_constant_weights) gpu::await_last_kernel();
  portable::unrolled<kSlots>([&](int i) { loader.copy_next(ring + i * kStepBytes); });
  gpu::await_last_kernel();

  Words x[Format::kUnits] = {};
  const auto* const token =
      reinterpret_cast<const Words*>(tokens_of<typename Format::Element>(p, memory)) +
      strip.byte() / sizeof(Words) * Format::kUnits;
  if (strip.byte() < p.row_length)
    portable::unrolled<Format::kUnits>([&](int unit) { x[unit] = Format::arranged(token[unit]); });

  float* partial = partials + (task.team * p.strips + strip.index) * p.block_rows +
                   strip.first_row - task.first_row + member();
  int slot = 0;
#pragma unroll 1
  for (int32_t row = strip.first_row; row < task.end_row; row += p.row_step) {
    mma::AsyncCopies::await_copies<kSlots - 1>();
    float sum = multiply_step<Format>(ring + slot * kStepBytes, x);
    loader.copy_next(ring + slot * kStepBytes);
    slot = slot + 1 < kSlots ? slot + 1 : 0;
    portable::unrolled<3>([&](int i) { sum += gpu::shuffle_xor(sum, 4 << i); });
    if (quad() == 0) *partial = sum;
    partial += p.row_step;
  }

  __syncthreads();
  for (int row = threadIdx.x; row < task.end_row - task.first_row; row += blockDim.x) {
    task.write<typename Format::Element>(p, 0, task.first_row + row, [&](int team) {
      float sum = 0.f;
#pragma unroll 4
      for (int i = 0; i < p.strips; ++i)
        sum += partials[(team * p.strips + i) * p.block_rows + row];
      return sum * Format::kGain;
    });
  }
}

}  // namespace ft::skinny
