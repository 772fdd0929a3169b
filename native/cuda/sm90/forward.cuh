// The forward pass. A tile of queries stays resident while keys and values stream past it.
#pragma once

#include "cuda/sm90/bias_ring.cuh"
#include "cuda/sm90/outbox.cuh"
#include "cuda/sm90/plain_variant.cuh"
#include "cuda/sm90/softmax.cuh"
#include "cuda/sm90/values.cuh"

namespace ft::sm90 {

template <class T, class Shape, class Variant>
struct Forward : Roles {
  static constexpr int kBlocks = Shape::kBlocks, kConsumers = Shape::kConsumers;
  static constexpr bool kInPairs = Shape::kInPairs;
  static constexpr int kHelpers = Variant::kRagged ? 2 : 0;
  // Pages take more, and so does a job that has both a plan and float8's scales.
  static constexpr int kProducerRegisters = Variant::kRagged                      ? 56
                                            : Variant::kGeneral && sizeof(T) == 1 ? 32
                                                                                  : 24;
  static constexpr int kDim = Shape::kDim, kValueDim = Shape::kValueDim;
  static constexpr int kQueries = kConsumers * kGroupRows, kKeys = Shape::kKeys;
  using Job = typename Variant::Job;
  using Values = ValueFormat<T, kKeys, kValueDim>;
  using Bias = BiasRing<kQueries, kKeys, Shape::kBiasPanels>;
  using Scores = Accumulator<kKeys>;

  struct Params {
    CUtensorMap q, k, out;
    typename Values::Source v;
    AttentionForward problem;
    Variant variant;
    Schedule schedule;
    int group_size;
    bool pairs_heads;  // Or else a pair's blocks take two tiles of one head.
  };

  // A job's share of its tile's keys, which the producer works out and posts beside it.
  struct alignas(16) Share {
    // Never empty, so that a job with no keys needs no path of its own. It takes the first tile,
    // which is wholly masked, unless it is another share's. A spare share's `lse` gives it no
    // weight.
    Span steps;
    int is_spare, result_entry;
  };

  struct Shared {
    SharedTile<T, kQueries, kDim> q[Shape::kResidentStages];
    SharedTile<T, kKeys, kDim> k[Shape::kStages];
    typename Values::Tile v[Shape::kStages];
    typename Bias::Panels bias;
    Optional<Outbox<T, kValueDim>, Shape::kHasOutbox * kConsumers> outboxes;
    WorkPipe<Job, Shape::kResidentStages> work;
    Share shares[decltype(work)::kSlots];
    Pipe<Shape::kStages> keys, values;
    typename Bias::Signals terms;
    Barrier last_keys;  // From a helper, which is about to load them.
    Claims<kInPairs> claims;

    FT_DEVICE void init() {
      work.init(1, kConsumers, kHelpers);
      keys.init(1, kConsumers << kInPairs);
      values.init(1, kConsumers << kInPairs);
      claims.init();
      if (Variant::kRagged) last_keys.init(32);
      terms.init(1, kConsumers);
    }
  };

  static FT_DEVICE Share share_of(const Params& params, const Job& job, int index) {
    const Span all = params.variant.template steps<Axis::Queries, kQueries, kKeys>(job);
    const Span own = params.problem.shares.share(all, index);
    return {own.empty() ? Span{0, 1} : own, own.empty() && params.problem.shares.count > 1,
            params.problem.result_entry(params.variant.sequence(job), index)};
  }

  static FT_DEVICE Box transposed_box(const Params& params, const Job& job, int head, int step) {
    const Sequence& sequence = params.variant.sequence(job);
    const int first = Variant::kGeneral ? first_value_tile<kKeys>(params.problem, sequence) : 0;
    return {first + step, head, sequence.entry, 0};
  }

  // Both parts of a pair's job must visit the same keys.
  static FT_DEVICE void take_own_part(const Params& params, Job& job) {
    if (params.pairs_heads) job.head = 2 * job.head + place_in_pair();
    if (!params.pairs_heads) job.position += place_in_pair() * kQueries;
  }

