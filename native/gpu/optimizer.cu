// Kernels over all of a model's tensors at once, a batch of tensors to a launch.
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

// The elements that one block takes. With one stream it needs more, to outweigh its start and end.
template <class Tensor>
constexpr int kChunkOf = (kIsSame<Tensor, Flat> ? 8 : 2) * kThreads * kWide;
constexpr int kMerged = 16 * kThreads;

FT_INLINE int64_t count_of(const Flat& tensor) { return tensor.count; }
FT_INLINE int64_t count_of(const AdamTensor& tensor) { return tensor.weight.count; }

// Passed by value, so a graph holds it and nothing is uploaded.
template <class Tensor>
struct Batch {
  static constexpr int kChunk = kChunkOf<Tensor>;
  static constexpr int kCapacity =
      3840 / (sizeof(Tensor) + sizeof(int32_t));  // Parameters may take 4 KB.
  Tensor tensors[kCapacity];
  int32_t first_block[kCapacity + 1];
  int32_t size;

  FT_INLINE int32_t blocks() const { return first_block[size]; }

  // This block's tensor.
  FT_DEVICE int find() const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_block[middle] <= int(blockIdx.x) ? low : high) = middle;
    }
    return low;
  }

  // Calls visit(width, index) for each of this thread's packs of that tensor.
  template <class Visitor>
  FT_DEVICE void each(int slot, bool wide, Visitor visit) const {
    const int64_t begin = int64_t(blockIdx.x - first_block[slot]) * kChunk;
    const int64_t end = lesser(begin + kChunk, count_of(tensors[slot]));
    if (wide) {
#pragma unroll(kChunk / (2 * kThreads * kWide))
      for (int64_t index = begin + threadIdx.x * kWide; index < end; index += kThreads * kWide)
        visit(Int<kWide>{}, index);
    } else {
      for (int64_t index = begin + threadIdx.x; index < end; index += kThreads)
        visit(Int<1>{}, index);
    }
  }
};

template <class Tensor>
std::vector<Batch<Tensor>> batches_of(const std::vector<Tensor>& tensors) {
  std::vector<Batch<Tensor>> batches;
  for (const Tensor& tensor : tensors) {
    if (batches.empty() || batches.back().size == Batch<Tensor>::kCapacity) batches.emplace_back();
    Batch<Tensor>& batch = batches.back();
    batch.tensors[batch.size] = tensor;
    batch.first_block[batch.size + 1] =
        batch.blocks() + int32_t(ceil_div(count_of(tensor), kChunkOf<Tensor>));
    ++batch.size;
  }
  return batches;
}

__global__ void __launch_bounds__(kThreads)
    sum_squares(const FT_GRID_CONSTANT Batch<Flat> batch, float* partial) {
  const int slot = batch.find();
  const Flat& x = batch.tensors[slot];
  float sum = Squares::kStart;
  with_element_like<float>(x.dtype, [&](auto element) {
    using Stored = decltype(element);
    sum = Squares::over([&](auto visit) {
      batch.each(slot, is_wide(x.count, x.data), [&](auto width, int64_t index) {
        const auto pack = *reinterpret_cast<const Pack<Stored, decltype(width)::value>*>(
            static_cast<const Stored*>(x.data) + index);
        for (const Stored value : pack.values) visit(float(value));
      });
    });
  });
  sum = team_squares<kThreads>(sum);
  if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}

// Each block merges kMerged of the partial sums into one. A single block gives the result.
__global__ void __launch_bounds__(kThreads)
    merge_squares(const float* partial, int64_t count, float* out, bool root) {
  float sum = Squares::kStart;
#pragma unroll
  for (int step = 0; step < kMerged; step += kThreads) {
    const int64_t index = int64_t(blockIdx.x) * kMerged + step + threadIdx.x;
    sum = Squares::of(sum, index < count ? partial[index] : Squares::kStart);
  }
  sum = team_squares<kThreads>(sum);
  if (threadIdx.x > 0) return;
  out[blockIdx.x] = gridDim.x > 1 ? sum : root ? Squares::root(sum) : Squares::total(sum);
}

template <int kWidth>
FT_DEVICE Pack<float, kWidth> rounded_to(DType dtype, Pack<float, kWidth> pack) {
  with_element_like<float>(dtype, [&](auto element) {
    pack = values::converted<float>(values::rounded<decltype(element)>(pack));
  });
  return pack;
}

