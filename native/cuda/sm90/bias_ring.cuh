// Brings a bias through shared memory, beside the tiles that it is added to. Its dtype is known
// only at run time, so the ring holds panels, of which a tile of [kQueries, kKeys] takes one or
// more.
#pragma once

#include "cuda/sm90/bias_terms.cuh"

namespace ft::sm90 {

template <int kQueries, int kKeys, int kPanels>
struct BiasRing {
  using Panel = SharedTile<uint8_t, kQueries, kPanelRowBytes>;
  using Panels = Optional<Panel, kPanels>;
  using Signals = Pipe<kPanels, Threads>;

  static FT_DEVICE int count_panels(int element_bytes) {
    return ceil_div(kKeys * element_bytes, kPanelRowBytes);
  }

  class Filler {
   public:
    FT_DEVICE Filler(Panels& panels, Signals& signals) : panels_(panels), writer_(signals) {}

    template <class Variant, class Job>
    FT_DEVICE void load(const Variant& variant, const Job& job, int step, int head, int query,
                        int key) {
      if (job.clear.contains(step)) return;
      const Box box = variant.bias_box(job, head, query);
      const int bytes =
          variant.row_mask < 0 ? sizeof(Panel) : (variant.row_mask + 1) * kPanelRowBytes;
#pragma unroll 1
      for (int panel = 0; panel < count_panels(variant.bias_bytes); ++panel) {
        Panel& to = panels_.at[writer_.acquire()];
        to.load(variant.bias, box, writer_.commit(bytes), key + panel * variant.panel_keys);
      }
    }

   private:
    Panels& panels_;
    Writer<kPanels, Threads> writer_;
  };

  class Adder {
   public:
    FT_DEVICE Adder(Panels& panels, Signals& signals) : panels_(panels), reader_(signals) {}

    // Scales a warpgroup's products, and adds their terms.
    template <Axis kDown, int kColumns, class Variant, class Job>
    FT_DEVICE void add(Accumulator<kColumns>& scores, const Variant& variant, const Job& job,
                       int step, int group) {
      if (variant.factor != 1.f)
        scores.each([&](float& score, int, int) { score = __fmul_rn(score, variant.factor); });
      if (job.clear.contains(step)) return;
      if (variant.bias_dtype == DType::Bool)
        return add_as<kDown, uint8_t>(scores, group, variant.row_mask);
      if (variant.bias_dtype == DType::Float16)
        return add_as<kDown, gpu::Float16>(scores, group, variant.row_mask);
      variant.bias_dtype == DType::BFloat16
          ? add_as<kDown, gpu::BFloat16>(scores, group, variant.row_mask)
          : add_as<kDown, float>(scores, group, variant.row_mask);
    }

    // For a warpgroup that has no rows.
    template <class Variant, class Job>
    FT_DEVICE void pass(const Variant& variant, const Job& job, int step) {
      if (!job.clear.contains(step)) skip(count_panels(variant.bias_bytes));
    }

   private:
    FT_DEVICE void skip(int count) {
#pragma unroll 1
      for (; count > 0; --count) reader_.acquire(), reader_.release();
    }

    // Without the fence, TMA could fill the panel again ahead of loads that are still queued.
    FT_DEVICE void release() { publish_to_async(), reader_.release(); }

    // Down queries, a thread has keys in every panel. Down keys, it has two keys of one panel.
    template <Axis kDown, class Term, int kColumns>
    FT_DEVICE void add_as(Accumulator<kColumns>& scores, int group, int row_mask) {
      constexpr int kWidth = kPanelColumns<Term>, kCount = (kKeys + kWidth - 1) / kWidth;
      constexpr int kAtOnce = kDown == Axis::Queries ? lesser(kWidth, kColumns) : kColumns;
      const int before =
          kDown == Axis::Queries ? 0 : warp_uniform((group * kGroupRows + thread_row()) / kWidth);
      if constexpr (kDown == Axis::Keys) skip(before);
#pragma unroll
      for (int column = 0; column < kColumns; column += kAtOnce) {
        const Terms<kDown, Term, kAtOnce> terms(panels_.at[reader_.acquire()], group * kGroupRows,
                                                row_mask);
        release();
        terms.add_to(scores.values + column / 2);
      }
      if constexpr (kDown == Axis::Keys) skip(kCount - 1 - before);
    }

    Panels& panels_;
    Reader<kPanels, Threads> reader_;
  };
};

// For the variants that have no such bias.
template <int kQueries, int kKeys>
struct BiasRing<kQueries, kKeys, 0> {
  struct Panels {};
  struct Signals {
    FT_DEVICE void init(int, int) {}
  };

  struct Filler {
    FT_DEVICE Filler(Panels&, Signals&) {}

    template <class... Ignored>
    FT_DEVICE void load(const Ignored&...) {}
    template <Axis, class... Ignored>
    FT_DEVICE void add(const Ignored&...) {}
    template <class... Ignored>
    FT_DEVICE void pass(const Ignored&...) {}
  };
  using Adder = Filler;
};

}  // namespace ft::sm90
