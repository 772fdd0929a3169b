// Products of a few tokens with quantised weights, which wait on reading the codes. A warp takes a
// few rows of the weight end to end, and its lanes turn the codes into floats in registers.
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

// A warp's rows share its loads of x, and have that many loads of codes in flight.
constexpr int kRows = 4, kWarps = 2;
// The columns that a lane takes at once, where the sizes and addresses allow.
constexpr int kChunk = 32;

// More tokens than this are faster on the tensor cores, through a copy of the weight in their
// dtype.
constexpr int kMaxTokens = 12;

// Both formats give eight columns, without their scale, from their `Codes`.
struct Int4 {
  using Codes = uint32_t;

  static FT_DEVICE Pack<float, 8> values(Codes codes, float zero) {
    Pack<float, 8> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // In a float of this size, the code's bits count as units where they lie. They replace the
      // zero's, which takes one instruction.
      const int place = i % 4 * 4;
      const uint32_t mask = 15u << place, own = i < 4 ? codes : codes >> 16;
      const float base = float(1 << (23 - place)) + zero;
      result[i] = bit_cast<float>((own & mask) | (bit_cast<uint32_t>(base) & ~mask)) - base;
    }
    return result;
  }
};

struct E4m3 {
  using Codes = Pack<uint32_t, 2>;

  static FT_DEVICE Pack<float, 8> values(Codes codes, float) {
    Pack<float, 8> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // A code's bits, four places down in a float, make its value over 2^120.
      const uint32_t spread = uint32_t(int32_t(codes[i / 4] << (24 - i % 4 * 8)) >> 4);
      result[i] = bit_cast<float>(spread & 0x87F00000u) * 0x1p120f;
    }
    // Only NaN's code carries into its byte's top bit. One NaN is enough for a sum.
    const auto carries = [](uint32_t word) { return (word & 0x7F7F7F7Fu) + 0x01010101u; };
    if ((carries(codes[0]) | carries(codes[1])) & 0x80808080u) result[0] = bit_cast<float>(~0u);
    return result;
  }
};

template <class Format, class X, int kTokens>
__global__ void __launch_bounds__(kWarps* kWarpSize) multiply_chunks(const QuantizedMatmul kernel) {
  using Chunk = Pack<typename Format::Codes, kChunk / 8>;
  const int lane = threadIdx.x % kWarpSize, chunks = int(kernel.k / kChunk);
  const int per_group = int(kernel.group / kChunk), groups = (chunks + per_group - 1) / per_group;
  const int64_t warp = thread_index() / kWarpSize, passes = ceil_div(kernel.m, kTokens);
  const int64_t first_row = (kTokens == 1 ? warp : warp / passes) * kRows;
  const int64_t first_token = kTokens == 1 ? 0 : warp % passes * kTokens;

  // The last row and the last token stand in for any that lie past them.
  float sums[kRows][kTokens] = {};
  // On AMD's chips, two chunks of several tokens would spill.
  constexpr int kUnrolled = kWarpSize == 64 && kTokens > 1 ? 1 : 2;
#pragma unroll kUnrolled
  for (int chunk = lane; chunk < chunks; chunk += kWarpSize) {
    Chunk codes[kRows];
    float scales[kRows], zeros[kRows], parts[kRows][kTokens] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = lesser(first_row + r, kernel.n - 1);
      const int64_t place = row * groups + chunk / per_group;
      codes[r] = static_cast<const Chunk*>(kernel.codes.data)[row * chunks + chunk];
      scales[r] = kernel.scales[place];
      zeros[r] = kIsSame<Format, Int4> ? kernel.zeros[place] : 0;
    }
#pragma unroll
    for (int unit = 0; unit < kChunk / 8; ++unit) {
      Pack<X, 8> x[kTokens];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const int64_t at = lesser(first_token + t, kernel.m - 1) * chunks + chunk;
        x[t] = static_cast<const Pack<X, 8>*>(kernel.x.data)[at * (kChunk / 8) + unit];
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Pack<float, 8> values = Format::values(codes[r][unit], zeros[r]);
#pragma unroll
        for (int i = 0; i < 8 * kTokens; ++i)
          parts[r][i / 8] = fmaf(values[i % 8], float(x[i / 8][i % 8]), parts[r][i / 8]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows * kTokens; ++i) {
      const int r = i / kTokens, t = i % kTokens;
      sums[r][t] = fmaf(parts[r][t], scales[r], sums[r][t]);
    }
  }

  float own = 0;
#pragma unroll
  for (int i = 0; i < kRows * kTokens; ++i) {
    const float sum = team_sum<kWarpSize>(sums[i % kRows][i / kRows]);
    if (lane == i) own = sum;
  }
  const int64_t row = first_row + lane % kRows, token = first_token + lane / kRows;
  if (lane < kRows * kTokens && row < kernel.n && token < kernel.m)
    store_one(kernel.out, token * kernel.n + row, own + load_or<1>(kernel.bias, row, 0.f)[0]);
}

