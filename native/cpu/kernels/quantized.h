// Products with quantised weights. Each output is a dot product along k, whose codes become floats
// in registers, so the weights are read once at their stored size.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {
namespace quantized {

// The columns of one step, which make two vectors.
inline constexpr int kStep = 2 * kLanes;
// A patch of sums fills half of the registers.
inline constexpr int kRows = kRegisters / 8, kTokens = 4;
inline constexpr int64_t kBlockRows = 32, kBlockTokens = 64;

struct Step {
  Floats first, second;
};

FT_INLINE Words load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu8_epi32(kAllLanes, _mm_loadu_si128((const __m128i*)from)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

// Each of the three below reads one group of one row, a step at a time.

// A step gives the even columns and then the odd ones, as they lie in the bytes' two halves.
class Int4Group {
 public:
  Int4Group() = default;
  Int4Group(const QuantizedWeight& weight, int64_t row, int64_t place)
      : bytes_(static_cast<const uint8_t*>(weight.codes.data) + row * weight.k / 2),
        zero_(weight.zeros[place] & 15),
        scale_(weight.scales[place]) {}

  FT_INLINE Step at(int64_t column) const {
    const Words codes = load_bytes(bytes_ + uint64_t(column) / 2);
#if defined(__AVX512F__)  // One register holds all 16 values, and an index is its lowest four bits.
    const Floats table = values(lane_numbers());
    return {_mm512_maskz_permutexvar_ps(kAllLanes, __m512i(codes), table),
            _mm512_maskz_permutexvar_ps(kAllLanes, __m512i(codes >> 4), table)};
#else
    return {values(Ints(codes & 15)), values(Ints(codes >> 4))};
#endif
  }

 private:
  FT_INLINE Floats values(Ints codes) const {
    return __builtin_convertvector(codes - zero_, Floats) * scale_;
  }

  const uint8_t* bytes_;
  int32_t zero_;
  float scale_;
};

class Float8Group {
 public:
  Float8Group() = default;
  Float8Group(const QuantizedWeight& weight, int64_t row, int64_t place)
      : bytes_(static_cast<const uint8_t*>(weight.codes.data) + row * weight.k),
        scale_(weight.scales[place]) {}

  FT_INLINE Step at(int64_t column) const {
    // A code's bits, one place down in a float16, make a 256th of its value.
    using Bytes = int8_t __attribute__((vector_size(kStep)));
    using Halves = uint16_t __attribute__((vector_size(2 * kStep)));
    Bytes codes;
    __builtin_memcpy(&codes, bytes_ + column, sizeof(codes));
    Halves halves = __builtin_convertvector(codes, Halves) << 7 & 0xBF80;
    halves |= (halves + 0x80) & 0x4000;  // Only NaN's code carries into the exponent's top bit.
    const Float16* widened = reinterpret_cast<const Float16*>(&halves);
    return {load(widened) * 256.f * scale_, load(widened + kLanes) * 256.f * scale_};
  }

 private:
  const uint8_t* bytes_;
  float scale_;
};

// For groups that are not whole steps. It takes a whole row as one group.
struct AnyRow {
  const QuantizedWeight* weight;
  int64_t row;

  AnyRow() = default;
  AnyRow(const QuantizedWeight& weight, int64_t row, int64_t) : weight(&weight), row(row) {}

  Step at(int64_t column) const {
    float values[kStep] = {};
    for (int i = 0; i < kStep && column + i < weight->k; ++i)
      values[i] = weight->at(row, column + i);
    return {load(values), load(values + kLanes)};
  }
};

// Writes `sums`, [kCount, kBlockRows], for the rows from `first` on. The last row stands in for any
// that lie past it.
template <class Group, int kCount>
void multiply_patch(const QuantizedWeight& weight, int64_t first, Tile<float> x, float* sums) {
  const int64_t span = std::is_same_v<Group, AnyRow> ? weight.k : weight.group;
  const int64_t groups = weight.groups();
  Floats totals[kRows][kCount] = {};
  for (int64_t start = 0, group = 0; start < weight.k; start += span, ++group) {
    Group parts[kRows];
    FT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = lesser(first + r, weight.n - 1);
      parts[r] = Group(weight, row, row * groups + group);
    }
    const int64_t end = lesser(start + span, weight.k);
    for (int64_t column = start; column < end; column += kStep) {
      FT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Step step = parts[r].at(column);
        FT_UNROLL
        for (int t = 0; t < kCount; ++t) {
          totals[r][t] += step.first * load(x[t] + column);
          totals[r][t] += step.second * load(x[t] + column + kLanes);
        }
      }
    }
  }
  FT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FT_UNROLL
    for (int t = 0; t < kCount; ++t)
      sums[t * kBlockRows + r] = fold_lanes(totals[r][t], [](Floats a, Floats b) { return a + b; });
  }
}

