// Attention on float8 inputs, as a float32 problem in scratch memory. The descales of q and k join
// the scale, on the queries, and v's is applied to the result, so that no descale alone overflows.
#pragma once

#include "cpu/kernels/attention_sequences.h"

namespace ft::cpu::FT_ISA {

// A float32 stand-in for one of a problem's tensors.
class WidenedHeads {
 public:
  WidenedHeads(Context& context, int32_t batch, int32_t positions, int32_t heads, int32_t dims)
      : context_(context),
        batch_(batch),
        positions_(positions),
        heads_(heads),
        dims_(dims),
        values_(context, int64_t(batch) * heads * positions * dims) {}

  HeadTensor tensor() const {
    const int64_t head_stride = int64_t(positions_) * dims_;
    return {values_.get(), heads_ * head_stride, dims_, head_stride, 1};
  }

  // Takes the elements of `from`, times `factor_of(entry, head)`.
  template <class Factor>
  void read(const HeadTensor& from, const Factor& factor_of) const {
    for_each_run([&](Tile<float> rows, int32_t entry, Span positions, int32_t head) {
      read_block(rows, rows_of(from, DType::Float8, entry, positions.begin, head), positions.size(),
                 dims_);
      scale(rows, positions.size(), factor_of(entry, head));
    });
  }

  // Stores its elements, likewise multiplied.
  template <class Factor>
  void write(const HeadTensor& to, DType dtype, const Factor& factor_of) const {
    for_each_run([&](Tile<float> rows, int32_t entry, Span positions, int32_t head) {
      scale(rows, positions.size(), factor_of(entry, head));
      write_block(rows_of(to, dtype, entry, positions.begin, head), rows, positions.size(), dims_);
    });
  }

 private:
  static constexpr int32_t kRunLength = 64;

  template <class Visitor>
  void for_each_run(const Visitor& visit) const {
    const int64_t runs = ceil_div(positions_, kRunLength);
    Team(context_, runs * heads_ * batch_, kRunLength * dims_).for_each([&](int64_t item, int) {
      const int32_t entry = int32_t(item / runs / heads_), head = int32_t(item / runs % heads_);
      const Span positions = piece({0, positions_}, 0, kRunLength, int32_t(item % runs));
      visit({values_.get() + tensor().offset(entry, positions.begin, head), dims_}, entry,
            positions, head);
    });
  }

  void scale(Tile<float> rows, int32_t count, float factor) const {
    for (int32_t i = 0; i < count * dims_; ++i) rows.data[i] *= factor;
  }

  Context& context_;
  int32_t batch_, positions_, heads_, dims_;
  Scratch<float> values_;
};

inline void attend_widened(Context& context, const AttentionForward& p,
                           void (*attend)(Context&, const AttentionForward&)) {
  require(p.is_plain() && !p.has_float8_cache, "float8 with no option but the band");
  const auto descale = [&](const float* factors, int32_t entry, int32_t head) {
    return factors ? factors[int64_t(entry) * p.kv_heads + head / p.group_size()] : 1.f;
  };
  const auto score_factor = [&](int32_t entry, int32_t head) {
    return float(double(p.scale) * descale(p.descale.q, entry, head) *
                 descale(p.descale.k, entry, head));
  };
  const auto one = [](int32_t, int32_t) { return 1.f; };

  const WidenedHeads q(context, p.batch, p.queries, p.heads, p.head_dim),
      k(context, p.batch, p.keys, p.kv_heads, p.head_dim),
      v(context, p.batch, p.keys, p.kv_heads, p.value_dim),
      out(context, p.batch, p.queries, p.heads, p.value_dim);
  q.read(p.q, score_factor);
  k.read(p.k, one);
  v.read(p.v, one);

  AttentionForward widened = p;
  widened.dtype = DType::Float32;
  widened.scale = 1;
  widened.descale = {};
  widened.q = q.tensor(), widened.k = k.tensor(), widened.v = v.tensor();
  widened.out = out.tensor();
  attend(context, widened);

  out.write(p.out, p.out_dtype(),
            [&](int32_t entry, int32_t head) { return descale(p.descale.v, entry, head); });
}

}  // namespace ft::cpu::FT_ISA