// For any sizes and addresses: a warp for each output.
__global__ void __launch_bounds__(kThreads) multiply_elements(const QuantizedMatmul kernel) {
  const int64_t output = thread_index() / kWarpSize, row = output % kernel.n;
  if (output >= kernel.m * kernel.n) return;
  float sum = 0;
  for (int64_t column = threadIdx.x % kWarpSize; column < kernel.k; column += kWarpSize)
    sum += kernel.at(row, column) * load(kernel.x, output / kernel.n * kernel.k + column)[0];
  sum = team_sum<kWarpSize>(sum) + load_or<1>(kernel.bias, row, 0.f)[0];
  if (threadIdx.x % kWarpSize == 0) store_one(kernel.out, output, sum);
}

// A block takes a part of one row, and a thread eight of its columns.
__global__ void __launch_bounds__(kThreads) dequantize(const Dequantize kernel, uint32_t parts) {
  const int64_t row = blockIdx.x / parts;
  const uint32_t column = (blockIdx.x % parts * kThreads + threadIdx.x) * 8;
  if (column >= kernel.k) return;
  const uint32_t group = uint32_t(kernel.group), groups = (uint32_t(kernel.k) + group - 1) / group;
  const int64_t index = row * kernel.k + column, place = row * groups + column / group;
  Pack<float, 8> values;
  if (kernel.zeros) {
    values =
        Int4::values(static_cast<uint32_t*>(kernel.codes.data)[index / 8], kernel.zeros[place]);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = from_float8(static_cast<const Float8*>(kernel.codes.data)[index + i]);
  }
  for (float& value : values.values) value *= kernel.scales[place];
  if (is_wide(8, kernel.out.data)) return store(kernel.out, index, values);
#pragma unroll
  for (int i = 0; i < 8; ++i) store_one(kernel.out, index + i, values[i]);
}

template <class Format, class X>
void launch_chunks(const Context& context, const QuantizedMatmul& kernel) {
  const bool is_single = kernel.m == 1;
  const int64_t warps = ceil_div(kernel.n, kRows) * ceil_div(kernel.m, is_single ? 1 : 4);
  launch(context, is_single ? multiply_chunks<Format, X, 1> : multiply_chunks<Format, X, 4>,
         {ceil_div(warps, kWarps), kWarps * kWarpSize}, kernel);
}

template <class Format>
void launch_format(const Context& context, const QuantizedMatmul& kernel) {
  if (kernel.x.dtype == DType::Float16) return launch_chunks<Format, Float16>(context, kernel);
  if (kernel.x.dtype == DType::BFloat16) return launch_chunks<Format, BFloat16>(context, kernel);
  launch_chunks<Format, float>(context, kernel);
}

void multiply_copy(const Context& context, const QuantizedMatmul& kernel) {
  const int64_t m = kernel.m, n = kernel.n, k = kernel.k;
  const Array copy{context.scratch.take<char>(n * k * size_of(kernel.x.dtype)), kernel.x.dtype};
  run(context, Dequantize{kernel, copy});
  run(context,
      Matmul{{kernel.x, {0, k, 1}}, {copy, {0, 1, k}}, kernel.bias, kernel.out, 1, m, n, k});
}

}  // namespace

void run(const Context& context, const QuantizedMatmul& kernel) {
  if (kernel.m > kMaxTokens || context.batch_invariant) return multiply_copy(context, kernel);
  if (kernel.k % kChunk != 0 || kernel.group % kChunk != 0 ||
      !is_wide(kernel.k, kernel.codes.data, kernel.x.data)) {
    launch(context, multiply_elements, thread_for_each(kernel.m * kernel.n * kWarpSize), kernel);
  } else {
    kernel.zeros ? launch_format<Int4>(context, kernel) : launch_format<E4m3>(context, kernel);
  }
}

void run(const Context& context, const Dequantize& kernel) {
  const int64_t parts = ceil_div(kernel.k, 8 * kThreads);
  launch(context, dequantize, {kernel.n * parts, kThreads}, kernel, uint32_t(parts));
}

}  // namespace ft::gpu
