// What matrix products need on either vendor's library.
#include "gpu/blas.h"

namespace ft::gpu {

Operand pack(const Context& context, const Strided<3>& x, int64_t batch, int64_t rows,
             int64_t columns) {
  void* packed = context.scratch.take<char>(batch * rows * columns * size_of(x.dtype));
  copy(context, {batch, rows, columns}, {{packed, x.dtype}, {rows * columns, columns, 1}}, x);
  return {packed, false, columns, rows * columns};
}

Operand describe(const Context& context, const Strided<3>& x, int64_t batch, int64_t rows,
                 int64_t columns) {
  const int64_t batch_stride = batch > 1 ? x.strides[0] : 0, row_stride = x.strides[1],
                column_stride = x.strides[2];
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns)) {
    return {x.data, false, rows == 1 ? columns : row_stride, batch_stride};
  }
  if ((rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows)) {
    return {x.data, true, columns == 1 ? rows : column_stride, batch_stride};
  }
  return pack(context, x, batch, rows, columns);
}

void run(const Context& context, const Matmul& kernel) {
  if (kernel.k > 0) return context.blas->multiply(context, {kernel, Activation::None, {}});
  copy<2>(context, {kernel.batch * kernel.m, kernel.n}, {kernel.out, {kernel.n, 1}},
          {kernel.bias, {0, 1}});
}

void run(const Context& context, const AddMatmul& kernel) {
  if (kernel.k > 0) context.blas->multiply(context, {kernel, Activation::None, {}});
}

}  // namespace ft::gpu