template <int kWidth>
FT_DEVICE Pack<float, kWidth> scaled(Pack<float, kWidth> pack, float factor) {
  for (float& value : pack.values) value = __fmul_rn(value, factor);
  return pack;
}

__global__ void __launch_bounds__(kThreads)
    scale_all(const FT_GRID_CONSTANT Batch<Flat> batch, const float* factor_address) {
  const float factor = *factor_address;
  if (factor == 1.f) return;  // Most steps clip nothing.
  const int slot = batch.find();
  const Flat& x = batch.tensors[slot];
  batch.each(slot, is_wide(x.count, x.data), [&](auto width, int64_t index) {
    store(x, index, scaled(load<decltype(width)::value>(x, index), factor));
  });
}

__global__ void count_steps(const FT_GRID_CONSTANT Batch<AdamTensor> batch, const bool* skip) {
  if (!(skip && *skip)) *batch.tensors[threadIdx.x].step += 1;
}

__global__ void __launch_bounds__(kThreads)
    adam(const FT_GRID_CONSTANT Batch<AdamTensor> batch, AdamSettings settings, const float* rate,
         const bool* skip, const float* grad_scale) {
  if (skip && *skip) return;
  const float factor = grad_scale ? *grad_scale : 1.f;
  const int slot = batch.find();
  const AdamTensor& t = batch.tensors[slot];
  const Array means{t.mean, DType::Float32}, squares{t.square, DType::Float32},
      masters{t.master, DType::Float32};
  const AdamUpdate update(settings, *rate, *t.step);
  const bool wide =
      is_wide(t.weight.count, t.weight.data, t.grad.data, t.mean, t.square, t.master, t.copy.data);
  batch.each(slot, wide, [&](auto width, int64_t index) {
    constexpr int kWidth = decltype(width)::value;
    auto mean = load<kWidth>(means, index), square = load<kWidth>(squares, index);
    // Most weights are float32, and this load of them waits for no test of a dtype.
    const bool is_float = t.weight.dtype == DType::Float32;
    auto weight =
        load_or<kWidth>({is_float ? t.weight.data : t.master, DType::Float32}, index, 0.f);
    auto grad = load<kWidth>(t.grad, index);
    if (!is_float) {
      const auto stored = load<kWidth>(t.weight, index),
                 expected = rounded_to(t.weight.dtype, weight);
      for (int i = 0; i < kWidth; ++i)
        weight[i] = t.master && expected[i] == stored[i] ? weight[i] : stored[i];
    }
    if (factor != 1.f) grad = rounded_to(t.weight.dtype, scaled(grad, factor));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) update(weight[i], grad[i], mean[i], square[i]);
    store(t.weight, index, weight);
    store(means, index, mean);
    store(squares, index, square);
    if (t.master) store(masters, index, weight);
    if (t.copy.data) store(t.copy, index, weight);
  });
}

}  // namespace

void run(const Context& context, const SumSquares& kernel) {
  const auto batches = batches_of(kernel.tensors);
  int64_t blocks = 0;
  for (const auto& batch : batches) blocks += batch.blocks();
  float* partial = context.scratch.take<float>(blocks);
  float* next = partial;
  for (const auto& batch : batches) {
    launch(context, sum_squares, {batch.blocks(), kThreads}, batch, next);
    next += batch.blocks();
  }
  while (blocks > kMerged) {
    const int64_t fewer = ceil_div<int64_t>(blocks, kMerged);
    float* const merged = context.scratch.take<float>(fewer);
    launch(context, merge_squares, {fewer, kThreads}, partial, blocks, merged, kernel.root);
    partial = merged, blocks = fewer;
  }
  launch(context, merge_squares, {1, kThreads}, partial, blocks, kernel.out, kernel.root);
}

void run(const Context& context, const ScaleAll& kernel) {
  for (const auto& batch : batches_of(kernel.tensors))
    launch(context, scale_all, {batch.blocks(), kThreads}, batch, kernel.factor);
}

void run(const Context& context, const Adam& kernel) {
  for (const auto& batch : batches_of(kernel.tensors)) {
    launch(context, count_steps, {1, batch.size}, batch, kernel.skip);
    launch(context, adam, {batch.blocks(), kThreads}, batch, kernel.settings, kernel.rate,
           kernel.skip, kernel.grad_scale);
  }
}

}  // namespace ft::gpu
