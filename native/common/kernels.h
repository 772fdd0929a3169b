// The kernels that every backend implements, each as the struct of its checked parameters.
//
// Arithmetic is in float, whatever the dtype, unless a kernel says otherwise. Any count may be 0
// unless it says otherwise. Outputs arrive uninitialised, and every element must be written.
// Strides count elements and are never negative. Pointers are aligned to their element and no
// further.
#pragma once

#include <vector>

#include "common/adam.h"
#include "common/attention.h"
#include "common/dtype.h"
#include "common/float8_blocks.h"
#include "common/philox.h"
#include "common/scalar.h"

namespace ft {

inline constexpr int kMaxRank = 8;

template <int kRank>
struct Strided : Array {
  int64_t strides[kRank];
};

// out = function(inputs...), each tensor in any dtype. The dims are sorted by the output's strides
// and merged where they can be, so the last is the innermost; the rank is at least 1. An input may
// be the output itself, but overlaps it in no other way.
struct Pointwise {
  ScalarFunction function;
  bool exact;  // Compute in int32, and report `fault_of`. No input is then floating.
  int32_t rank;
  int64_t sizes[kMaxRank];
  Strided<kMaxRank> out, inputs[3];
  double constants[3];  // Stands for an input that has no data. Fits int32 when `exact`.

  FT_INLINE int64_t count() const {
    int64_t product = 1;
    for (int dim = 0; dim < rank; ++dim) product *= sizes[dim];
    return product;
  }
};

// out[i] = start + i * step, computed in double.
struct Arange {
  Array out;
  int64_t count;
  double start, step;
};

// A tensor seen as [outer, length, inner], for work along its middle dim.
struct Lines {
  Strided<3> x;
  int64_t outer, length, inner;
};

// Fills the dense `out` [outer, inner]. Int32 and Bool inputs are reduced exactly, and a Sum that
// int32 cannot hold is a Fault::Overflow. Only a Sum may have `length` 0. NaN wins Max, Min and
// ArgMax; among equals ArgMax takes the first.
struct Reduce : Lines {
  ReduceKind kind;
  Array out;
  float scale;  // Multiplies a floating Sum.
};

// Running sums into the dense `out` [outer, length, inner]; in int32 for Int32 and Bool inputs,
// where any that it cannot hold is a Fault::Overflow.
struct Cumsum : Lines {
  Array out;
  bool reverse;
};

// The `k` largest of each line, largest first, ranked as by ArgMax. The outputs are dense
// [outer, k, inner], and `values` has the input's dtype.
struct TopK : Lines {
  Array values;
  int32_t* indices;
  int64_t k;
};

// out[batch, m, n] = a[batch, m, k] * b[batch, k, n] + bias[n], all of one floating dtype. `a` and
// `b` have any strides; `out` is dense.
struct Matmul {
  Strided<3> a, b;
  Array bias, out;
  int64_t batch, m, n, k;
  bool adds = false;  // As AddMatmul.
};

// out += a b, rounded once. There is no bias, and `out` may be float where the operands are not.
struct AddMatmul : Matmul {};

// One product for each of `batch` groups. `ends` has the place at which each group ends, and one
// that is past the last place, or before the last end, is a Fault::Index. `a` has no batch dim.
//
// The groups divide the `m` rows of `a` and of `out`, [m, n]. Each has its own matrix of `b` and
// row of `bias`, and later rows give 0. With `along_depth` they divide the `k` terms of the sum
// instead. Then `b` has no batch dim either, there is no bias, and `out` is [batch, m, n]
// and may be float32.
struct GroupedMatmul : Matmul {
  const int32_t* ends;
  bool along_depth;
  // If these are set, a is a table of `table_rows`, or along the depth b may be. They give its row
  // for each place.
  const int32_t* indices;
  int64_t table_rows;
  bool looks_up_b;

