// The decoding of common/gpu_kernels.h.
#include <cstring>

#include "binding/operands.h"

namespace ft {
namespace {

template <class T>
void append(std::vector<char>& bytes, T value) {
  const size_t offset = round_up(bytes.size(), sizeof(T));
  bytes.resize(offset + sizeof(T));
  std::memcpy(&bytes[offset], &value, sizeof(T));
}

}  // namespace

// Only here is an address known. So a launch names two functions, of which the first may assume
// that each WidePointer is aligned to 16 bytes.
void decode(Arguments& arguments, Generated& kernel) {
  const int64_t wide = arguments.integer(0, INT32_MAX), narrow = arguments.integer(0, INT32_MAX);
  for (uint32_t& size : kernel.grid) size = arguments.integer(0, INT32_MAX);
  for (uint32_t& size : kernel.block) size = arguments.integer(1, 1024);
  kernel.shared_bytes = arguments.integer(0, INT32_MAX);
  kernel.starts_early = arguments.flag();

  bool aligned = true;
  std::vector<char>& bytes = kernel.parameters;
  for (int64_t left = arguments.integer(0, 4096); left > 0; --left) {
    switch (const auto kind = Generated::Kind(arguments.integer(0, Generated::FaultRecord))) {
      case Generated::Pointer:
      case Generated::WidePointer: {
        const auto address = reinterpret_cast<uintptr_t>(arguments.optional().data);
        aligned = aligned && (kind == Generated::Pointer || address % 16 == 0);
        append(bytes, address);
        break;
      }
      case Generated::Bool:
        append(bytes, arguments.flag());
        break;
      case Generated::Int32:
        append(bytes, uint32_t(arguments.integer(INT32_MIN, UINT32_MAX)));
        break;
      case Generated::Int64:
        append(bytes, arguments.integer(-kMaxCount, kMaxCount));
        break;
      case Generated::Float32:
        append(bytes, float(arguments.number()));
        break;
      case Generated::Float64:
        append(bytes, arguments.number());
        break;
      case Generated::FaultRecord:
        append(bytes, uintptr_t(0));
        kernel.fault_offset = int32_t(bytes.size() - sizeof(uintptr_t));
    }
  }
  kernel.function = int32_t(aligned ? wide : narrow);
}

void decode(Arguments& arguments, FusedMatmul& kernel) {
  decode_product(arguments, kernel);
  const int64_t count = kernel.batch * kernel.m * kernel.n;
  require(kernel.out.dtype == kernel.a.dtype || (kernel.out.dtype == kFloat && !kernel.bias.data),
          "a result in the operands' dtype, or in float with no bias");
  require(kernel.k > 0, "something to sum");
  kernel.activation = FusedMatmul::Activation(arguments.integer(0, FusedMatmul::GeluTanh));
  kernel.before = typed(arguments.optional(), kernel.out.dtype, count);
  require(!kernel.before.data || kernel.activation == FusedMatmul::GeluTanh,
          "an activation that can keep its input");
}

}  // namespace ft