  // In a pair, one block loads the keys and the other the values.
  template <int kLoader, class Writer, class Stages, class Source>
  static FT_DEVICE void load(Writer& writer, Stages& stages, const Source& source, Box box) {
    if constexpr (kInPairs) writer.load_for_pair(stages, source, box, kLoader);
    if constexpr (!kInPairs) writer.load(stages, source, box);
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    const Variant& variant = params.variant;
    Writer keys(shared.keys), values(shared.values);
    typename Bias::Filler bias(shared.bias, shared.terms);
    [[maybe_unused]] uint32_t jobs = 0;
    for (JobWriter work(params.schedule, variant, shared.work, &shared.claims); work.next();) {
      Job& job = work.job();
      if constexpr (kInPairs) take_own_part(params, job);
      const Span steps =
          (shared.shares[work.slot] = share_of(params, job, work.ticket.share)).steps;
      const Box queries = variant.template box<Axis::Queries>(job, job.head, job.position);
      shared.q[work.stage].load(params.q, queries, work.commit(sizeof(shared.q[0])));
      if (Variant::kRagged && params.problem.pages.table) {
        shared.last_keys.wait(jobs++ % 2);
        continue;
      }
      const Box origin = variant.template box<Axis::Keys>(job, job.head / params.group_size, 0);
      Box box = origin.moved(job.tile_at(steps.end - 1) * kKeys);
      // Keys run one tile ahead of values, as the consumers use them.
      load<0>(keys, shared.k, params.k, box);
      bias.load(variant, job, steps.end - 1, job.head, job.position, box.position);
#pragma unroll 1
      for (int step = steps.end - 1; step >= steps.begin; --step) {
        const Box trailing = sizeof(T) == 2 ? box : transposed_box(params, job, box.head, step);
        if (step > steps.begin) {
          box = origin.moved(job.tile_at(step - 1) * kKeys);
          load<0>(keys, shared.k, params.k, box);
        } else {
          work.claim();
        }
        load<1>(values, shared.v, params.v, trailing);
        if (step > steps.begin)
          bias.load(variant, job, step - 1, job.head, job.position, box.position);
      }
    }
    if constexpr (kInPairs) keys.await_readers(), values.await_readers();
  }

  // Over pages, one helper loads the keys and the other the values.
  static FT_DEVICE void help(const Params& params, Shared& shared, int helper) {
    const bool of_keys = helper == 0;
    Writer writer(of_keys ? shared.keys : shared.values);
    for (JobReader work(shared.work); work.next();) {
      const Job& job = work.job();
      const Span steps = uniform<Variant>(shared.shares[work.slot()].steps);
      const int key_head = warp_uniform(job.head / params.group_size);
      work.release();
      if (!params.problem.pages.table) continue;
      params.variant.load_pages(writer, of_keys ? shared.k : shared.v, of_keys, job, key_head,
                                steps, [&] {
                                  if (of_keys) shared.last_keys.arrive();
                                });
    }
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    Ends ends{JobReader(shared.work),
              Reader(shared.keys),
              Reader(shared.values),
              {shared.bias, shared.terms}};
    if constexpr (sizeof(T) == 2) {
      const Turns<kConsumers> turns(group);
      while (ends.work.next()) {
        const Job& job = ends.work.job();
        Rows rows(params, shared, ends, job, group);
        rows.exist() ? rows.overlap(turns) : rows.idle(turns);
      }
      if constexpr (Shape::kHasOutbox) await_stored_boxes();
    } else {
      while (ends.work.next()) Rows(params, shared, ends, ends.work.job(), group).alternate();
    }
  }

 private:
  // The other variants say which tiles they leave untouched.
  static constexpr bool kAlwaysModifies = Variant::kGeneral && !Variant::kRagged && sizeof(T) == 2;
  // Those with dropout as an option draw after the softmax. At a head dim of 64 the products are
  // too short to hide every draw.
  static constexpr bool kDrawsEarly =
      Variant::kDrops && !Variant::kGeneral && !Variant::kBiased && kDim > 64;
  // On a causal mask's diagonal, the second half of a tile is hidden from the first warpgroup.
  static constexpr bool kHalvesOpening = kIsSame<Variant, PlainVariant> && kKeys == 2 * kGroupRows;

  struct Ends {
    JobReader<Job, Shape::kResidentStages> work;
    Reader<Shape::kStages, TensorCores> keys, values;
    typename Bias::Adder bias;
  };

  // A warpgroup's share of one job. Steps count down.
  class Rows {
   public:
    FT_DEVICE Rows(const Params& params, Shared& shared, Ends& ends, const Job& job, int group)
        : out_(params.out),
          problem_(params.problem),
          variant_(params.variant),
          shared_(shared),
          ends_(ends),
          job_(job),
          group_(group),
          first_query_(job.position + group * kGroupRows),
          stage_(ends.work.stage()),
          share_(shared.shares[ends.work.slot()]),
          steps_{warp_uniform(share_.steps.begin), warp_uniform(share_.steps.end)},
          softmax_(variant_.score_scale(job), variant_.sink(job.head)) {
      if constexpr (!kAlwaysModifies)
        untouched_ = uniform<Variant>(variant_.template untouched<kKeys>(job, first_query_));
    }

