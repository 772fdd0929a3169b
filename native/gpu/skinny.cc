#include "gpu/skinny.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "gpu/kernels.h"

namespace ft::gpu {
namespace {

// A block reads whole rows of a weight, so longer ones are better split by the library.
constexpr int64_t kMostColumns = 1 << 15;

bool has_skinny_sizes(int64_t m, int64_t n, int64_t k) {
  return m > 0 && n > 0 && k > 0 && std::max(m, n) <= 1 << 24 && k <= kMostColumns;
}

bool is_aligned(const SkinnyProducts& one) {
  const auto& product = one.products[0];
  return (reinterpret_cast<uintptr_t>(one.x.data) | reinterpret_cast<uintptr_t>(product.weight) |
          one.x_pitch * size_of(one.x.dtype) | product.pitch | one.row_bytes()) %
             16 ==
         0;
}

// Whether a block could write what another reads or writes.
bool has_race(const SkinnyProducts& p) {
  struct Range {
    const void* data;
    int64_t bytes;
  };
  const int64_t x_bytes = ((p.m - 1) * p.x_pitch + p.k) * size_of(p.x.dtype);
  std::vector<Range> reads{{p.norm.x, x_bytes}, {p.norm.addend, x_bytes}, {p.norm.weight, x_bytes}};
  std::vector<Range> writes{{p.norm.sum, x_bytes}, {p.norm.rstd, sizeof(float)}};
  (p.norm.x ? writes : reads).push_back({p.x.data, x_bytes});
  for (const void* gated : {p.gate.activated, p.gate.out})
    writes.push_back({gated, int64_t(p.products[0].n) * size_of(p.x.dtype)});
  for (const float* angles : {p.turn.cos, p.turn.sin})
    reads.push_back({angles, p.turn.pairs * int64_t(sizeof(float))});
  std::for_each(p.products, p.products + p.count, [&](const auto& product) {
    const StoreRow& stored = product.stored;
    reads.push_back({stored.index, sizeof(int32_t)});
    writes.push_back({stored.table, ((stored.rows - 1) * stored.pitch + stored.width) * 2});
    writes.push_back({product.turned, int64_t(product.n) * 2});
    const int64_t groups = p.group ? int64_t(product.n) * ceil_div(p.k, p.group) : 0;
    reads.insert(reads.end(),
                 {{product.weight, (product.n - 1) * product.pitch + p.row_bytes()},
                  {product.scales, groups * int64_t(sizeof(float))},
                  {product.zeros, groups},
                  {product.bias.data, int64_t(product.n) * size_of(product.bias.dtype)}});
    writes.push_back({product.out.data, int64_t(p.m) * product.n * size_of(product.out.dtype)});
  });
  for (const Range& write : writes) {
    const auto meets = [&](const Range& other) {
      const char *a = static_cast<const char*>(write.data),
                 *b = static_cast<const char*>(other.data);
      return a && b && a < b + other.bytes && b < a + write.bytes;
    };
    if (std::any_of(reads.begin(), reads.end(), meets)) return true;
    reads.push_back(write);
  }
  return false;
}

std::optional<SkinnyProducts> joined(SkinnyProducts held, const SkinnyProducts& one) {
  const auto shared = [](const SkinnyProducts& p) {
    return std::tie(p.x.data, p.x.dtype, p.x_pitch, p.m, p.k, p.codes, p.group);
  };
  if (held.count == 0 || held.gate.out || held.turn.pairs || held.count == SkinnyProducts::kMost ||
      shared(held) != shared(one))
    return {};
  held.products[held.count++] = one.products[0];
  return has_race(held) ? std::nullopt : std::optional(held);
}

bool is_token(const Array& x, DType dtype) {
  return x.data && x.dtype == dtype && reinterpret_cast<uintptr_t>(x.data) % 16 == 0;
}

std::optional<SkinnyProducts> with_norm(SkinnyProducts one, const Norm& norm,
                                        const std::optional<Pointwise>& sum) {
  if (one.m != 1 || one.k != norm.columns || one.x.data != norm.out.data ||
      one.x.dtype != norm.out.dtype)
    return {};
  one.norm = {norm.x.data, nullptr, norm.weight.data, nullptr, norm.rstd, norm.epsilon};
  if (sum) {
    one.norm.x = sum->inputs[0].data;
    one.norm.addend = sum->inputs[1].data;
    one.norm.sum = sum->out.data;
  }
  return has_race(one) ? std::nullopt : std::optional(one);
}

// Whether it turns dense heads forwards, each as a whole and by the same angles.
bool turns_one_token(const Rotary& kernel, DType dtype) {
  int64_t stride = kernel.dims;
  for (int dim = 2; dim >= 0; stride *= kernel.sizes[dim--]) {
    if (kernel.sizes[dim] > 1 && (kernel.x.strides[dim] != stride ||
                                  kernel.out.strides[dim] != stride || kernel.angle_strides[dim]))
      return false;
  }
  return !kernel.interleaved && kernel.direction == 1 && kernel.dims == 2 * kernel.pairs &&
         kernel.pairs >= SkinnyProducts::Turn::kLeastPairs &&
         (kernel.pairs & (kernel.pairs - 1)) == 0 && kernel.x.dtype == dtype &&
         kernel.out.dtype == dtype;
}

// The product whose last result is these `count` elements, unless that is stored already.
SkinnyProducts::Product* source_of(SkinnyProducts& p, const void* data, int64_t count) {
  auto* const found = std::find_if(p.products, p.products + p.count, [&](const auto& product) {
    return (product.turned ? product.turned : product.out.data) == data && product.n == count &&
           !product.stored.index;
  });
  return found < p.products + p.count ? found : nullptr;
}

}  // namespace

bool SkinnyQueue::add(const Context& context, const Pointwise& kernel) {
  const auto is_dense = [&](const auto& x) {
    return is_token(x, kernel.out.dtype) && x.strides[0] == 1;
  };
  if (kernel.rank != 1 || size_of(kernel.out.dtype) != 2 || !is_dense(kernel.out) ||
      !is_dense(kernel.inputs[0]) ||
      (kernel.function != ScalarFunction::silu && !is_dense(kernel.inputs[1])))
    return false;
  if (kernel.function != ScalarFunction::add) return hold_gate(context, kernel);
  flush(context);
  return sum_ = kernel, true;
}

bool SkinnyQueue::hold_gate(const Context& context, const Pointwise& kernel) {
  const auto is_result = [&](const Array& x, const SkinnyProducts::Product& product) {
    return x.data == product.out.data && x.dtype == product.out.dtype && x.dtype == held_.x.dtype &&
           kernel.sizes[0] == product.n;
  };
  if (held_.count != 2 || !held_.norm.x || held_.gate.out || held_.turn.pairs) return false;
  if (!activation_) {
    if (kernel.function == ScalarFunction::silu && is_result(kernel.inputs[0], held_.products[0]))
      activation_ = kernel;
    return activation_.has_value();
  }
  SkinnyProducts gated = held_;
  gated.gate = {activation_->out.data, kernel.out.data};
  if (kernel.function != ScalarFunction::mul || kernel.inputs[0].data != gated.gate.activated ||
      kernel.sizes[0] != activation_->sizes[0] || !is_result(kernel.inputs[1], held_.products[1]) ||
      has_race(gated))
    return false;
  activation_.reset();
  return held_ = gated, true;
}

bool SkinnyQueue::hold_extended(const SkinnyProducts& extended) {
  return !has_race(extended) && (held_ = extended, true);
}

bool SkinnyQueue::add(const Context&, const Rotary& kernel) {
  if (!can_extend() || !turns_one_token(kernel, held_.x.dtype)) return false;
  SkinnyProducts turned = held_;
  turned.turn = {kernel.cos, kernel.sin, int32_t(kernel.pairs)};
  const auto angles = [](const SkinnyProducts& p) {
    return std::tie(p.turn.cos, p.turn.sin, p.turn.pairs);
  };
  const auto is_in_heads = [&](const auto& product) {
    return product.n % kernel.dims == 0 && product.out.dtype == held_.x.dtype;
  };
  auto* const product = source_of(turned, kernel.x.data, kernel.heads() * kernel.dims);
  if (!product || product->turned || (held_.turn.pairs && angles(held_) != angles(turned)) ||
      !std::all_of(held_.products, held_.products + held_.count, is_in_heads))
    return false;
  product->turned = kernel.out.data;
  return hold_extended(turned);
}

bool SkinnyQueue::add(const Context&, const StoreRow& kernel) {
  if (!can_extend() || !held_.turn.pairs) return false;
  SkinnyProducts storing = held_;
  auto* const product = source_of(storing, kernel.row.data, kernel.width);
  return product && (product->stored = kernel, hold_extended(storing));
}

bool SkinnyQueue::add(const Context& context, const FusedNorm& kernel) {
  const DType dtype = kernel.out.dtype;
  if (kernel.rows != 1 || kernel.columns > SkinnyProducts::Norm::kMostColumns || kernel.mean ||
      kernel.bias.data || !is_token(kernel.x, dtype) || !is_token(kernel.weight, dtype))
    return false;
  const bool follows_sum = sum_ && !norm_ && sum_->out.data == kernel.x.data &&
                           sum_->out.dtype == dtype && sum_->sizes[0] == kernel.columns;
  if (!follows_sum) flush(context);
  return norm_ = kernel, true;
}

bool SkinnyQueue::add(const Context& context, const Matmul& kernel) {
  const auto &x = kernel.a, &weight = kernel.b;
  if (kernel.batch != 1 || !has_skinny_sizes(kernel.m, kernel.n, kernel.k) || x.strides[2] != 1 ||
      weight.strides[1] != 1)
    return false;
  const int64_t pitch = kernel.n > 1 ? weight.strides[2] * size_of(weight.dtype) : 0;
  if (pitch > INT32_MAX) return false;
  return hold(context, {x,
                        kernel.m > 1 ? x.strides[1] : 0,
                        int32_t(kernel.m),
                        int32_t(kernel.k),
                        weight.dtype,
                        0,
                        1,
                        {{static_cast<char*>(weight.data), pitch, nullptr, nullptr, kernel.bias,
                          kernel.out, int32_t(kernel.n)}}});
}

bool SkinnyQueue::add(const Context& context, const FusedMatmul& kernel) {
  return kernel.activation == Activation::None && add(context, static_cast<const Matmul&>(kernel));
}

bool SkinnyQueue::add(const Context& context, const QuantizedMatmul& kernel) {
  if (!has_skinny_sizes(kernel.m, kernel.n, kernel.k)) return false;
  SkinnyProducts one{kernel.x,
                     kernel.k,
                     int32_t(kernel.m),
                     int32_t(kernel.k),
                     kernel.codes.dtype,
                     int32_t(std::min(kernel.group, kernel.k)),
                     1,
                     {}};
  one.products[0] = {static_cast<char*>(kernel.codes.data),
                     one.row_bytes(),
                     kernel.scales,
                     kernel.zeros,
                     kernel.bias,
                     kernel.out,
                     int32_t(kernel.n)};
  return hold(context, one);
}

bool SkinnyQueue::hold(const Context& context, const SkinnyProducts& one) {
  if (context.batch_invariant || !is_aligned(one) || !vendor::has_kernel_for(context, one))
    return false;
  if (activation_) flush(context);
  if (const auto all = norm_ ? with_norm(one, *norm_, sum_) : joined(held_, one)) {
    sum_.reset();
    norm_.reset();
    return held_ = *all, true;
  }
  flush(context);
  return held_ = one, true;
}

void SkinnyQueue::flush(const Context& context) {
  if (sum_) run(context, *std::exchange(sum_, {}));
  if (norm_) run(context, *std::exchange(norm_, {}));
  if (held_.count > 0) vendor::multiply(context, std::exchange(held_, {}));
  if (activation_) run(context, *std::exchange(activation_, {}));
}

}  // namespace ft::gpu