  FT_INLINE int64_t places() const { return along_depth ? k : m; }
};

// A weight [n, k] whose elements are scale * (code - zero). Each row has a scale and a zero for
// every `group` columns, and its last group may be short. `k` and `group` are positive multiples
// of 8.
struct QuantizedWeight {
  // Float8 [n, k], or Int32 [n, k / 8] with eight 4-bit codes in each, the first in the lowest
  // bits.
  Array codes;
  const float* scales;
  const uint8_t* zeros;  // For the 4-bit codes alone. Only the lowest four bits count.
  int64_t n, k, group;

  FT_INLINE int64_t groups() const { return ceil_div(k, group); }

  FT_INLINE float at(int64_t row, int64_t column) const {
    const int64_t index = row * k + column, place = row * groups() + column / group;
    const uint8_t* bytes = static_cast<const uint8_t*>(codes.data);
    return scales[place] *
           (zeros ? float((bytes[index / 2] >> index % 2 * 4 & 15) - (zeros[place] & 15))
                  : from_float8({bytes[index]}));
  }
};

struct Dequantize : QuantizedWeight {
  Array out;
};

// out[m, n] = x[m, k] * the weight's transpose + bias[n], all dense and of one floating dtype.
struct QuantizedMatmul : QuantizedWeight {
  Array x, bias, out;
  int64_t m;
};

// A dense floating [rows, columns] input, for work along each row.
struct Rows {
  Array x;
  int64_t rows, columns;
};

struct Softmax : Rows {
  Array out;
  bool log;
};

// Layer norm, or RMS norm where `mean` is null. `weight` and `bias` are optional, [columns].
struct Norm : Rows {
  Array weight, bias, out;
  float *mean, *rstd;  // Outputs, [rows].
  float epsilon;
};

// `d_weight` and `d_bias` are optional outputs.
struct NormBackward : Rows {
  Array d_out, weight, dx, d_weight, d_bias;
  const float *mean, *rstd;
};

// losses[row] = lse[row] - x[row, targets[row]], or 0 where the target is `ignore_index`. Any other
// target outside [0, columns) is a Fault::Target. At large logits the rounding of `lse` loses the
// log of the sum, so `residuals` has what it lost.
struct CrossEntropy : Rows {
  const int32_t* targets;
  float *losses, *lse, *residuals;
  int32_t ignore_index;
};

// dx[row] = d_losses[row] * (softmax(x[row]) - onehot(targets[row])), or 0 where the target is
// ignored. `x` may be a part of the classes, so a target may lie outside it. `dx` may be `x`
// itself.
struct CrossEntropyBackward : Rows {
  const int32_t* targets;
  const float *d_losses, *lse, *residuals;
  Array dx;
  int32_t ignore_index;
};

// Both of those, for losses whose gradient is known beforehand.
struct CrossEntropyAndGradient {
  CrossEntropy loss;
  CrossEntropyBackward gradient;
};

// Turns the first `pairs` pairs of each head's dims, and copies the rest. A pair is two neighbours
// where `interleaved`, and else dims i and pairs + i. `x` and `out` are floating
// [sizes..., dims], and `cos` and `sin` are [sizes..., pairs]. In all, the last stride is 1.
struct Rotary {
  Strided<3> x, out;
  const float *cos, *sin;
  int64_t angle_strides[3], sizes[3], dims, pairs;
  bool interleaved;
  float direction;  // -1 turns back.

  FT_INLINE int64_t heads() const { return dims > 0 ? sizes[0] * sizes[1] * sizes[2] : 0; }

  // A GPU rounds each product, so that its kernels for each alignment agree.
  static FT_INLINE void turn(float& a, float& b, float c, float s) {
    const float first = product(a, c) - product(b, s);
    b = product(a, s) + product(b, c);
    a = first;
  }

 private:
  static FT_INLINE float product(float a, float b) {
#if FT_ON_GPU
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
  }
};

// out[row] = a class drawn from that row of the dense `logits`, or -1 where none can be.
// common/sampling.h has the method. No value of a setting makes it touch other memory.
struct Sample {
  static constexpr int64_t kMostClasses = 1 << 24;

  struct Settings {
    float temperature, top_k, top_p, min_p, uniform;
  };

