#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

// Where element `index` of the iteration lies in the output and in each input.
template <int kInputs>
FT_DEVICE void locate(const Pointwise& kernel, int64_t index, int64_t (&offsets)[1 + kInputs]) {
#pragma unroll 1
  for (int dim = kernel.rank - 1; dim >= 0; --dim) {
    // The compiler tests for operands that fit 32 bits, whose division is several times cheaper.
    const int64_t rest = dim == 0 ? 0 : uint64_t(index) / uint64_t(kernel.sizes[dim]);
    const int64_t place = index - rest * kernel.sizes[dim];
    offsets[0] += place * kernel.out.strides[dim];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) offsets[1 + i] += place * kernel.inputs[i].strides[dim];
    index = rest;
  }
}

template <class Function, class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    pointwise(const FT_GRID_CONSTANT Pointwise kernel, int64_t count, Fault* fault) {
  const int64_t index = thread_index() * kWidth;
  if (index >= count) return;
  int64_t offsets[1 + Function::kInputs] = {};
  locate<Function::kInputs>(kernel, index, offsets);

  constexpr bool kBytes = kWidth == 1;
  Pack<T, kWidth> operands[3] = {}, result;
#pragma unroll
  for (int i = 0; i < Function::kInputs; ++i) {
    const auto& input = kernel.inputs[i];
    if (!input.data) {
      operands[i] = Pack<T, kWidth>::of(T(kernel.constants[i]));
    } else if (kWidth > 1 && input.strides[kernel.rank - 1] == 0) {
      operands[i] = Pack<T, kWidth>::of(load<1, T>(input, offsets[1 + i])[0]);
    } else {
      operands[i] = load<kWidth, T, kBytes>(input, offsets[1 + i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    result[i] = Function::apply(operands[0][i], operands[1][i], operands[2][i]);
    if constexpr (kIsInteger<T>)
      report(fault, fault_of<Function::kFunction>(operands[0][i], operands[1][i]));
  }
  store<T, kWidth, kBytes>(kernel.out, offsets[0], result);
}

template <int kWidth>
FT_DEVICE Pack<float, kWidth> load_any(const Array& array, int64_t index) {
  if (array.dtype != DType::Float8) return load<kWidth, float, true>(array, index);
  const auto stored = *reinterpret_cast<const Pack<Float8, kWidth>*>(
      static_cast<const Float8*>(array.data) + index);
  Pack<float, kWidth> values;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = from_float8(stored[i]);
  return values;
}

template <int kWidth>
FT_DEVICE void store_any(const Array& array, int64_t index, const Pack<float, kWidth>& values) {
  if (array.dtype != DType::Float8) return store<float, kWidth, true>(array, index, values);
  Pack<Float8, kWidth> stored;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) stored[i] = to_float8(values[i]);
  *reinterpret_cast<Pack<Float8, kWidth>*>(static_cast<Float8*>(array.data) + index) = stored;
}

// A copy from or to an 8-bit number, by way of float.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    copy_bytes(const FT_GRID_CONSTANT Pointwise kernel, int64_t count) {
  const int64_t index = thread_index() * kWidth;
  if (index >= count) return;
  int64_t offsets[2] = {};
  locate<1>(kernel, index, offsets);

  using Values = Pack<float, kWidth>;
  const auto& input = kernel.inputs[0];
  Values values;
  if (!input.data) {
    values = Values::of(float(kernel.constants[0]));
  } else if (kWidth > 1 && input.strides[kernel.rank - 1] == 0) {
    values = Values::of(load_any<1>(input, offsets[1])[0]);
  } else {
    values = load_any<kWidth>(input, offsets[1]);
  }
  store_any(kernel.out, offsets[0], values);
}

bool has_byte_numbers(const Pointwise& kernel) {
  const auto is_byte = [](const Array& array) { return array.dtype >= DType::Float8; };
  return is_byte(kernel.out) || std::any_of(kernel.inputs, kernel.inputs + 3, is_byte);
}

bool runs_wide(const Pointwise& kernel) {
  const int inner = kernel.rank - 1;
  const auto is_dense = [&](const Strided<kMaxRank>& operand) {
    return operand.strides[inner] == 1 && is_wide(kernel.sizes[inner], operand.data) &&
           std::all_of(operand.strides, operand.strides + inner,
                       [](int64_t stride) { return stride % kWide == 0; });
  };
  return is_dense(kernel.out) &&
         std::all_of(kernel.inputs, kernel.inputs + 3, [&](const auto& input) {
           return !input.data || input.strides[inner] == 0 || is_dense(input);
         });
}

__global__ void arange(const Arange kernel) {
  const int64_t index = thread_index();
  if (index >= kernel.count) return;
  // Rounded apart, as on the CPU.
  const double value = __dadd_rn(kernel.start, __dmul_rn(double(index), kernel.step));
  is_floating(kernel.out.dtype) ? store_one(kernel.out, index, float(value))
                                : store_one(kernel.out, index, int32_t(value));
}

template <class Function>
void launch_pointwise(const Context& context, const Pointwise& kernel) {
  const int64_t count = kernel.count();
  if constexpr (Function::kExact) {
    if (kernel.exact)
      return launch(context, pointwise<Function, int32_t, 1>, thread_for_each(count), kernel, count,
                    context.fault);
  }
  if (runs_wide(kernel) && !has_byte_numbers(kernel))
    return launch(context, pointwise<Function, float, kWide>, thread_for_each(count / kWide),
                  kernel, count, context.fault);
  launch(context, pointwise<Function, float, 1>, thread_for_each(count), kernel, count,
         context.fault);
}

void launch_copy_bytes(const Context& context, const Pointwise& kernel) {
  const int64_t count = kernel.count();
  if (runs_wide(kernel))
    return launch(context, copy_bytes<kWide>, thread_for_each(count / kWide), kernel, count);
  launch(context, copy_bytes<1>, thread_for_each(count), kernel, count);
}

}  // namespace

void run(const Context& context, const Pointwise& kernel) {
  if (kernel.function == ScalarFunction::copy && !kernel.exact && has_byte_numbers(kernel))
    return launch_copy_bytes(context, kernel);
  with_functor(kernel.function,
               [&](auto function) { launch_pointwise<decltype(function)>(context, kernel); });
}

void run(const Context& context, const Arange& kernel) {
  launch(context, arange, thread_for_each(kernel.count), kernel);
}

}  // namespace ft::gpu
