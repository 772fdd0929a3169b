// Moves blocks between tensors, of any dtype and strides, and the dense float or int32 buffers that
// kernels compute on. Keeping dtypes and layouts here lets each kernel be written, and compiled,
// once.
#pragma once

#include "cpu/simd/convert.h"

namespace ft::cpu::FT_ISA {

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float> ? DType::Float32 : DType::Int32;

FT_INLINE Array advance(Array array, int64_t elements) {
  return {static_cast<char*>(array.data) + elements * size_of(array.dtype), array.dtype};
}

// Two dims of a tensor, from some element on.
struct Matrix {
  Array origin;
  int64_t row_stride, column_stride;

  Matrix from(int64_t row, int64_t column) const {
    return {advance(origin, row * row_stride + column * column_stride), row_stride, column_stride};
  }

  Matrix transposed() const { return {origin, column_stride, row_stride}; }

  // Whether a block of this size is already a dense row-major array of T.
  template <class T>
  bool is_dense(int64_t rows, int64_t columns) const {
    return origin.dtype == kDTypeOf<T> && (columns == 1 || column_stride == 1) &&
           (rows == 1 || row_stride == columns);
  }
};

// Rows of adjacent elements, `stride` apart.
template <class T>
struct Tile {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Tile from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
  Matrix matrix() const { return {{data, kDTypeOf<T>}, stride, 1}; }
};

// The processor's own prefetcher gives up on short rows that lie pages apart, as a head's do.
inline constexpr int64_t kRowsAhead = 8;

template <class T>
FT_INLINE void prefetch_start(const T* row, int64_t count) {
  const int64_t bytes = lesser<int64_t>(count * sizeof(T), 512);
  for (int64_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + at, 0, 2);
  }
}

// For a source whose columns are dense. Both sizes are at least kLanes, so that the last squares
// can step back to end with the block.
template <class From>
void read_transposing(Tile<float> to, const From* from, int64_t column_stride, int64_t rows,
                      int64_t columns) {
  for (int64_t next_column = 0; next_column < columns; next_column += kLanes) {
    const int64_t column = lesser(next_column, columns - kLanes);
    for (int64_t next_row = 0; next_row < rows; next_row += kLanes) {
      const int64_t row = lesser(next_row, rows - kLanes);
      Floats square[kLanes];
      FT_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (column + i) * column_stride + row);
      transpose(square);
      FT_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to[row + i] + column, square[i]);
    }
  }
}

template <class T>
__attribute__((noinline)) void read_block(Tile<T> to, const Matrix& from, int64_t rows,
                                          int64_t columns) {
  const int64_t row_stride = from.row_stride, column_stride = from.column_stride;
  with_elements(from.origin, [=](auto* elements) {
    constexpr bool kFloating = kIsFloating<std::remove_pointer_t<decltype(elements)>>;
    if constexpr (kFloating && kIsFloating<T>) {
      if (row_stride == 1 && column_stride > 1 && lesser(rows, columns) >= kLanes) {
        return read_transposing(to, elements, column_stride, rows, columns);
      }
    }
    // No kernel computes in int32 on floating inputs.
    if constexpr (!kFloating || kIsFloating<T>) {
      for (int64_t row = 0; row < rows; ++row) {
        const auto* line = elements + row * row_stride;
        if (column_stride == 1) {
          if (row + kRowsAhead < rows) prefetch_start(line + kRowsAhead * row_stride, columns);
          convert_line(to[row], line, columns);
        } else if (column_stride == 0 && columns > 0) {
          fill(to[row], columns, convert<T>(*line));
        } else {
          for (int64_t i = 0; i < columns; ++i) to[row][i] = convert<T>(line[i * column_stride]);
        }
      }
    }
  });
}

template <class T>
__attribute__((noinline)) void write_block(const Matrix& to, Tile<T> from, int64_t rows,
                                           int64_t columns) {
  const int64_t row_stride = to.row_stride, column_stride = to.column_stride;
  with_elements(to.origin, [=](auto* elements) {
    using To = std::remove_pointer_t<decltype(elements)>;
    for (int64_t row = 0; row < rows; ++row) {
      To* line = elements + row * row_stride;
      if (column_stride == 1) {
        convert_line(line, from[row], columns);
      } else {
        for (int64_t i = 0; i < columns; ++i) line[i * column_stride] = convert<To>(from[row][i]);
      }
    }
  });
}

// As read_block, with zeros up to a whole number of vectors in each row. The spare lanes are never
// used, but a stray subnormal in one would slow the others a hundredfold.
inline void read_padded(Tile<float> to, const Matrix& from, int64_t rows, int64_t columns) {
  if (const int64_t spare = columns % kLanes) {
    for (int64_t row = 0; row < rows; ++row) store(to[row] + columns - spare, Floats{});
  }
  read_block(to, from, rows, columns);
}

// The block as a dense array: where it lies if it is one, or else copied to `buffer`.
template <class T>
T* stage_block(const Matrix& from, int64_t rows, int64_t columns, T* buffer) {
  if (from.is_dense<T>(rows, columns)) return static_cast<T*>(from.origin.data);
  read_block<T>({buffer, columns}, from, rows, columns);
  return buffer;
}

// Elements [begin, begin + count) of a dense array, likewise.
template <class T>
T* stage(Array from, int64_t begin, int64_t count, T* buffer) {
  return stage_block(Matrix{advance(from, begin), 0, 1}, 1, count, buffer);
}

// Where to compute the elements of a dense array from `begin` on, before calling `commit`.
template <class T>
T* destination(Array to, int64_t begin, T* buffer) {
  return to.dtype == kDTypeOf<T> ? static_cast<T*>(to.data) + begin : buffer;
}

// Stores `values`, unless they were computed in place.
template <class T>
void commit(Array to, int64_t begin, int64_t count, T* values) {
  const Array target = advance(to, begin);
  if (target.data != values) write_block<T>({target, 0, 1}, {values, 0}, 1, count);
}

}  // namespace ft::cpu::FT_ISA
