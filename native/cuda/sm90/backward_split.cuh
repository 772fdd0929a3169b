// dK and dV at head dim 256, where one warpgroup's registers hold only one of them. Both warpgroups
// take the same 64 keys. The first makes P and dV; the second makes dP, takes P from the first, and
// makes dS and dK. Each runs two products a tile, under the other's pointwise work.
#pragma once

#include "cuda/sm90/backward_keys.cuh"

namespace ft::sm90 {

// A thread's P goes to the thread in the same place of the other warpgroup, in register order.
template <class T, int kQueries>
struct Handover {
  static constexpr int kWords = Fragments<T, kQueries>::kCount / 4;
  uint4 parcels[2][kWords][kWarpgroupThreads];
  Pipe<2> pipe;

  FT_DEVICE void init() { pipe.init(4, 4); }

  FT_DEVICE void send(Writer<2>& writer, const Fragments<T, kQueries>& weights) {
    auto& parcel = parcels[writer.acquire()];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t* pairs = weights.pairs + 4 * i;
      parcel[i][threadIdx.x % kWarpgroupThreads] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    writer.commit_from_warp();
  }

  FT_DEVICE void receive(Reader<2>& reader, Fragments<T, kQueries>& weights) const {
    const auto& parcel = parcels[reader.acquire()];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint4 word = parcel[i][threadIdx.x % kWarpgroupThreads];
      uint32_t* pairs = weights.pairs + 4 * i;
      pairs[0] = word.x, pairs[1] = word.y, pairs[2] = word.z, pairs[3] = word.w;
    }
    __syncwarp();
    reader.release();
  }
};

template <class T, class Shape, class Variant>
struct BackwardSplit : BackwardOverKeys<T, Shape, Variant, Handover<T, Shape::kQueries>> {
  using Base = typename BackwardSplit::BackwardOverKeys;
  using Base::kDim, Base::kKeys, Base::kQueries;
  using typename Base::Params, typename Base::Shared;
  static_assert(kKeys == kGroupRows, "the warpgroups share their keys");

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionBackward& problem = params.problem;
    const bool makes_dv = group == 0;
    Reader queries(shared.queries);
    Reader incoming(shared.exchange.pipe);
    Writer outgoing(shared.exchange.pipe);

    for (Work work(shared.work); work.next();) {
      const Corner rows = work.corner;
      const auto resident = (makes_dv ? shared.k : shared.v)[work.stage()].all();
      Accumulator<kDim> gradient;
      gradient.clear();

      Base::each_query_tile(params, rows, [&](int head, int tile) {
        const int stage = queries.acquire();
        const auto q = shared.q[stage].all(), d_out = shared.d_out[stage].all();
        Accumulator<kQueries> product;  // S or dP.
        Fragments<T, kQueries> factor;  // P or dS.

        mma_async<Overwrite>(product, resident, transposed(makes_dv ? q : d_out));
        finish(product);
        if (makes_dv) {
          variant.template modify<KeysDown>(product, {rows.batch, head, rows.position},
                                            tile * kQueries);
          recompute_weights(factor, product, shared.statistics[stage], variant.exponent_scale);
          shared.exchange.send(outgoing, factor);
        } else {
          shared.exchange.receive(incoming, factor);
          differentiate_softmax(factor, factor, product, shared.statistics[stage]);
        }
        mma_async<Accumulate>(gradient, factor, makes_dv ? d_out : q);
        finish(gradient, factor);
        queries.release();
      });
      work.release();

      const float scale = makes_dv ? 1.f : problem.scale;
      store_rows<T>(makes_dv ? problem.dv : problem.dk, rows, problem.band.keys,
                    makes_dv ? problem.value_dim : problem.head_dim, gradient, {{scale, scale}});
    }
  }
};

}  // namespace ft::sm90
