// Tiles in shared memory and in registers, and their products, over an MMA trait.
//
// A trait says how one warp multiplies 16 x 16 blocks on some chip. It has:
//
//   Element                  What tensors and shared memory hold.
//   kLaneRows, kLaneColumns  A lane's share of a block of sums is so many rows by so many columns,
//   row(i), column(j)        and these say which.
//   kColumnsPerDraw          Each run of so many of its columns, with all its rows, lies in one of
//                            DropoutMask's groups.
//   kRowLaneBits             The bits in which the lanes that share a row differ.
//   Block                    That share, as `float at[kLaneRows][kLaneColumns]`.
//   across_row(x, combine)   Combines x over the lanes that share a row. All get the result.
//   store(corner, stride, block)  Narrows a block into shared memory.
//
//   kDepth                   One step of a product is this deep. It divides 16.
//   kUnrolledDepth           How much depth is worth unrolling.
//   A, B                     Its operands: 16 rows by kDepth, and kDepth by 16 columns.
//   load_a, load_b           (corner, stride): from shared memory, where depth runs along the rows;
//   load_a_down, load_b_down and where it runs down them.
//   to_a(block, depth)       From a block's columns, `depth` onwards.
//   multiply_add(block, a, b)
//
//   copy(to, from, wanted)   Starts to move 16 bytes into shared memory. If they are not wanted it
//                            writes zeros, and `from` may point anywhere.
//   commit_copies()          Closes a group of this thread's copies.
//   await_copies<n>()        Waits for all but its latest n groups.
//   add_to_global(sum, x)    Atomically, without waiting for it.
//   exp2(x)                  Good to 2 ulp. It may flush subnormals.
#pragma once

#include "common/attention.h"
#include "gpu/pack.cuh"

namespace ft::portable {

inline constexpr int kBlock = 16;
// The bytes that a thread moves at once.
inline constexpr int kChunkBytes = 16;

FT_DEVICE int lane_index() { return threadIdx.x % gpu::kWarpSize; }
FT_DEVICE int warp_index() { return threadIdx.x / gpu::kWarpSize; }

// Calls `visit` with 0 to kCount - 1, unrolled, so that arrays which it indexes stay in registers.
template <int kCount, class Visitor>
FT_DEVICE void unrolled(Visitor visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(i);
}

template <int kOuter, int kInner, class Visitor>
FT_DEVICE void unrolled(Visitor visit) {
#pragma unroll
  for (int i = 0; i < kOuter; ++i) {
#pragma unroll
    for (int j = 0; j < kInner; ++j) visit(i, j);
  }
}

// One head's rows in global memory, from some position to the end of its sequence.
template <class T>
struct GlobalRows {
  T* data;
  int64_t stride;
  int count, dims;

  FT_DEVICE GlobalRows from(int row) const {
    return {data + row * stride, stride, count - row, dims};
  }
};

template <class T>
FT_DEVICE GlobalRows<T> query_rows(const HeadTensor& tensor, const Sequence& sequence, int head,
                                   int dims) {
  return {static_cast<T*>(tensor.data) + tensor.offset(sequence.entry, sequence.first_query, head),
          tensor.position_stride, sequence.band.queries, dims};
}

template <class T>
FT_DEVICE GlobalRows<T> key_rows(const HeadTensor& tensor, const Sequence& sequence, int head,
                                 int dims) {
  return {static_cast<T*>(tensor.data) + tensor.offset(sequence.entry, sequence.first_key, head),
          tensor.position_stride, sequence.band.keys, dims};
}

// A matrix in shared memory, from some corner on.
template <class T, bool kTransposed = false>
struct SharedView {
  T* corner;
  int stride;

  FT_DEVICE T* at(int row, int column) const {
    return kTransposed ? corner + column * stride + row : corner + row * stride + column;
  }
  FT_DEVICE SharedView from(int row, int column) const { return {at(row, column), stride}; }
  FT_DEVICE SharedView<T, !kTransposed> transposed() const { return {corner, stride}; }
};

// Rows are padded by a chunk, which spreads a column over the banks. Unlike a swizzle, that leaves
// every operand at a constant offset from one address, and registers are scarcer than bytes.
template <class Mma, int kRows, int kColumns, int kPaddingChunks = 1>
struct alignas(kChunkBytes) SharedTile {
  using T = typename Mma::Element;
  static constexpr int kChunk = kChunkBytes / sizeof(T),
                       kStride = kColumns + kPaddingChunks * kChunk;

  T elements[kRows * kStride];

  FT_DEVICE SharedView<T> view() { return {elements, kStride}; }

  // Starts the copy. What `rows` lacks becomes 0, since memory there may hold NaN.
  template <int kThreads>
  FT_DEVICE void load(const GlobalRows<T>& rows) {
    each_chunk<kThreads>(rows,
                         [](T* here, T* there, bool exists) { Mma::copy(here, there, exists); });
  }

  template <int kThreads>
  FT_DEVICE void store(const GlobalRows<T>& rows) {
    each_chunk<kThreads>(rows, [](T* here, T* there, bool exists) {
      if (exists) *reinterpret_cast<uint4*>(there) = *reinterpret_cast<uint4*>(here);
    });
  }