    // The weights trail the scores by a tile, so each softmax runs under the last tile's product.
    FT_DEVICE void overlap(const Turns<kConsumers>& turns) {
      if constexpr (kHalvesOpening) {
        const int end = variant_.band.keys_of({first_query_, first_query_ + kGroupRows}).end;
        warp_uniform(end <= steps_.end * kKeys - kKeys / 2) ? open<kKeys / 2>() : open<kKeys>();
      } else {
        open<kKeys>();
      }
#pragma unroll 1
      for (int step = steps_.end - 2; step >= steps_.begin; --step) {
        Scores scores;
        auto visit = start_with_visit(step, [&] {
          turns.wait();
          start_scores(scores);
          start_output(ends_.values.acquire());
          turns.pass();
        });
        // This wait is over at once. Without it, ptxas would wait for the scores before most draws.
        if constexpr (kDrawsEarly)
          ends_.keys.acquire(visit.dropped.any() & uint32_t(job_.head) >> 31);
        finish<1>(scores);
        release_keys(step);
        add_bias(scores, step);
        modify_and_rescale(scores, step, visit);
        weigh(scores, visit);
        // This wait also ends a basic block. Left to itself, ptxas would wait for the value product
        // ahead of the softmax, or sink much of the softmax below that.
        if (step > steps_.begin) ends_.keys.acquire(softmax_.zero_when_summed());
        finish_output();
        narrow(weights_, scores);
      }

      start_output(ends_.values.acquire());
      const RowPair normaliser = conclude();
      finish_output();
      store(normaliser);
    }

    FT_DEVICE bool exist() const {
      const int queries = variant_.sequence(job_).band.queries;
      return warp_uniform(first_query_ + kGroupRows > 0 && first_query_ < queries);
    }

    // Keeps in step with `overlap`, and leaves the tensor cores to the warpgroups that have rows.
    FT_DEVICE void idle(const Turns<kConsumers>& turns) {
#pragma unroll 1
      for (int step = steps_.end - 1; step >= steps_.begin; --step) {
        ends_.keys.acquire();
        release_keys(step);
        if (step < steps_.end - 1) turns.wait(), turns.pass();
        ends_.bias.pass(variant_, job_, step);
        ends_.values.acquire();
        ends_.values.template release<kInPairs>();
      }
    }

    // For float8, whose value products take the registers that the scores have left. Only the
    // other warpgroups cover the waits.
    FT_DEVICE void alternate() {
      output_.clear();
      ends_.keys.acquire();
#pragma unroll 1
      for (int step = steps_.end - 1; step >= steps_.begin; --step) {
        Scores scores;
        start_scores(scores);
        auto visit = visit_at(step);
        const int stage = ends_.values.acquire();
        finish(scores);
        release_keys(step);
        modify_and_rescale(scores, step, visit);
        weigh(scores, visit);
        narrow(weights_, scores);
        Values::add_product(output_, weights_, shared_.v[stage]);
        ends_.values.release();
        if (step > steps_.begin) ends_.keys.acquire();
      }
      store(conclude());
    }

   private:
    template <class Matrix>
    static FT_DEVICE Matrix own(Matrix matrix) {
      return kInPairs ? in_own_block(matrix) : matrix;
    }

    // Finds the first step's weights, of which all but the first kCount are known to be 0.
    template <int kCount>
    FT_DEVICE void open() {
      Accumulator<kCount> scores;
      auto visit = start_with_visit(steps_.end - 1, [&] {
        ends_.keys.acquire();
        start_scores(scores);
        output_.clear();
      });
      finish(scores);
      release_keys(steps_.end - 1);
      add_bias(scores, steps_.end - 1);
      modify(scores, visit);
      softmax_.follow(scores);
      weigh(scores, visit);
      if (steps_.size() > 1) ends_.keys.acquire();
      narrow(weights_, scores);
    }

    template <int kCount>
    FT_DEVICE void start_scores(Accumulator<kCount>& scores) {
      mma_async<Overwrite>(scores,
                           own(shared_.q[stage_].template rows<kGroupRows>(group_ * kGroupRows)),
                           own(transposed(shared_.k[ends_.keys.stage()].template rows<kCount>(0))));
    }

