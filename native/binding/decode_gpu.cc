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

void append_map(Generated& kernel, const TensorView& x) {
  using Mapped = Generated::Mapped;
  require(x && x.rank == 2 && size_of(x.dtype) == 2 && x.strides[1] == 1 && x.strides[0] % 8 == 0 &&
              x.sizes[1] % 8 == 0,
          "a matrix of dense 16-bit rows, in multiples of 16 bytes");
  const size_t offset = round_up(kernel.parameters.size(), Mapped::kAlignment);
  kernel.parameters.resize(offset + Mapped::kBytes);
  kernel.maps.push_back({x, x.strides[0], bounded(x.sizes[0], 1, INT32_MAX),
                         bounded(x.sizes[1], 1, INT32_MAX), int32_t(offset)});
}

}  // namespace

// Only here is an address known. So a launch names two functions, of which the first may assume
// that each WidePointer is aligned to 16 bytes.
void decode(const args::Generated& given, Generated& kernel) {
  require(given.grid.size() == 3 && given.block.size() == 3, "three sizes of a grid and a block");
  for (int dim = 0; dim < 3; ++dim) {
    kernel.grid[dim] = bounded(given.grid[dim], 0, INT32_MAX);
    kernel.block[dim] = bounded(given.block[dim], 1, 1024);
  }
  kernel.shared_bytes = bounded(given.shared_bytes, 0, INT32_MAX);
  kernel.starts_early = given.starts_early;

  bool aligned = true;
  std::vector<char>& bytes = kernel.parameters;
  require(given.parameters.size() <= 4096, "fewer parameters");
  for (const args::Parameter& parameter : given.parameters) {
    const std::optional<Operand>& value = parameter.value;
    switch (parameter.kind) {
      case ParameterKind::Pointer:
      case ParameterKind::WidePointer: {
        const auto address = reinterpret_cast<uintptr_t>(value ? value->tensor.data : nullptr);
        aligned = aligned && (parameter.kind == ParameterKind::Pointer || address % 16 == 0);
        append(bytes, address);
        break;
      }
      case ParameterKind::Bool:
        append(bytes, bool(whole(needed(value).number, 0, 1, "a flag")));
        break;
      case ParameterKind::Int32:
        append(bytes, uint32_t(whole(needed(value).number, INT32_MIN, UINT32_MAX, "32 bits")));
        break;
      case ParameterKind::Int64:
        append(bytes, whole(needed(value).number, -kMaxCount, kMaxCount, "a whole number"));
        break;
      case ParameterKind::Float32:
        append(bytes, float(needed(value).number));
        break;
      case ParameterKind::Float64:
        append(bytes, needed(value).number);
        break;
      case ParameterKind::FaultRecord:
        append(bytes, uintptr_t(0));
        kernel.fault_offset = int32_t(bytes.size() - sizeof(uintptr_t));
        break;
      case ParameterKind::TensorMap:
        append_map(kernel, needed(value).tensor);
    }
  }
  if (!kernel.maps.empty()) bytes.resize(round_up(bytes.size(), Generated::Mapped::kAlignment));
  kernel.function = bounded(aligned ? given.aligned : given.unaligned, 0, INT32_MAX);
}

void decode(const args::FusedMatmul& given, FusedMatmul& kernel) {
  decode_product(given.product, kernel);
  const int64_t count = kernel.batch * kernel.m * kernel.n;
  require(kernel.out.dtype == kernel.a.dtype || (kernel.out.dtype == kFloat && !kernel.bias.data),
          "a result in the operands' dtype, or in float with no bias");
  require(kernel.k > 0, "something to sum");
  kernel.activation = given.activation;
  kernel.before = typed(given.before, kernel.out.dtype, count);
  require(!kernel.before.data || kernel.activation == Activation::GeluTanh,
          "an activation that can keep its input");
}

void decode(const args::FusedNorm& given, FusedNorm& kernel) { decode(given.norm, kernel); }

void decode(const args::StoreRow& given, StoreRow& kernel) {
  const TensorView& table = given.table;
  require(table.rank == 2 && size_of(table.dtype) == 2 && table.strides[1] == 1,
          "a table of dense rows of 16-bit elements");
  kernel.table = table.data;
  kernel.rows = table.sizes[0], kernel.pitch = table.strides[0], kernel.width = table.sizes[1];
  kernel.row = typed(given.row, table.dtype, kernel.width);
  kernel.index = ints(given.index, 1);
}

}  // namespace ft
