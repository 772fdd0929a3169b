// Rounding a matrix to float8 along its rows and its columns in one pass, and products of such.
#include "gpu/blas.h"
#include "gpu/elements.cuh"
#include "gpu/float8.cuh"

namespace ft::gpu {
namespace {

// A block takes a square tile, and a thread a square patch of that.
constexpr int kTile = Float8Blocks::kSize, kPatches = kTile / kWide;
static_assert(kPatches * kPatches == kThreads && 2 * kTile == kThreads,
              "a thread for each patch, and for each row and column");

enum Side { kRows, kColumns };

// Held as words, so that two 16-bit elements share a register.
template <class T>
struct Patch {
  using Row = Pack<T, kWide>;
  using Words = Pack<uint32_t, sizeof(Row) / 4>;
  Words rows[kWide];

  FT_DEVICE float at(int row, int column) const { return float(bit_cast<Row>(rows[row])[column]); }
};

// A warp's patches lie 4 high and 8 wide, so that it writes whole sectors of the transpose too.
struct Corner {
  int row = (threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4) * kWide;
  int column = (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * kWide;
};

template <class T, bool kIsWide>
FT_DEVICE void load_patch(Patch<T>& patch, const ToFloat8Blocks& p, int64_t row, int64_t column) {
  using Words = typename Patch<T>::Words;
#pragma unroll
  for (int i = 0; i < kWide; ++i) {
    if (row + i >= p.rows || column >= p.columns) continue;
    const T* const from = static_cast<const T*>(p.x.data) + (row + i) * p.columns + column;
    if constexpr (kIsWide) {
      patch.rows[i] = *reinterpret_cast<const Words*>(from);
    } else {
      Pack<T, kWide> elements{};
#pragma unroll
      for (int j = 0; j < kWide; ++j)
        if (column + j < p.columns) elements[j] = from[j];
      patch.rows[i] = bit_cast<Words>(elements);
    }
  }
}

template <Side kSide, class T>
FT_DEVICE float along(const Patch<T>& patch, int line, int place) {
  return kSide == kRows ? patch.at(line, place) : patch.at(place, line);
}

template <Side kSide, class T>
FT_DEVICE Pack<uint32_t, kWide> peaks_of(const Patch<T>& patch) {
  Pack<uint32_t, kWide> peaks{};
#pragma unroll
  for (int i = 0; i < kWide * kWide; ++i) {
    const int line = i / kWide;
    peaks[line] = greater(peaks[line], magnitude_of(along<kSide>(patch, line, i % kWide)));
  }
  return peaks;
}

template <Side kSide, class T>
FT_DEVICE void store_codes(const Float8Blocks& to, int64_t first_line, int64_t place,
                           const Patch<T>& patch, const float* factors) {
  if (!to.codes || first_line >= to.lines || place >= to.length) return;
#pragma unroll
  for (int line = 0; line < kWide; ++line) {
    const auto scaled = [&](int i) { return along<kSide>(patch, line, i) * factors[line]; };
    *reinterpret_cast<Pack<uint32_t, 2>*>(&to.code(first_line + line, place)) = {
        pack_float8(scaled(0), scaled(1), scaled(2), scaled(3)),
        pack_float8(scaled(4), scaled(5), scaled(6), scaled(7))};
  }
}

template <class T, bool kIsWide>
__global__ void __launch_bounds__(kThreads)
    round_tiles(const FT_GRID_CONSTANT ToFloat8Blocks p, uint32_t tiles_across) {
  __shared__ Pack<uint32_t, kWide> peaks[2][kPatches][kPatches];
  __shared__ float factors[2][kTile];
  const int64_t top = int64_t(blockIdx.x / tiles_across) * kTile;
  const int64_t left = int64_t(blockIdx.x % tiles_across) * kTile;
  const auto [row, column] = Corner{};
  Patch<T> patch = {};
  load_patch<T, kIsWide>(patch, p, top + row, left + column);
  peaks[kRows][column / kWide][row / kWide] = peaks_of<kRows>(patch);
  peaks[kColumns][row / kWide][column / kWide] = peaks_of<kColumns>(patch);
  __syncthreads();

  const int side = threadIdx.x / kTile, line = threadIdx.x % kTile;
  uint32_t peak = 0;
  for (const auto& part : peaks[side]) peak = greater(peak, part[line / kWide][line % kWide]);
  const Float8Blocks& own = side == kRows ? p.by_row : p.by_column;
  if (p.by_row.has_squares || p.by_column.has_squares) {
    const float of_tile = across_team<kThreads>(bit_cast<float>(peak), [](float a, float b) {
      return bit_cast<float>(greater(bit_cast<uint32_t>(a), bit_cast<uint32_t>(b)));
    });
    if (own.has_squares) peak = bit_cast<uint32_t>(of_tile);
  }
  const float scale = float8_scale(peak);
  factors[side][line] = 1 / scale;
  const int64_t own_line = (side == kRows ? top : left) + line;
  if (own.codes && own_line < own.lines && (line == 0 || !own.has_squares))
    own.set_scale(own_line, side == kRows ? left : top, scale);
  __syncthreads();

  store_codes<kRows>(p.by_row, top + row, left + column, patch, factors[kRows] + row);
  store_codes<kColumns>(p.by_column, left + column, top + row, patch, factors[kColumns] + column);
}

template <class T>
void launch_rounding(const Context& context, const ToFloat8Blocks& p) {
  const int64_t across = ceil_div(p.columns, kTile);
  launch(context, is_wide(p.columns, p.x.data) ? round_tiles<T, true> : round_tiles<T, false>,
         {ceil_div(p.rows, kTile) * across, kThreads}, p, uint32_t(across));
}

__global__ void __launch_bounds__(kThreads) widen(const Float8Blocks from, const Array to) {
  const int64_t index = thread_index() * kWide, line = index / from.length;
  if (line >= from.lines) return;
  const float scale = from.scale(line, index % from.length);
  Pack<float, kWide> values;
#pragma unroll
  for (int i = 0; i < kWide; ++i) values[i] = from_float8(from.codes[index + i]) * scale;
  store(to, index, values);
}

Array widened(const Context& context, const Float8Blocks& from) {
  const int64_t count = from.lines * from.length;
  const Array to{context.scratch.take<BFloat16>(count), DType::BFloat16};
  launch(context, widen, thread_for_each(count / kWide), from, to);
  return to;
}

FusedMatmul product_of(const Float8Matmul& p, const Array& a, const Array& b) {
  const int64_t k = p.a.length;
  return {{{a, {0, k, 1}}, {b, {0, 1, k}}, p.bias, p.out, 1, p.m, p.n, k}, Activation::None, {}};
}

}  // namespace

void run(const Context& context, const ToFloat8Blocks& p) {
  require(is_wide(0, p.by_row.codes, p.by_column.codes), "aligned codes");
  if (p.x.dtype == DType::Float16) return launch_rounding<Float16>(context, p);
  if (p.x.dtype == DType::BFloat16) return launch_rounding<BFloat16>(context, p);
  launch_rounding<float>(context, p);
}

// Only on Hopper does the library take these scales. Other chips multiply the same numbers in
// bfloat16.
void run(const Context& context, const Float8Matmul& p) {
  const auto &a = p.a, &b = p.b;
  const bool is_hopper = kWarpSize == 32 && context.capability == 90;
  if (!is_hopper || !is_wide(0, a.codes, a.scales, b.codes, b.scales, p.out.data))
    return context.blas->multiply(context, product_of(p, widened(context, a), widened(context, b)));

  FusedMatmul product = product_of(p, {a.codes, DType::Float8}, {b.codes, DType::Float8});
  product.a_scales = a.scales, product.b_scales = b.scales, product.a_has_squares = a.has_squares;
  if (p.m == a.lines && p.n == b.lines) return context.blas->multiply(context, product);

  // The library writes the padding's results too.
  product.m = a.lines, product.n = b.lines, product.bias = {};
  product.out = {context.scratch.take<float>(a.lines * b.lines), DType::Float32};
  context.blas->multiply(context, product);
  run(context, Pointwise{ScalarFunction::add,
                         false,
                         2,
                         {p.m, p.n},
                         {p.out, {p.n, 1}},
                         {{product.out, {b.lines, 1}}, {p.bias, {0, 1}}},
                         {}});
}

}  // namespace ft::gpu
