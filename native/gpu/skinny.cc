#include "gpu/skinny.h"

#include <algorithm>
#include <tuple>
#include <utility>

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

// Whether `writer` changes any memory that `other` reads or writes. Both are among `all`.
bool disturbs(const SkinnyProducts& all, const SkinnyProducts::Product& writer,
              const SkinnyProducts::Product& other) {
  const auto out_bytes = [&](const auto& product) {
    return int64_t(all.m) * product.n * size_of(product.out.dtype);
  };
  const auto meets = [&](const void* data, int64_t bytes) {
    const char *out = static_cast<char*>(writer.out.data), *start = static_cast<const char*>(data);
    return data && out < start + bytes && start < out + out_bytes(writer);
  };
  const int64_t groups = all.group ? int64_t(other.n) * ceil_div(all.k, all.group) : 0;
  return meets(all.x.data, ((all.m - 1) * all.x_pitch + all.k) * size_of(all.x.dtype)) ||
         meets(other.weight, (other.n - 1) * other.pitch + all.row_bytes()) ||
         meets(other.scales, groups * sizeof(float)) || meets(other.zeros, groups) ||
         meets(other.bias.data, other.n * size_of(other.bias.dtype)) ||
         meets(other.out.data, out_bytes(other));
}

bool can_join(const SkinnyProducts& held, const SkinnyProducts& one) {
  const auto shared = [](const SkinnyProducts& p) {
    return std::tie(p.x.data, p.x.dtype, p.x_pitch, p.m, p.k, p.codes, p.group);
  };
  return held.count > 0 && held.count < SkinnyProducts::kMost && shared(held) == shared(one) &&
         std::none_of(
             held.products, held.products + held.count,
             [&](const auto& earlier) {
               return disturbs(held, earlier, one.products[0]) ||
                      disturbs(held, one.products[0], earlier);
             });
}

}  // namespace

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
  if (can_join(held_, one)) return held_.products[held_.count++] = one.products[0], true;
  flush(context);
  return held_ = one, true;
}

void SkinnyQueue::flush(const Context& context) {
  if (held_.count > 0) vendor::multiply(context, std::exchange(held_, {}));
}

}  // namespace ft::gpu