 private:
  template <int kThreads, class Visitor>
  FT_DEVICE void each_chunk(const GlobalRows<T>& rows, Visitor visit) {
    constexpr int kAlong = lesser(kColumns / kChunk, kThreads), kDown = kThreads / kAlong;
    static_assert(kRows % kDown == 0, "the threads cover a tile in whole passes");
    const int row = threadIdx.x / kAlong;
    unrolled<kColumns / kChunk / kAlong>([&](int panel) {
      const int column = (panel * kAlong + threadIdx.x % kAlong) * kChunk;
      const int remaining = column < rows.dims ? rows.count - row : 0;
      T* there = rows.data + row * rows.stride + column;
      unrolled<kRows / kDown>([&](int pass) {
        visit(view().at(row + pass * kDown, column), there, pass * kDown < remaining);
        there += kDown * rows.stride;
      });
    });
  }
};

// Returns once all that the block's threads began to copy can be read.
template <class Mma>
FT_DEVICE void await_tiles() {
  Mma::commit_copies();
  Mma::template await_copies<0>();
  __syncthreads();
}

// A value for each of a lane's rows in a warp's kRows.
template <class Mma, int kRows, class Value = float>
struct RowVector {
  static constexpr int kSize = kRows / kBlock * Mma::kLaneRows;

  Value at[kSize];

  // Which of the warp's rows entry `i` stands for.
  static FT_DEVICE int row(int i) {
    return i / Mma::kLaneRows * kBlock + Mma::row(i % Mma::kLaneRows);
  }
};

// A warp's sums, in registers. `{}` clears them.
template <class Mma, int kRows, int kColumns>
struct Accumulator {
  static constexpr int kDown = kRows / kBlock, kAlong = kColumns / kBlock;

  typename Mma::Block blocks[kDown][kAlong];

  // visit(block, its first row, its first column)
  template <class Visitor>
  FT_DEVICE void each_block(Visitor visit) {
    unrolled<kDown, kAlong>([&](int m, int n) { visit(blocks[m][n], m * kBlock, n * kBlock); });
  }

  // visit(value, its row's entry in a RowVector)
  template <class Visitor>
  FT_DEVICE void each(Visitor visit) {
    unrolled<kDown, kAlong>([&](int m, int n) {
      unrolled<Mma::kLaneRows, Mma::kLaneColumns>(
          [&](int i, int j) { visit(blocks[m][n].at[i][j], m * Mma::kLaneRows + i); });
    });
  }

  // Never fused with what follows, so that each pass rounds a score alike.
  FT_DEVICE void scale(float factor) {
    each([&](float& value, int) { value = __fmul_rn(value, factor); });
  }

  FT_DEVICE void scale_rows(const RowVector<Mma, kRows>& factors) {
    each([&](float& value, int row) { value *= factors.at[row]; });
  }

  FT_DEVICE void store(SharedView<typename Mma::Element> to) {
    each_block([&](auto& block, int row, int column) {
      Mma::store(to.at(row, column), to.stride, block);
    });
  }
};

// One step of a product. Each operand is loaded once, and serves a whole row or column of blocks.
template <class Mma, int kRows, int kColumns, class T, bool kTransposed>
FT_DEVICE void add_step(Accumulator<Mma, kRows, kColumns>& sums,
                        const typename Mma::A (&a)[kRows / kBlock],
                        SharedView<T, kTransposed> right) {
  unrolled<kColumns / kBlock>([&](int n) {
    const T* corner = right.at(0, n * kBlock);
    const auto b =
        kTransposed ? Mma::load_b(corner, right.stride) : Mma::load_b_down(corner, right.stride);
    unrolled<kRows / kBlock>([&](int m) { Mma::multiply_add(sums.blocks[m][n], a[m], b); });
  });
}

// sums += left * right, where `left` has kDepth columns.
template <int kDepth, class Mma, int kRows, int kColumns, class T, bool kTransposed, class Right>
FT_DEVICE void add_product(Accumulator<Mma, kRows, kColumns>& sums, SharedView<T, kTransposed> left,
                           Right right) {
  constexpr int kUnrolledSteps = Mma::kUnrolledDepth / Mma::kDepth;
#pragma unroll kUnrolledSteps
  for (int depth = 0; depth < kDepth; depth += Mma::kDepth) {
    typename Mma::A a[kRows / kBlock];
    unrolled<kRows / kBlock>([&](int m) {
      const T* corner = left.at(m * kBlock, depth);
      a[m] = kTransposed ? Mma::load_a_down(corner, left.stride) : Mma::load_a(corner, left.stride);
    });
    add_step(sums, a, right.from(depth, 0));
  }
}

// The same, with `left` in registers.
template <class Mma, int kRows, int kColumns, int kDepth, class Right>
FT_DEVICE void add_product(Accumulator<Mma, kRows, kColumns>& sums,
                           const Accumulator<Mma, kRows, kDepth>& left, Right right) {
  unrolled<kDepth / kBlock>([&](int n) {
#pragma unroll 1
    for (int depth = 0; depth < kBlock; depth += Mma::kDepth) {
      typename Mma::A a[kRows / kBlock];
      unrolled<kRows / kBlock>([&](int m) { a[m] = Mma::to_a(left.blocks[m][n], depth); });
      add_step(sums, a, right.from(n * kBlock + depth, 0));
    }
  });
}

}  // namespace ft::portable