template <int... kLane>
FT_INLINE void separate_evens(float* step, std::integer_sequence<int, kLane...>) {
  const Floats first = load(step), second = load(step + kLanes);
  store(step, shuffle<2 * kLane...>(first, second));
  store(step + kLanes, shuffle<2 * kLane + 1 ...>(first, second));
}

template <class Group>
void multiply(Context& context, const QuantizedMatmul& kernel) {
  const int64_t width = round_up(kernel.k, kStep);
  const Scratch<float> staged(context, kernel.m * width);
  const Tile<float> x{staged.get(), width};
  Team(context, kernel.m, width / 2).for_each([&](int64_t token, int) {
    read_block(x.from(token, 0), {advance(kernel.x, token * kernel.k), 0, 1}, 1, kernel.k);
    fill(x[token] + kernel.k, width - kernel.k, 0.f);
    if constexpr (std::is_same_v<Group, Int4Group>)
      for (int64_t i = 0; i < width; i += kStep) separate_evens(x[token] + i, LaneIndices{});
  });

  static constexpr decltype(&multiply_patch<Group, 1>) kPatches[kTokens] = {
      multiply_patch<Group, 1>, multiply_patch<Group, 2>, multiply_patch<Group, 3>,
      multiply_patch<Group, 4>};
  const int64_t row_blocks = ceil_div(kernel.n, kBlockRows);
  const int64_t cycles = kBlockRows * width * (lesser(kernel.m, kBlockTokens) + 2) / kStep;
  const Team team(context, row_blocks * ceil_div(kernel.m, kBlockTokens), cycles);
  team.for_each([&](int64_t block, int) {
    const int64_t row = block % row_blocks * kBlockRows, rows = lesser(kBlockRows, kernel.n - row);
    const int64_t first = block / row_blocks * kBlockTokens;
    float sums[kTokens * kBlockRows], spare[kBlockRows];
    const float* bias = kernel.bias.data ? stage(kernel.bias, row, rows, spare) : nullptr;
    for (int64_t token = first; token < lesser(first + kBlockTokens, kernel.m); token += kTokens) {
      const int64_t count = lesser<int64_t>(kTokens, kernel.m - token);
      for (int64_t r = 0; r < rows; r += kRows)
        kPatches[count - 1](kernel, row + r, x.from(token, 0), sums + r);
      for (int64_t t = 0; t < count; ++t) {
        float* const line = sums + t * kBlockRows;
        for (int64_t r = 0; bias && r < rows; ++r) line[r] += bias[r];
        commit(kernel.out, (token + t) * kernel.n + row, rows, line);
      }
    }
  });
}

}  // namespace quantized

inline void run(Context& context, const QuantizedMatmul& kernel) {
  using namespace quantized;
  if (kernel.m == 0 || kernel.n == 0) return;
  if (kernel.k % kStep != 0 || kernel.group % kStep != 0) return multiply<AnyRow>(context, kernel);
  kernel.zeros ? multiply<Int4Group>(context, kernel) : multiply<Float8Group>(context, kernel);
}

inline void run(Context& context, const Dequantize& kernel) {
  const Team team(context, kernel.n, 8 * kernel.k);
  const Scratch<float> scratch(context, kernel.k, team.size());
  team.for_each([&](int64_t row, int member) {
    float* const line = destination(kernel.out, row * kernel.k, scratch.get(member));
    for (int64_t column = 0; column < kernel.k; ++column) line[column] = kernel.at(row, column);
    commit(kernel.out, row * kernel.k, kernel.k, line);
  });
}

}  // namespace ft::cpu::FT_ISA