    FT_DEVICE void release_keys(int step) {
      ends_.keys.template release<kInPairs>();
      if (step == steps_.begin) ends_.work.release();
    }

    FT_DEVICE void start_output(int stage) {
      mma_async<Accumulate>(output_, weights_, own(shared_.v[stage].all()));
    }

    FT_DEVICE void finish_output() {
      finish(output_, weights_);
      ends_.values.template release<kInPairs>();
    }

    FT_DEVICE auto visit_at(int step) const {
      return variant_.template visit<Axis::Queries, kKeys>(job_, job_.head, first_query_,
                                                           job_.listed_at(step));
    }

    // Prepares a visit under the products that `start` issues. A mod's goes first, since it
    // waits on loads, and issuing both products takes as long as the first of them runs.
    template <class Start>
    FT_DEVICE auto start_with_visit(int step, Start start) const {
      if constexpr (!Variant::kGenerated) start();
      auto visit = visit_at(step);
      if constexpr (Variant::kGenerated) start();
      return visit;
    }

    FT_DEVICE Patch patch_of(int tile) const { return {job_.head, first_query_, tile * kKeys}; }

    template <int kCount>
    FT_DEVICE void add_bias(Accumulator<kCount>& scores, int step) {
      ends_.bias.template add<Axis::Queries>(scores, variant_, job_, step, group_);
    }

    // From products to scores.
    template <int kCount, class Visit>
    FT_DEVICE void modify(Accumulator<kCount>& scores, Visit& visit) const {
      variant_.template modify<Axis::Queries>(scores, job_, patch_of(visit.tile), visit);
      scores.pin();
    }

    // The same, and then brings the softmax's references up to the scores. A plain tile that needs
    // neither, as most do, costs one branch for both.
    template <class Visit>
    FT_DEVICE void modify_and_rescale(Scores& scores, int step, Visit& visit) {
      if constexpr (kAlwaysModifies) modify(scores, visit);
      const bool touched = uint32_t(step - untouched_.begin) >= uint32_t(untouched_.size());
      if (!softmax_.lags(scores, !kAlwaysModifies && touched)) return;
      if constexpr (!kAlwaysModifies) modify(scores, visit);
      const RowPair decay = softmax_.follow(scores);
      if constexpr (sizeof(T) == 2) finish(output_);
      scale_rows(output_, decay);
    }

    // From scores to weights.
    template <int kCount, class Visit>
    FT_DEVICE void weigh(Accumulator<kCount>& scores, const Visit& visit) {
      softmax_.absorb(scores);
      if constexpr (Variant::kDrops) {
        variant_.template each_dropped<Axis::Queries>(scores, job_, patch_of(visit.tile), visit,
                                                      [](float& weight) { weight = 0.f; });
      }
      scores.pin();
    }

    FT_DEVICE Sequence results() const {
      Sequence sequence = variant_.sequence(job_);
      sequence.entry = share_.result_entry;
      return sequence;
    }

    // Stores `lse`, two lanes of each quad a row each, and returns what the output's rows count
    // for.
    FT_DEVICE RowPair conclude() {
      const RowPair normaliser = softmax_.conclude(variant_.value_scale(job_));
      const Sequence sequence = results();
      const int half = lane_index() % 4, position = first_query_ + thread_row() + 8 * half;
      const int64_t row =
          problem_.row_index(sequence.entry, job_.head, sequence.first_query + position);
      const Lse lse = softmax_.lse(half);
      if (half < 2 && Span{0, sequence.band.queries}.contains(position))
        problem_.store_lse(row, share_.is_spare ? Lse::none() : lse);
      return normaliser;
    }

    FT_DEVICE void store(RowPair normaliser) {
      if constexpr (Shape::kHasOutbox) {
        const Box box{first_query_, job_.head, warp_uniform(share_.result_entry), 0};
        shared_.outboxes.at[group_].send(out_, box, output_, normaliser);
      } else {
        store_rows<typename Values::Out, Axis::Queries>(problem_.out, results(), job_.head,
                                                        first_query_, problem_.value_dim, output_,
                                                        normaliser);
      }
    }

    const CUtensorMap& out_;
    const AttentionForward& problem_;
    const Variant& variant_;
    Shared& shared_;
    Ends& ends_;
    const Job& job_;
    const int group_, first_query_, stage_;
    const Share& share_;
    const Span steps_;
    Span untouched_{0, 0};
    OnlineSoftmax<T> softmax_;
    Accumulator<kValueDim> output_;
    Fragments<T, kKeys> weights_;
  };
};

}  // namespace ft::sm90