  const float* logits;
  const Settings* settings;
  int32_t* out;
  int64_t rows, classes;
};

// Pairs row i of the dense `rows` [count, width] with row (indices[0][i], indices[1][i], ...) of
// the dense `table` [sizes..., width]. Both have one dtype. An index out of range is a
// Fault::Index.
struct Lookup {
  Array table, rows;
  int32_t depth;
  const int32_t* indices[kMaxRank];
  int64_t sizes[kMaxRank];
  int64_t count, width;

  FT_INLINE int64_t table_rows() const {
    int64_t product = 1;
    for (int level = 0; level < depth; ++level) product *= sizes[level];
    return product;
  }
};

// Fills `rows` from `table`, in any dtype.
struct Gather : Lookup {};

// Fills each row of the floating `table` with the sum of its `rows`, the same bits on each run.
struct ScatterSum : Lookup {
  bool distinct;  // No table row has two. If one does, it may get any of them.
  bool adds;      // The sums are added to what the table holds. Never with `distinct`.
};

// Copies `generator` to `state`, then advances `generator`.
struct NextRandomState {
  RandomState *generator, *state;
};

// Element i draws from lane i % 4 of philox(*state, i / 4).
struct Random {
  RandomKind kind;
  Array out;  // Int32 for Integer, else floating.
  int64_t count;
  const RandomState* state;
  int32_t uniform_bits;
  int32_t low;
  uint64_t range;
};

// out[i] = x[i] * scale where element i's word, drawn as by Random, is at least `threshold`, else
// 0.
struct Dropout {
  Array x, out;
  int64_t count;
  const RandomState* state;
  uint32_t threshold;
  float scale;
};

struct Flat : Array {
  int64_t count;
};

// *out = the sum of the squares of all the floating `tensors`, the same bits on each run.
struct SumSquares {
  std::vector<Flat> tensors;
  float* out;
  bool root;  // Gives the sum's square root, even where the sum itself is past float's range.
};

// Multiplies each of the floating `tensors` by *factor, in place.
struct ScaleAll {
  std::vector<Flat> tensors;
  const float* factor;
};

struct AdamTensor {
  Flat weight;
  Array grad;
  float *mean, *square;
  // Optional float copy of a 16-bit weight. An element that does not round to the weight is out of
  // date (the weight was loaded or edited since) and is taken from the weight again.
  float* master;
  Array copy;     // Optional and floating. It gets the new weight, rounded to its own dtype.
  int32_t* step;  // Raised by one before it is used.
};

struct Adam {
  std::vector<AdamTensor> tensors;
  const float* rate;
  const bool* skip;  // Optional. Where it is true nothing changes.
  AdamSettings settings;
  // Optional. Each gradient is multiplied by it as it is read, and rounded to its weight's dtype.
  const float* grad_scale;
};

// X(type). lib/ops asks for these by name.
#define FT_KERNELS(X)        \
  X(Pointwise)               \
  X(Arange)                  \
  X(Reduce)                  \
  X(Cumsum)                  \
  X(TopK)                    \
  X(Matmul)                  \
  X(AddMatmul)               \
  X(GroupedMatmul)           \
  X(Dequantize)              \
  X(QuantizedMatmul)         \
  X(ToFloat8Blocks)          \
  X(Float8Matmul)            \
  X(Softmax)                 \
  X(Norm)                    \
  X(NormBackward)            \
  X(CrossEntropy)            \
  X(CrossEntropyBackward)    \
  X(CrossEntropyAndGradient) \
  X(Rotary)                  \
  X(Sample)                  \
  X(Gather)                  \
  X(ScatterSum)              \
  X(NextRandomState)         \
  X(Random)                  \
  X(Dropout)                 \
  X(SumSquares)              \
  X(ScaleAll)                \
  X(Adam)                    \
  X(AttentionForward)        \
  X(AttentionBackward)       \
  X(AttentionWeights)        \
  X(ClassifyBlocks)          \
  X(ListKeys)                \
  X(CacheAppend)

}  // namespace ft
