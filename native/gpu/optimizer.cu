// Kernels over all of a model's tensors at once, a batch of tensors to a launch.
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

constexpr int kChunk = 2 * kThreads * kWide;  // The elements that one block takes.

FT_INLINE int64_t count_of(const Flat& tensor) { return tensor.count; }
FT_INLINE int64_t count_of(const AdamTensor& tensor) { return tensor.weight.count; }

// Passed by value, so a graph holds it and nothing is uploaded.
template <class Tensor>
struct Batch {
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
        batch.blocks() + int32_t(ceil_div(count_of(tensor), kChunk));
    ++batch.size;
  }
  return batches;
}

__global__ void __launch_bounds__(kThreads)
    sum_squares(const FT_GRID_CONSTANT Batch<Flat> batch, float* partial) {
  const int slot = batch.find();
  const Flat& x = batch.tensors[slot];
  const float sum = team_squares<kThreads>(Squares::over([&](auto visit) {
    batch.each(slot, is_wide(x.count, x.data), [&](auto width, int64_t index) {
      const auto pack = load<decltype(width)::value>(x, index);
      for (const float value : pack.values) visit(value);
    });
  }));
  if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}

// Each block merges kChunk of the partial sums into one. A single block gives the result.
__global__ void __launch_bounds__(kThreads)
    merge_squares(const float* partial, int64_t count, float* out, bool root) {
  float sum = Squares::kStart;
#pragma unroll
  for (int step = 0; step < kChunk; step += kThreads) {
    const int64_t index = int64_t(blockIdx.x) * kChunk + step + threadIdx.x;
    sum = Squares::of(sum, index < count ? partial[index] : Squares::kStart);
  }
  sum = team_squares<kThreads>(sum);
  if (threadIdx.x > 0) return;
  out[blockIdx.x] = gridDim.x > 1 ? sum : root ? Squares::root(sum) : Squares::total(sum);
}

// Sets each element from `index` on to change(it, its lane, a value of its stored type). After
// `load`, nvcc would split a `store` to the same place into one for each element.
template <int kWidth, class Change>
FT_DEVICE void change_in_place(const Array& x, int64_t index, Change change) {
  with_element(x.dtype, [&](auto element) {
    using Stored = decltype(element);
    if constexpr (!kIsInteger<Stored>) {
      auto& place = *reinterpret_cast<Pack<Stored, kWidth>*>(static_cast<Stored*>(x.data) + index);
      Pack<Stored, kWidth> stored = place;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) stored[i] = Stored(change(float(stored[i]), i, element));
      place = stored;
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    scale_all(const FT_GRID_CONSTANT Batch<Flat> batch, const float* factor_address) {
  const float factor = *factor_address;
  if (factor == 1.f) return;  // Most steps clip nothing.
  const int slot = batch.find();
  const Flat& x = batch.tensors[slot];
  batch.each(slot, is_wide(x.count, x.data), [&](auto width, int64_t index) {
    change_in_place<decltype(width)::value>(x, index,
                                            [&](float value, int, auto) { return value * factor; });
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
    auto mean = load<kWidth>(means, index), square = load<kWidth>(squares, index),
         master = load_or<kWidth>(masters, index, 0.f);
    const auto grad = load<kWidth>(t.grad, index);
    change_in_place<kWidth>(t.weight, index, [&](float weight, int i, auto element) {
      if (!t.master || float(decltype(element)(master[i])) != weight) master[i] = weight;
      update(master[i], float(decltype(element)(__fmul_rn(grad[i], factor))), mean[i], square[i]);
      return master[i];
    });
    store(means, index, mean);
    store(squares, index, square);
    if (t.master) store(masters, index, master);
    if (t.copy.data) store(t.copy, index, master);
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
  while (blocks > kChunk) {
    const int64_t fewer = ceil_div<int64_t>(blocks, kChunk);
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
