// Written by `npm run generate` from lib/backend/kernels/declarations.ts. Do not edit it.
// clang-format off
#pragma once

#include "binding/reader.h"

namespace ft::args {

struct Weight {
  Reader& reader;
  TensorView codes = reader.read<TensorView>();
  TensorView scales = reader.read<TensorView>();
  OptionalTensor zeros = reader.read<OptionalTensor>();
  int32_t group_size = reader.read<int32_t>();
};

struct Float8Blocks {
  Reader& reader;
  TensorView codes = reader.read<TensorView>();
  TensorView scales = reader.read<TensorView>();
  bool has_squares = reader.read<bool>();
};

struct AdamTensor {
  Reader& reader;
  TensorView weight = reader.read<TensorView>();
  TensorView grad = reader.read<TensorView>();
  TensorView mean = reader.read<TensorView>();
  TensorView square = reader.read<TensorView>();
  OptionalTensor master = reader.read<OptionalTensor>();
  OptionalTensor copy = reader.read<OptionalTensor>();
  TensorView step = reader.read<TensorView>();
};

struct Step {
  Reader& reader;
  StepKind kind = reader.read<StepKind>();
  bool exact = reader.read<bool>();
  std::vector<int32_t> operands = reader.read<std::vector<int32_t>>();
  std::optional<int32_t> dim = reader.read<std::optional<int32_t>>();
  std::optional<double> value = reader.read<std::optional<double>>();
  std::optional<ScalarFunction> fn = reader.read<std::optional<ScalarFunction>>();
  std::optional<int32_t> tensor = reader.read<std::optional<int32_t>>();
  std::optional<int32_t> count = reader.read<std::optional<int32_t>>();
  std::optional<DType> dtype = reader.read<std::optional<DType>>();
  std::optional<ModInput> input = reader.read<std::optional<ModInput>>();
};

struct Parameter {
  Reader& reader;
  ParameterKind kind = reader.read<ParameterKind>();
  std::optional<Operand> value = reader.read<std::optional<Operand>>();
};

struct Sequences {
  Reader& reader;
  OptionalTensor cu_seqlens_q = reader.read<OptionalTensor>();
  OptionalTensor cu_seqlens_kv = reader.read<OptionalTensor>();
  OptionalTensor kv_lengths = reader.read<OptionalTensor>();
  OptionalTensor kv_starts = reader.read<OptionalTensor>();
};

struct Attention {
  Reader& reader;
  TensorView q = reader.read<TensorView>();
  TensorView k = reader.read<TensorView>();
  TensorView v = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
  OptionalTensor lse = reader.read<OptionalTensor>();
  OptionalTensor lse_residual = reader.read<OptionalTensor>();
  OptionalTensor block_table = reader.read<OptionalTensor>();
  Sequences sequences = reader.read<Sequences>();
  OptionalTensor segment_ids_q = reader.read<OptionalTensor>();
  OptionalTensor segment_ids_kv = reader.read<OptionalTensor>();
  OptionalTensor alibi_slopes = reader.read<OptionalTensor>();
  OptionalTensor sinks = reader.read<OptionalTensor>();
  OptionalTensor bias = reader.read<OptionalTensor>();
  OptionalTensor rng_state = reader.read<OptionalTensor>();
  AttentionPath path = reader.read<AttentionPath>();
  int32_t left = reader.read<int32_t>();
  int32_t right = reader.read<int32_t>();
  bool top_left = reader.read<bool>();
  double scale = reader.read<double>();
  double softcap = reader.read<double>();
  double dropout = reader.read<double>();
  int32_t batch_offset = reader.read<int32_t>();
  int32_t head_offset = reader.read<int32_t>();
};

struct ModTable {
  Reader& reader;
  TensorView values = reader.read<TensorView>();
  OptionalTensor gradient = reader.read<OptionalTensor>();
};

struct ModPartial {
  Reader& reader;
  int32_t load = reader.read<int32_t>();
  int32_t derivative = reader.read<int32_t>();
};

struct Mod {
  Reader& reader;
  std::vector<Step> steps = reader.read<std::vector<Step>>();
  std::vector<ModTable> tables = reader.read<std::vector<ModTable>>();
  int32_t value = reader.read<int32_t>();
  std::optional<int32_t> slope = reader.read<std::optional<int32_t>>();
  std::vector<ModPartial> partials = reader.read<std::vector<ModPartial>>();
};

struct BlockTable {
  Reader& reader;
  TensorView kinds = reader.read<TensorView>();
  int32_t queries = reader.read<int32_t>();
  int32_t keys = reader.read<int32_t>();
};

struct Mods {
  Reader& reader;
  std::optional<Mod> score = reader.read<std::optional<Mod>>();
  std::optional<Mod> mask = reader.read<std::optional<Mod>>();
  std::optional<BlockTable> blocks = reader.read<std::optional<BlockTable>>();
  std::vector<int32_t> kernels = reader.read<std::vector<int32_t>>();
  bool decodes = reader.read<bool>();
};

struct Pointwise {
  Reader& reader;
  ScalarFunction fn = reader.read<ScalarFunction>();
  bool exact = reader.read<bool>();
  TensorView out = reader.read<TensorView>();
  std::vector<Operand> inputs = reader.read<std::vector<Operand>>();
};

struct Arange {
  Reader& reader;
  TensorView out = reader.read<TensorView>();
  double start = reader.read<double>();
  double step = reader.read<double>();
};

struct Reduce {
  Reader& reader;
  ReduceKind kind = reader.read<ReduceKind>();
  TensorView x = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
  double scale = reader.read<double>();
};

struct Cumsum {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
  bool reverse = reader.read<bool>();
};

struct TopK {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  TensorView values = reader.read<TensorView>();
  TensorView indices = reader.read<TensorView>();
  int64_t k = reader.read<int64_t>();
};

struct Matmul {
  Reader& reader;
  TensorView a = reader.read<TensorView>();
  TensorView b = reader.read<TensorView>();
  OptionalTensor bias = reader.read<OptionalTensor>();
  TensorView out = reader.read<TensorView>();
};

struct AddMatmul {
  Reader& reader;
  Matmul product = reader.read<Matmul>();
};

struct GroupedMatmul {
  Reader& reader;
  TensorView a = reader.read<TensorView>();
  TensorView b = reader.read<TensorView>();
  OptionalTensor rows_of_a = reader.read<OptionalTensor>();
  OptionalTensor rows_of_b = reader.read<OptionalTensor>();
  OptionalTensor bias = reader.read<OptionalTensor>();
  TensorView ends = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
};

struct Dequantize {
  Reader& reader;
  Weight weight = reader.read<Weight>();
  TensorView out = reader.read<TensorView>();
};

struct QuantizedMatmul {
  Reader& reader;
  Weight weight = reader.read<Weight>();
  TensorView x = reader.read<TensorView>();
  OptionalTensor bias = reader.read<OptionalTensor>();
  TensorView out = reader.read<TensorView>();
};

struct ToFloat8Blocks {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  std::optional<Float8Blocks> by_row = reader.read<std::optional<Float8Blocks>>();
  std::optional<Float8Blocks> by_column = reader.read<std::optional<Float8Blocks>>();
};

struct Float8Matmul {
  Reader& reader;
  Float8Blocks a = reader.read<Float8Blocks>();
  Float8Blocks b = reader.read<Float8Blocks>();
  OptionalTensor bias = reader.read<OptionalTensor>();
  TensorView out = reader.read<TensorView>();
};

struct Softmax {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
  bool log = reader.read<bool>();
};

struct Norm {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  OptionalTensor weight = reader.read<OptionalTensor>();
  OptionalTensor bias = reader.read<OptionalTensor>();
  TensorView out = reader.read<TensorView>();
  TensorView rstd = reader.read<TensorView>();
  OptionalTensor mean = reader.read<OptionalTensor>();
  double eps = reader.read<double>();
};

struct NormBackward {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  TensorView d_out = reader.read<TensorView>();
  OptionalTensor weight = reader.read<OptionalTensor>();
  TensorView rstd = reader.read<TensorView>();
  OptionalTensor mean = reader.read<OptionalTensor>();
  TensorView dx = reader.read<TensorView>();
  OptionalTensor d_weight = reader.read<OptionalTensor>();
  OptionalTensor d_bias = reader.read<OptionalTensor>();
};

struct CrossEntropy {
  Reader& reader;
  TensorView logits = reader.read<TensorView>();
  TensorView targets = reader.read<TensorView>();
  TensorView losses = reader.read<TensorView>();
  TensorView lse = reader.read<TensorView>();
  TensorView residuals = reader.read<TensorView>();
  int32_t ignore_index = reader.read<int32_t>();
};

struct CrossEntropyBackward {
  Reader& reader;
  TensorView logits = reader.read<TensorView>();
  TensorView targets = reader.read<TensorView>();
  TensorView d_losses = reader.read<TensorView>();
  TensorView lse = reader.read<TensorView>();
  TensorView residuals = reader.read<TensorView>();
  TensorView d_logits = reader.read<TensorView>();
  int32_t ignore_index = reader.read<int32_t>();
};

struct CrossEntropyAndGradient {
  Reader& reader;
  CrossEntropy loss = reader.read<CrossEntropy>();
  TensorView d_losses = reader.read<TensorView>();
  TensorView d_logits = reader.read<TensorView>();
};

struct Rotary {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  TensorView cos = reader.read<TensorView>();
  TensorView sin = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
  bool interleaved = reader.read<bool>();
  bool backwards = reader.read<bool>();
};

struct Sample {
  Reader& reader;
  TensorView logits = reader.read<TensorView>();
  TensorView settings = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
};

struct Gather {
  Reader& reader;
  TensorView table = reader.read<TensorView>();
  TensorView rows = reader.read<TensorView>();
  std::vector<TensorView> indices = reader.read<std::vector<TensorView>>();
};

struct ScatterSum {
  Reader& reader;
  TensorView table = reader.read<TensorView>();
  TensorView rows = reader.read<TensorView>();
  std::vector<TensorView> indices = reader.read<std::vector<TensorView>>();
  bool distinct = reader.read<bool>();
  bool adds = reader.read<bool>();
};

struct NextRandomState {
  Reader& reader;
  TensorView generator = reader.read<TensorView>();
  TensorView state = reader.read<TensorView>();
};

struct Random {
  Reader& reader;
  RandomKind kind = reader.read<RandomKind>();
  TensorView state = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
  std::optional<double> low = reader.read<std::optional<double>>();
  std::optional<double> high = reader.read<std::optional<double>>();
};

struct Dropout {
  Reader& reader;
  TensorView x = reader.read<TensorView>();
  TensorView state = reader.read<TensorView>();
  TensorView out = reader.read<TensorView>();
  double p = reader.read<double>();
};

struct DropoutMask {
  Reader& reader;
  TensorView state = reader.read<TensorView>();
  TensorView kept = reader.read<TensorView>();
  double p = reader.read<double>();
  int64_t first = reader.read<int64_t>();
  std::vector<int64_t> strides = reader.read<std::vector<int64_t>>();
};

struct SumSquares {
  Reader& reader;
  std::vector<TensorView> tensors = reader.read<std::vector<TensorView>>();
  TensorView out = reader.read<TensorView>();
  bool root = reader.read<bool>();
};

struct ScaleAll {
  Reader& reader;
  std::vector<TensorView> tensors = reader.read<std::vector<TensorView>>();
  TensorView factor = reader.read<TensorView>();
};

struct Adam {
  Reader& reader;
  std::vector<AdamTensor> tensors = reader.read<std::vector<AdamTensor>>();
  TensorView lr = reader.read<TensorView>();
  OptionalTensor skip = reader.read<OptionalTensor>();
  OptionalTensor grad_scale = reader.read<OptionalTensor>();
  double beta1 = reader.read<double>();
  double beta2 = reader.read<double>();
  double eps = reader.read<double>();
  double weight_decay = reader.read<double>();
  bool decoupled = reader.read<bool>();
};

struct AttentionForward {
  Reader& reader;
  Attention problem = reader.read<Attention>();
  std::optional<Mods> mods = reader.read<std::optional<Mods>>();
  OptionalTensor descale_q = reader.read<OptionalTensor>();
  OptionalTensor descale_k = reader.read<OptionalTensor>();
  OptionalTensor descale_v = reader.read<OptionalTensor>();
};

struct AttentionBackward {
  Reader& reader;
  Attention problem = reader.read<Attention>();
  std::optional<Mods> mods = reader.read<std::optional<Mods>>();
  TensorView d_out = reader.read<TensorView>();
  OptionalTensor d_lse = reader.read<OptionalTensor>();
  TensorView dq = reader.read<TensorView>();
  TensorView dk = reader.read<TensorView>();
  TensorView dv = reader.read<TensorView>();
  TensorView softmax_d = reader.read<TensorView>();
  OptionalTensor d_bias = reader.read<OptionalTensor>();
  bool deterministic = reader.read<bool>();
};

struct AttentionWeights {
  Reader& reader;
  Attention problem = reader.read<Attention>();
  TensorView weights = reader.read<TensorView>();
};

struct ClassifyBlocks {
  Reader& reader;
  int32_t batch = reader.read<int32_t>();
  int32_t heads = reader.read<int32_t>();
  int32_t queries = reader.read<int32_t>();
  int32_t keys = reader.read<int32_t>();
  Sequences sequences = reader.read<Sequences>();
  Mods mods = reader.read<Mods>();
};

struct ListKeys {
  Reader& reader;
  TensorView indices = reader.read<TensorView>();
  TensorView firsts = reader.read<TensorView>();
  TensorView ends = reader.read<TensorView>();
  int32_t keys = reader.read<int32_t>();
  TensorView table = reader.read<TensorView>();
  TensorView lengths = reader.read<TensorView>();
};

struct CacheAppend {
  Reader& reader;
  TensorView fresh = reader.read<TensorView>();
  TensorView cache = reader.read<TensorView>();
  TensorView lengths = reader.read<TensorView>();
  OptionalTensor block_table = reader.read<OptionalTensor>();
};

struct Interpreted {
  Reader& reader;
  std::vector<int32_t> shape = reader.read<std::vector<int32_t>>();
  std::vector<TensorView> tensors = reader.read<std::vector<TensorView>>();
  std::vector<Step> steps = reader.read<std::vector<Step>>();
  bool ordered = reader.read<bool>();
};

struct Generated {
  Reader& reader;
  int32_t aligned = reader.read<int32_t>();
  int32_t unaligned = reader.read<int32_t>();
  std::vector<int32_t> grid = reader.read<std::vector<int32_t>>();
  std::vector<int32_t> block = reader.read<std::vector<int32_t>>();
  int32_t shared_bytes = reader.read<int32_t>();
  bool starts_early = reader.read<bool>();
  std::vector<Parameter> parameters = reader.read<std::vector<Parameter>>();
};

struct FusedMatmul {
  Reader& reader;
  Matmul product = reader.read<Matmul>();
  Activation activation = reader.read<Activation>();
  OptionalTensor before = reader.read<OptionalTensor>();
};

struct FusedNorm {
  Reader& reader;
  Norm norm = reader.read<Norm>();
};

struct StoreRow {
  Reader& reader;
  TensorView row = reader.read<TensorView>();
  TensorView index = reader.read<TensorView>();
  TensorView table = reader.read<TensorView>();
};

struct Collective {
  Reader& reader;
  CollectiveKind kind = reader.read<CollectiveKind>();
  TensorView source = reader.read<TensorView>();
  TensorView target = reader.read<TensorView>();
  int32_t group = reader.read<int32_t>();
  int32_t ranks = reader.read<int32_t>();
  int32_t to = reader.read<int32_t>();
  int32_t from = reader.read<int32_t>();
  bool overlaps = reader.read<bool>();
};

}  // namespace ft::args
