// From a launch's arguments to a kernel's parameters. Once these checks pass, a kernel
// that keeps to common/kernels.h stays within its tensors.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "binding/operands.h"

namespace ft {
namespace {

Strided<3> strided3(const TensorView& view) {
  require(view.rank == 3, "a tensor of rank 3");
  return {view, {view.strides[0], view.strides[1], view.strides[2]}};
}

void decode_lines(const TensorView& x, Lines& lines) {
  lines = {strided3(x), x.sizes[0], x.sizes[1], x.sizes[2]};
}

// Returns the count of elements.
int64_t decode_rows(const TensorView& x, Rows& rows) {
  require(x.rank >= 1, "a tensor with a last dim");
  rows = {floating(x, x.count()),
          std::accumulate(x.sizes, x.sizes + x.rank - 1, int64_t(1), std::multiplies<>()),
          x.sizes[x.rank - 1]};
  return x.count();
}

template <class Arguments>
void decode_lookup(const Arguments& given, Lookup& lookup) {
  const TensorView &table = given.table, &rows = given.rows;
  lookup.depth = int32_t(given.indices.size());
  require(lookup.depth >= 1 && lookup.depth <= table.rank, "an index for each leading dim");
  lookup.width = std::accumulate(table.sizes + lookup.depth, table.sizes + table.rank, int64_t(1),
                                 std::multiplies<>());
  lookup.count = given.indices[0].count();
  for (int level = 0; level < lookup.depth; ++level) {
    lookup.indices[level] = ints(given.indices[level], lookup.count);
    lookup.sizes[level] = table.sizes[level];
  }
  require(double(lookup.count) * double(lookup.width) == double(rows.count()),
          "a row for each index");
  lookup.table = dense(table, table.count());
  lookup.rows = typed(rows, table.dtype, rows.count());
}

void decode_weight(const args::Weight& given, QuantizedWeight& weight) {
  const TensorView &codes = given.codes, &scales = given.scales, &zeros = given.zeros;
  require(codes.rank == 2 && codes.dtype == (zeros ? kInt : DType::Float8),
          "a matrix of float8 codes, or of 4-bit ones with zeros");
  weight.codes = dense(codes, codes.count());
  weight.n = codes.sizes[0], weight.k = codes.sizes[1] * (zeros ? 8 : 1);
  weight.group = bounded(given.group_size, 8, 1 << 30);
  require(weight.k > 0 && weight.k <= 1 << 30 && weight.k % 8 == 0 && weight.group % 8 == 0,
          "rows and groups that are multiples of 8");
  const int64_t count = weight.n * weight.groups();
  weight.scales = floats(scales, count);
  weight.zeros = static_cast<uint8_t*>(typed(zeros, DType::UInt8, count).data);
}

Float8Blocks decode_blocks(const args::Float8Blocks& given, int64_t lines, int64_t length) {
  constexpr int64_t kPadding = Float8Blocks::kPadding;
  Float8Blocks blocks{nullptr, nullptr, round_up(lines, kPadding), round_up(length, kPadding),
                      given.has_squares};
  require(given.codes.has_shape({blocks.lines, blocks.length}), "a code for each padded element");
  blocks.codes = static_cast<Float8*>(typed(given.codes, DType::Float8, given.codes.count()).data);
  blocks.scales = floats(given.scales, blocks.count_scales());
  return blocks;
}

}  // namespace

void decode(const args::Pointwise& given, Pointwise& kernel) {
  kernel.function = given.fn;
  kernel.exact = given.exact;
  const int inputs = inputs_of(given.fn, given.exact);
  require(int(given.inputs.size()) == inputs, "an input for each operand");
  require(!given.reader.has_read_float8() || (given.fn == ScalarFunction::copy && !given.exact),
          "float8 only in a copy, by way of float");

  const TensorView& out = given.out;
  TensorView views[4] = {out};
  for (int i = 0; i < inputs; ++i) {
    const auto& [input, number] = given.inputs[i];
    views[1 + i] = input;
    if (input) {
      require(std::equal(out.sizes, out.sizes + out.rank, input.sizes, input.sizes + input.rank),
              "operands of one shape");
      require(!kernel.exact || !is_floating(input.dtype), "integer operands");
    } else {
      kernel.constants[i] = kernel.exact ? int32_of(number) : number;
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

void decode(const args::Arange& given, Arange& kernel) {
  const TensorView& out = given.out;
  kernel = {dense(out, out.count()), out.count(), given.start, given.step};
  const auto fits = [](double value) { return value >= INT32_MIN && value <= INT32_MAX; };
  require(is_floating(out.dtype) ||
              (out.dtype == kInt && fits(kernel.start) &&
               fits(kernel.start + double(std::max<int64_t>(kernel.count - 1, 0)) * kernel.step)),
          "a range that its dtype holds");
}

void decode(const args::Reduce& given, Reduce& kernel) {
  decode_lines(given.x, kernel);
  kernel.kind = given.kind;
  kernel.scale = float(given.scale);
  require(kernel.length > 0 || kernel.kind == ReduceKind::Sum, "something to choose from");
  require(kernel.length <= INT32_MAX || kernel.kind != ReduceKind::ArgMax,
          "positions that fit int32");
  const TensorView& out = given.out;
  const int64_t count = kernel.outer * kernel.inner;
  kernel.out = kernel.kind == ReduceKind::ArgMax ? typed(out, kInt, count)
               : kernel.kind != ReduceKind::Sum  ? typed(out, kernel.x.dtype, count)
               : is_floating(kernel.x.dtype)     ? floating(out, count)
                                                 : typed(out, kInt, count);
}

void decode(const args::Cumsum& given, Cumsum& kernel) {
  decode_lines(given.x, kernel);
  kernel.out = typed(given.out, is_floating(kernel.x.dtype) ? kernel.x.dtype : kInt,
                     kernel.outer * kernel.length * kernel.inner);
  kernel.reverse = given.reverse;
}

void decode(const args::TopK& given, TopK& kernel) {
  decode_lines(given.x, kernel);
  require(kernel.length <= INT32_MAX, "positions that fit int32");
  kernel.k = bounded(given.k, 0, int32_t(kernel.length));
  const int64_t count = kernel.outer * kernel.k * kernel.inner;
  kernel.values = typed(given.values, kernel.x.dtype, count);
  kernel.indices = ints(given.indices, count);
}

void decode_product(const args::Matmul& given, Matmul& kernel) {
  const TensorView &a = given.a, &b = given.b, &bias = given.bias, &out = given.out;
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

void decode(const args::Matmul& given, Matmul& kernel) {
  decode_product(given, kernel);
  require(kernel.out.dtype == kernel.a.dtype, "a result in the operands' dtype");
}

void decode(const args::AddMatmul& given, AddMatmul& kernel) {
  decode_product(given.product, kernel);
  require(!kernel.bias.data && (kernel.out.dtype == kernel.a.dtype || kernel.out.dtype == kFloat),
          "no bias, and a total in the operands' dtype or in float");
  kernel.adds = true;
}

// Gives b's depth, and corrects a's sizes, as they are once the rows have been looked up.
int64_t decode_lookup(const args::GroupedMatmul& given, GroupedMatmul& kernel) {
  int64_t b_depth = given.b.sizes[1];
  kernel.indices = nullptr, kernel.looks_up_b = bool(given.rows_of_b);
  if (!given.rows_of_a && !given.rows_of_b) return b_depth;
  require(!given.rows_of_b || (kernel.along_depth && !given.rows_of_a),
          "one lookup, of grouped rows");
  const TensorView& indices = kernel.looks_up_b ? given.rows_of_b : given.rows_of_a;
  const TensorView& table = kernel.looks_up_b ? given.b : given.a;
  int64_t& places = kernel.looks_up_b ? b_depth : kernel.along_depth ? kernel.k : kernel.m;
  kernel.table_rows = std::exchange(places, indices.count());
  kernel.indices = ints(indices, places);
  const int64_t pitch = std::max({table.strides[1], table.strides[2],
                                  table.count() / std::max<int64_t>(kernel.table_rows, 1) + 8});
  require(table.count() > 0 && kernel.table_rows <= 1 << 30 &&
              pitch < (int64_t(1) << 34) / kernel.table_rows,
          "a table of fewer than 2^34 elements, and not empty");
  return b_depth;
}

void decode(const args::GroupedMatmul& given, GroupedMatmul& kernel) {
  const TensorView &a = given.a, &b = given.b, &out = given.out;
  kernel.a = strided3(a);
  kernel.b = strided3(b);
  kernel.along_depth = out.rank == 3;
  kernel.batch = given.ends.count();
  kernel.m = a.sizes[1], kernel.k = a.sizes[2], kernel.n = b.sizes[2];
  const int64_t b_depth = decode_lookup(given, kernel);
  require(is_floating(a.dtype) && b.dtype == a.dtype &&
              (out.dtype == a.dtype || (kernel.along_depth && out.dtype == kFloat)),
          "floating tensors of one dtype");
  require(std::max({kernel.batch, kernel.m, kernel.k, kernel.n}) <= 1 << 30, "dims of up to 2^30");
  require(
      a.sizes[0] == 1 && b_depth == kernel.k &&
          (kernel.along_depth
               ? b.sizes[0] == 1 && !given.bias && out.has_shape({kernel.batch, kernel.m, kernel.n})
               : b.sizes[0] == kernel.batch && out.has_shape({kernel.m, kernel.n})),
      "matrices that agree");
  kernel.bias = typed(given.bias, a.dtype, kernel.batch * kernel.n);
  kernel.ends = ints(given.ends, kernel.batch);
  kernel.out = dense(out, out.count());
}

void decode(const args::Dequantize& given, Dequantize& kernel) {
  decode_weight(given.weight, kernel);
  kernel.out = floating(given.out, kernel.n * kernel.k);
}

void decode(const args::QuantizedMatmul& given, QuantizedMatmul& kernel) {
  decode_weight(given.weight, kernel);
  const TensorView &x = given.x, &bias = given.bias, &out = given.out;
  kernel.m = x.count() / kernel.k;
  require(double(kernel.m) * double(kernel.n) == double(out.count()), "matrices that agree");
  kernel.x = floating(x, kernel.m * kernel.k);
  kernel.bias = typed(bias, x.dtype, kernel.n);
  kernel.out = typed(out, x.dtype, out.count());
}

void decode(const args::ToFloat8Blocks& given, ToFloat8Blocks& kernel) {
  require(given.x.rank == 2, "a matrix");
  const int64_t rows = given.x.sizes[0], columns = given.x.sizes[1];
  kernel = {floating(given.x, given.x.count()), rows, columns, {}, {}};
  if (given.by_row) kernel.by_row = decode_blocks(*given.by_row, rows, columns);
  if (given.by_column) kernel.by_column = decode_blocks(*given.by_column, columns, rows);
}

void decode(const args::Float8Matmul& given, Float8Matmul& kernel) {
  const TensorView& out = given.out;
  require(out.rank >= 1 && out.count() > 0 && given.a.codes.rank == 2 && given.a.codes.count() > 0,
          "matrices that are not empty");
  require(out.dtype == DType::BFloat16 || (out.dtype == DType::Float32 && !given.bias),
          "a result in bfloat16, or in float32 with no bias");
  kernel.n = out.sizes[out.rank - 1], kernel.m = out.count() / kernel.n;
  kernel.a = decode_blocks(given.a, kernel.m, given.a.codes.sizes[1]);
  kernel.b = decode_blocks(given.b, kernel.n, kernel.a.length);
  require(kernel.a.has_squares != kernel.b.has_squares, "squares in just one operand");
  kernel.bias = typed(given.bias, out.dtype, kernel.n);
  kernel.out = dense(out, out.count());
}

void decode(const args::Softmax& given, Softmax& kernel) {
  const int64_t count = decode_rows(given.x, kernel);
  kernel.out = floating(given.out, count);
  kernel.log = given.log;
}

void decode(const args::Norm& given, Norm& kernel) {
  const int64_t count = decode_rows(given.x, kernel);
  kernel.weight = floating(given.weight, kernel.columns);
  kernel.bias = floating(given.bias, kernel.columns);
  kernel.out = floating(given.out, count);
  kernel.rstd = floats(given.rstd, kernel.rows);
  kernel.mean = floats(given.mean, kernel.rows);
  kernel.epsilon = float(given.eps);
}

void decode(const args::NormBackward& given, NormBackward& kernel) {
  const int64_t count = decode_rows(given.x, kernel);
  kernel.d_out = floating(given.d_out, count);
  kernel.weight = floating(given.weight, kernel.columns);
  kernel.rstd = floats(given.rstd, kernel.rows);
  kernel.mean = floats(given.mean, kernel.rows);
  kernel.dx = floating(given.dx, count);
  kernel.d_weight = floating(given.d_weight, kernel.columns);
  kernel.d_bias = floating(given.d_bias, kernel.columns);
}

void decode(const args::CrossEntropy& given, CrossEntropy& kernel) {
  decode_rows(given.logits, kernel);
  kernel.targets = ints(given.targets, kernel.rows);
  kernel.losses = floats(given.losses, kernel.rows);
  kernel.lse = floats(given.lse, kernel.rows);
  kernel.residuals = floats(given.residuals, kernel.rows);
  kernel.ignore_index = given.ignore_index;
}

void decode(const args::CrossEntropyBackward& given, CrossEntropyBackward& kernel) {
  const int64_t count = decode_rows(given.logits, kernel);
  kernel.targets = ints(given.targets, kernel.rows);
  kernel.d_losses = floats(given.d_losses, kernel.rows);
  kernel.lse = floats(given.lse, kernel.rows);
  kernel.dx = typed(given.d_logits, kernel.x.dtype, count);
  kernel.residuals = floats(given.residuals, kernel.rows);
  kernel.ignore_index = given.ignore_index;
}

void decode(const args::CrossEntropyAndGradient& given, CrossEntropyAndGradient& kernel) {
  const CrossEntropy& loss = kernel.loss;
  decode(given.loss, kernel.loss);
  kernel.gradient = {loss,
                     loss.targets,
                     floats(given.d_losses, loss.rows),
                     loss.lse,
                     loss.residuals,
                     typed(given.d_logits, loss.x.dtype, loss.rows * loss.columns),
                     loss.ignore_index};
}

void decode(const args::Rotary& given, Rotary& kernel) {
  const TensorView &x = given.x, &cos = given.cos, &sin = given.sin, &out = given.out;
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
  kernel.interleaved = given.interleaved;
  kernel.direction = given.backwards ? -1.f : 1.f;
}

void decode(const args::Sample& given, Sample& kernel) {
  const TensorView& logits = given.logits;
  kernel.rows = logits.sizes[0], kernel.classes = logits.sizes[1];
  require(logits.rank == 2 && kernel.classes <= Sample::kMostClasses,
          "rows of at most 2^24 logits");
  kernel.logits = floats(logits, logits.count());
  kernel.settings = reinterpret_cast<Sample::Settings*>(
      floats(given.settings, kernel.rows * sizeof(Sample::Settings) / sizeof(float)));
  kernel.out = ints(given.out, kernel.rows);
}

void decode(const args::Gather& given, Gather& kernel) { decode_lookup(given, kernel); }

void decode(const args::ScatterSum& given, ScatterSum& kernel) {
  decode_lookup(given, kernel);
  require(is_floating(kernel.table.dtype), "a floating table");
  kernel.distinct = given.distinct, kernel.adds = given.adds;
  require(!kernel.adds || (!kernel.distinct && kernel.table.dtype == kFloat),
          "a float32 table to add to");
}

void decode(const args::NextRandomState& given, NextRandomState& kernel) {
  kernel = {random_state(given.generator), random_state(given.state)};
}

void decode(const args::Random& given, Random& kernel) {
  kernel.state = random_state(given.state);
  kernel.kind = given.kind;
  const TensorView& out = given.out;
  kernel.count = out.count();
  kernel.out = kernel.kind == RandomKind::Integer ? typed(out, kInt, kernel.count)
                                                  : floating(out, kernel.count);
  kernel.uniform_bits = out.dtype == DType::BFloat16 ? 8 : out.dtype == DType::Float16 ? 11 : 24;
  if (kernel.kind != RandomKind::Integer) return;
  const int64_t low = kernel.low = int32_of(needed(given.low));
  kernel.range = whole(needed(given.high), low + 1, int64_t(INT32_MAX) + 1, "an upper bound") - low;
}

void decode(const args::Dropout& given, Dropout& kernel) {
  const Flat x = flat(given.x);
  kernel.x = x;
  kernel.count = x.count;
  kernel.state = random_state(given.state);
  kernel.out = typed(given.out, x.dtype, x.count);
  decode_probability(given.p, kernel.threshold, kernel.scale);
}

void decode(const args::SumSquares& given, SumSquares& kernel) {
  kernel.out = floats(given.out, 1);
  kernel.root = given.root;
  for (const TensorView& tensor : given.tensors) kernel.tensors.push_back(flat(tensor));
}

void decode(const args::ScaleAll& given, ScaleAll& kernel) {
  kernel.factor = floats(given.factor, 1);
  for (const TensorView& tensor : given.tensors) kernel.tensors.push_back(flat(tensor));
}

void decode(const args::Adam& given, Adam& kernel) {
  kernel.rate = floats(given.lr, 1);
  kernel.skip = static_cast<const bool*>(typed(given.skip, DType::Bool, 1).data);
  kernel.grad_scale = floats(given.grad_scale, 1);
  kernel.settings = {float(1 - given.beta1), float(1 - given.beta2), float(given.eps),
                     float(given.weight_decay), given.decoupled};
  for (const args::AdamTensor& one : given.tensors) {
    const int64_t count = one.weight.count();
    require(!one.copy || one.weight.dtype == kFloat, "a copy only of a float32 weight");
    kernel.tensors.push_back({flat(one.weight), floating(one.grad, count), floats(one.mean, count),
                              floats(one.square, count), floats(one.master, count),
                              floating(one.copy, count), ints(one.step, 1)});
  }
}

}  // namespace ft
