// Matrices in float8 blocks, and their products.
#include "gpu/blas.h"
#include "gpu/elements.cuh"
#include "gpu/float8_tiles.cuh"

namespace ft::gpu {
namespace {

template <class T, bool kIsWide>
__global__ void __launch_bounds__(tiles::kTileThreads)
    round_tiles(const FT_GRID_CONSTANT ToFloat8Blocks p, int64_t tiles_across) {
  admit_next_kernel();
  await_last_kernel();
  using Words = typename tiles::Patch<T>::Words;
  const tiles::Place place({p.rows, p.columns, tiles_across});
  tiles::Patch<T> patch;
#pragma unroll
  for (int i = 0; i < kWide; ++i) {
    if (!place.holds(i)) continue;
    const T* const from =
        static_cast<const T*>(p.x.data) + place.row(i) * p.columns + place.column();
    if constexpr (kIsWide) {
      patch.rows[i] = *reinterpret_cast<const Words*>(from);
    } else {
      Pack<T, kWide> elements{};
#pragma unroll
      for (int j = 0; j < kWide; ++j)
        if (place.column() + j < p.columns) elements[j] = from[j];
      patch.rows[i] = bit_cast<Words>(elements);
    }
  }
  place.round(patch, p.by_row, p.by_column);
}

template <class T>
void launch_rounding(const Context& context, const ToFloat8Blocks& p) {
  const int64_t across = ceil_div(p.columns, tiles::kTile);
  launch_early(context, is_wide(p.columns, p.x.data) ? round_tiles<T, true> : round_tiles<T, false>,
               {ceil_div(p.rows, tiles::kTile) * across, tiles::kTileThreads}, p, across);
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
