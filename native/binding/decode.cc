// From a launch's tensors and numbers to a kernel's parameters. Once these checks pass, a kernel
// that keeps to common/kernels.h stays within its tensors.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "binding/operands.h"

namespace ft {
namespace {

Strided<3> strided3(const TensorView& view) {
  require(view.rank == 3, "a tensor of rank 3");
  return {view, {view.strides[0], view.strides[1], view.strides[2]}};
}

void decode_lines(Arguments& arguments, Lines& lines) {
  const TensorView& x = arguments.tensor();
  lines = {strided3(x), x.sizes[0], x.sizes[1], x.sizes[2]};
}

// Returns the count of elements.
int64_t decode_rows(Arguments& arguments, Rows& rows) {
  const TensorView& x = arguments.tensor();
  require(x.rank >= 1, "a tensor with a last dim");
  rows = {floating(x, x.count()),
          std::accumulate(x.sizes, x.sizes + x.rank - 1, int64_t(1), std::multiplies<>()),
          x.sizes[x.rank - 1]};
  return x.count();
}

void decode_lookup(Arguments& arguments, Lookup& lookup) {
  const TensorView &table = arguments.tensor(), &rows = arguments.tensor();
  lookup.depth = int32_t(arguments.tensors_left());
  require(lookup.depth >= 1 && lookup.depth <= table.rank, "an index for each leading dim");
  lookup.width = std::accumulate(table.sizes + lookup.depth, table.sizes + table.rank, int64_t(1),
                                 std::multiplies<>());
  for (int level = 0; level < lookup.depth; ++level) {
    const TensorView& index = arguments.tensor();
    if (level == 0) lookup.count = index.count();
    lookup.indices[level] = ints(index, lookup.count);
    lookup.sizes[level] = table.sizes[level];
  }
  require(double(lookup.count) * double(lookup.width) == double(rows.count()),
          "a row for each index");
  lookup.table = dense(table, table.count());
  lookup.rows = typed(rows, table.dtype, rows.count());
}

void decode_weight(Arguments& arguments, QuantizedWeight& weight) {
  const TensorView &codes = arguments.tensor(), &scales = arguments.tensor(),
                   &zeros = arguments.optional();
  require(codes.rank == 2 && codes.dtype == (zeros ? kInt : DType::Float8),
          "a matrix of float8 codes, or of 4-bit ones with zeros");
  weight.codes = dense(codes, codes.count());
  weight.n = codes.sizes[0], weight.k = codes.sizes[1] * (zeros ? 8 : 1);
  weight.group = arguments.integer(8, 1 << 30);
  require(weight.k > 0 && weight.k <= 1 << 30 && weight.k % 8 == 0 && weight.group % 8 == 0,
          "rows and groups that are multiples of 8");
  const int64_t count = weight.n * weight.groups();
  weight.scales = floats(scales, count);
  weight.zeros = static_cast<uint8_t*>(typed(zeros, DType::UInt8, count).data);
}

}  // namespace

void decode(Arguments& arguments, Pointwise& kernel) {
  kernel.function = ScalarFunction(arguments.integer(0, kScalarFunctionCount - 1));
  kernel.exact = arguments.flag();
  int inputs = 0;
  with_functor(kernel.function, [&](auto functor) {
    inputs = functor.kInputs;
    require(functor.kExact || !kernel.exact, "a function that has an integer form");
  });

  require(
      !arguments.has(DType::Float8) || (kernel.function == ScalarFunction::copy && !kernel.exact),
      "float8 only in a copy, by way of float");

  const TensorView& out = arguments.tensor();
  TensorView views[4] = {out};
  for (int i = 0; i < inputs; ++i) {
    const TensorView& input = views[1 + i] = arguments.optional();
    if (input) {
      require(std::equal(out.sizes, out.sizes + out.rank, input.sizes, input.sizes + input.rank),
              "operands of one shape");
      require(!kernel.exact || !is_floating(input.dtype), "integer operands");
    } else {
      kernel.constants[i] =
          kernel.exact ? double(arguments.integer(INT32_MIN, INT32_MAX)) : arguments.number();
    }
  }

  Strided<kMaxRank>* operands[] = {&kernel.out, &kernel.inputs[0], &kernel.inputs[1],
                                   &kernel.inputs[2]};
  for (int i = 0; i < 4; ++i) *operands[i] = {views[i], {views[i] ? 1 : 0}};
  int order[kMaxRank];
  std::iota(order, order + out.rank, 0);
  std::stable_sort(order, order + out.rank,
                   [&](int a, int b) { return out.strides[a] > out.strides[b]; });
  kernel.sizes[0] = std::min<int64_t>(out.count(), 1);
  for (int place = 0; place < out.rank && out.count() > 0; ++place) {
    const int dim = order[place];
    if (out.sizes[dim] == 1) continue;
    bool merges = kernel.rank > 0;
    for (int i = 0; i < 4 && merges; ++i) {
      merges = operands[i]->strides[kernel.rank - 1] == views[i].strides[dim] * out.sizes[dim];
    }
    if (!merges) kernel.sizes[kernel.rank++] = 1;
    kernel.sizes[kernel.rank - 1] *= out.sizes[dim];
    for (int i = 0; i < 4; ++i) operands[i]->strides[kernel.rank - 1] = views[i].strides[dim];
  }
  kernel.rank = std::max(kernel.rank, 1);
}

void decode(Arguments& arguments, Arange& kernel) {
  const TensorView& out = arguments.tensor();
  kernel = {dense(out, out.count()), out.count(), arguments.number(), arguments.number()};
  const auto fits = [](double value) { return value >= INT32_MIN && value <= INT32_MAX; };
  require(is_floating(out.dtype) ||
              (out.dtype == kInt && fits(kernel.start) &&
               fits(kernel.start + double(std::max<int64_t>(kernel.count - 1, 0)) * kernel.step)),
          "a range that its dtype holds");
}

void decode(Arguments& arguments, Reduce& kernel) {
  decode_lines(arguments, kernel);
  kernel.kind = Reduce::Kind(arguments.integer(Reduce::Sum, Reduce::ArgMax));
  kernel.scale = float(arguments.number());
  require(kernel.length > 0 || kernel.kind == Reduce::Sum, "something to choose from");
  require(kernel.length <= INT32_MAX || kernel.kind != Reduce::ArgMax, "positions that fit int32");
  const TensorView& out = arguments.tensor();
  const int64_t count = kernel.outer * kernel.inner;
  kernel.out = kernel.kind == Reduce::ArgMax ? typed(out, kInt, count)
               : kernel.kind != Reduce::Sum  ? typed(out, kernel.x.dtype, count)
               : is_floating(kernel.x.dtype) ? floating(out, count)
                                             : typed(out, kInt, count);
}

void decode(Arguments& arguments, Cumsum& kernel) {
  decode_lines(arguments, kernel);
  kernel.out = typed(arguments.tensor(), is_floating(kernel.x.dtype) ? kernel.x.dtype : kInt,
                     kernel.outer * kernel.length * kernel.inner);
  kernel.reverse = arguments.flag();
}

void decode(Arguments& arguments, TopK& kernel) {
  decode_lines(arguments, kernel);
  require(kernel.length <= INT32_MAX, "positions that fit int32");
  kernel.k = arguments.integer(0, kernel.length);
  const int64_t count = kernel.outer * kernel.k * kernel.inner;
  kernel.values = typed(arguments.tensor(), kernel.x.dtype, count);
  kernel.indices = ints(arguments.tensor(), count);
}

void decode_product(Arguments& arguments, Matmul& kernel) {
  const TensorView &a = arguments.tensor(), &b = arguments.tensor(), &bias = arguments.optional(),
                   &out = arguments.tensor();
  kernel.a = strided3(a);
  kernel.b = strided3(b);
  kernel.batch = a.sizes[0], kernel.m = a.sizes[1], kernel.k = a.sizes[2], kernel.n = b.sizes[2];
  require(is_floating(a.dtype) && b.dtype == a.dtype, "floating operands of one dtype");
  require(b.has_shape({kernel.batch, kernel.k, kernel.n}) &&
              out.has_shape({kernel.batch, kernel.m, kernel.n}),
          "matrices that agree");
  kernel.bias = typed(bias, a.dtype, kernel.n);
  kernel.out = dense(out, out.count());
}

void decode(Arguments& arguments, Matmul& kernel) {
  decode_product(arguments, kernel);
  require(kernel.out.dtype == kernel.a.dtype, "a result in the operands' dtype");
}

void decode(Arguments& arguments, Dequantize& kernel) {
  decode_weight(arguments, kernel);
  kernel.out = floating(arguments.tensor(), kernel.n * kernel.k);
}

void decode(Arguments& arguments, QuantizedMatmul& kernel) {
  decode_weight(arguments, kernel);
  const TensorView &x = arguments.tensor(), &bias = arguments.optional(), &out = arguments.tensor();
  kernel.m = x.count() / kernel.k;
  require(double(kernel.m) * double(kernel.n) == double(out.count()), "matrices that agree");
  kernel.x = floating(x, kernel.m * kernel.k);
  kernel.bias = typed(bias, x.dtype, kernel.n);
  kernel.out = typed(out, x.dtype, out.count());
}

void decode(Arguments& arguments, Softmax& kernel) {
  const int64_t count = decode_rows(arguments, kernel);
  kernel.out = floating(arguments.tensor(), count);
  kernel.log = arguments.flag();
}

void decode(Arguments& arguments, Norm& kernel) {
  const int64_t count = decode_rows(arguments, kernel);
  kernel.weight = floating(arguments.optional(), kernel.columns);
  kernel.bias = floating(arguments.optional(), kernel.columns);
  kernel.out = floating(arguments.tensor(), count);
  kernel.rstd = floats(arguments.tensor(), kernel.rows);
  kernel.mean = floats(arguments.optional(), kernel.rows);
  kernel.epsilon = float(arguments.number());
}

void decode(Arguments& arguments, NormBackward& kernel) {
  const int64_t count = decode_rows(arguments, kernel);
  kernel.d_out = floating(arguments.tensor(), count);
  kernel.weight = floating(arguments.optional(), kernel.columns);
  kernel.rstd = floats(arguments.tensor(), kernel.rows);
  kernel.mean = floats(arguments.optional(), kernel.rows);
  kernel.dx = floating(arguments.tensor(), count);
  kernel.d_weight = floating(arguments.optional(), kernel.columns);
  kernel.d_bias = floating(arguments.optional(), kernel.columns);
}

void decode(Arguments& arguments, CrossEntropy& kernel) {
  decode_rows(arguments, kernel);
  kernel.targets = ints(arguments.tensor(), kernel.rows);
  kernel.losses = floats(arguments.tensor(), kernel.rows);
  kernel.lse = floats(arguments.tensor(), kernel.rows);
  kernel.residuals = floats(arguments.tensor(), kernel.rows);
  kernel.ignore_index = int32_t(arguments.integer(INT32_MIN, INT32_MAX));
}

void decode(Arguments& arguments, CrossEntropyBackward& kernel) {
  const int64_t count = decode_rows(arguments, kernel);
  kernel.targets = ints(arguments.tensor(), kernel.rows);
  kernel.d_losses = floats(arguments.tensor(), kernel.rows);
  kernel.lse = floats(arguments.tensor(), kernel.rows);
  kernel.dx = floating(arguments.tensor(), count);
  kernel.residuals = floats(arguments.tensor(), kernel.rows);
  kernel.ignore_index = int32_t(arguments.integer(INT32_MIN, INT32_MAX));
}

void decode(Arguments& arguments, Rotary& kernel) {
  const TensorView &x = arguments.tensor(), &cos = arguments.tensor(), &sin = arguments.tensor(),
                   &out = arguments.tensor();
  require(x.rank == 4 && cos.rank == 4 && is_floating(x.dtype) && out.dtype == x.dtype &&
              cos.dtype == kFloat && sin.dtype == kFloat,
          "floating heads, and float angles");
  kernel.dims = x.sizes[3], kernel.pairs = cos.sizes[3];
  require(2 * kernel.pairs <= kernel.dims, "no more pairs than a head has");
  for (const TensorView* view : {&x, &cos, &sin, &out}) {
    const int64_t last = view == &x || view == &out ? kernel.dims : kernel.pairs;
    require(view->has_shape({x.sizes[0], x.sizes[1], x.sizes[2], last}) && view->strides[3] == 1,
            "dense dims for each head");
  }
  require(std::equal(cos.strides, cos.strides + 3, sin.strides), "sines laid out as the cosines");
  require(*std::max_element(x.sizes, x.sizes + 4) <= INT32_MAX, "sizes below 2^31");
  kernel.x = {x, {x.strides[0], x.strides[1], x.strides[2]}};
  kernel.out = {out, {out.strides[0], out.strides[1], out.strides[2]}};
  kernel.cos = static_cast<float*>(cos.data), kernel.sin = static_cast<float*>(sin.data);
  std::copy_n(cos.strides, 3, kernel.angle_strides);
  std::copy_n(x.sizes, 3, kernel.sizes);
  kernel.interleaved = arguments.flag();
  kernel.direction = arguments.flag() ? -1.f : 1.f;
}

void decode(Arguments& arguments, Sample& kernel) {
  const TensorView& logits = arguments.tensor();
  kernel.rows = logits.sizes[0], kernel.classes = logits.sizes[1];
  require(logits.rank == 2 && kernel.classes <= Sample::kMostClasses,
          "rows of at most 2^24 logits");
  kernel.logits = floats(logits, logits.count());
  kernel.settings = reinterpret_cast<Sample::Settings*>(
      floats(arguments.tensor(), kernel.rows * sizeof(Sample::Settings) / sizeof(float)));
  kernel.out = ints(arguments.tensor(), kernel.rows);
}

void decode(Arguments& arguments, Gather& kernel) { decode_lookup(arguments, kernel); }

void decode(Arguments& arguments, ScatterSum& kernel) {
  decode_lookup(arguments, kernel);
  require(is_floating(kernel.table.dtype), "a floating table");
}

void decode(Arguments& arguments, NextRandomState& kernel) {
  kernel = {random_state(arguments.tensor()), random_state(arguments.tensor())};
}

void decode(Arguments& arguments, Random& kernel) {
  kernel.state = random_state(arguments.tensor());
  kernel.kind = Random::Kind(arguments.integer(Random::Uniform, Random::Integer));
  const TensorView& out = arguments.tensor();
  kernel.count = out.count();
  kernel.out =
      kernel.kind == Random::Integer ? typed(out, kInt, kernel.count) : floating(out, kernel.count);
  kernel.uniform_bits = out.dtype == DType::BFloat16 ? 8 : out.dtype == DType::Float16 ? 11 : 24;
  if (kernel.kind != Random::Integer) return;
  kernel.low = int32_t(arguments.integer(INT32_MIN, INT32_MAX));
  kernel.range = arguments.integer(int64_t(kernel.low) + 1, int64_t(INT32_MAX) + 1) - kernel.low;
}

void decode(Arguments& arguments, Dropout& kernel) {
  const Flat x = flat(arguments.tensor());
  kernel.x = x;
  kernel.count = x.count;
  kernel.state = random_state(arguments.tensor());
  kernel.out = typed(arguments.tensor(), x.dtype, x.count);
  decode_probability(arguments, kernel.threshold, kernel.scale);
}

void decode(Arguments& arguments, SumSquares& kernel) {
  kernel.out = floats(arguments.tensor(), 1);
  kernel.root = arguments.flag();
  while (arguments.tensors_left()) kernel.tensors.push_back(flat(arguments.tensor()));
}

void decode(Arguments& arguments, ScaleAll& kernel) {
  kernel.factor = floats(arguments.tensor(), 1);
  while (arguments.tensors_left()) kernel.tensors.push_back(flat(arguments.tensor()));
}

void decode(Arguments& arguments, Adam& kernel) {
  kernel.rate = floats(arguments.tensor(), 1);
  kernel.skip = static_cast<const bool*>(typed(arguments.optional(), DType::Bool, 1).data);
  kernel.settings = {float(1 - arguments.number()), float(1 - arguments.number()),
                     float(arguments.number()), float(arguments.number()), arguments.flag()};
  while (arguments.tensors_left()) {
    const Flat weight = flat(arguments.tensor());
    kernel.tensors.push_back(
        {weight, floating(arguments.tensor(), weight.count),
         floats(arguments.tensor(), weight.count), floats(arguments.tensor(), weight.count),
         floats(arguments.optional(), weight.count), ints(arguments.tensor(), 1)});
  }
}

}  // namespace ft
