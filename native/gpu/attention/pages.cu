#include "gpu/attention/costs.h"
#include "gpu/attention/decode/splits.h"
#include "gpu/attention/pages.h"
#include "gpu/attention/paths.h"
#include "gpu/attention/places.cuh"

namespace ft::gpu {
namespace {

// k and v are taken as one tensor, with their dims side by side. A key that no query sees becomes
// 0, since its page may have been given up.
template <class T>
__global__ void __launch_bounds__(kThreads)
    gather(const FT_GRID_CONSTANT AttentionProblem p, HeadTensor k, HeadTensor v,
           int32_t* key_offsets, Fault* fault) {
  using Chunk = Pack<T, kWide>;
  Place place(p.keys, p.kv_heads, p.head_dim + p.value_dim);
  if (key_offsets && thread_index() <= p.sequences)
    key_offsets[thread_index()] = int32_t(thread_index()) * p.keys;
  if (place.entry >= p.sequences) return;
  const Sequence sequence = p.sequence(int32_t(place.entry));
  const int32_t key = place.position - sequence.first_key;
  if (key < 0 || key >= sequence.band.keys || sequence.band.queries == 0) return;
  const bool of_keys = place.dim < p.head_dim;
  if (!of_keys) place.dim -= p.head_dim;
  const HeadTensor from = of_keys ? p.k : p.v, to = of_keys ? k : v;

  Chunk chunk = Chunk::of(T(0.f));
  if (sequence.band.keys_of({0, sequence.band.queries}).contains(key)) {
    const Pages& pages = p.pages;
    const int32_t page =
        pages.table[place.entry * pages.per_sequence + place.position / pages.size];
    if (uint32_t(page) < uint32_t(pages.count)) {
      const int64_t offset = from.offset(page, place.position % pages.size, place.head) + place.dim;
      chunk = *reinterpret_cast<const Chunk*>(static_cast<const T*>(from.data) + offset);
    } else {
      report(fault, {Fault::Page, page, pages.count});
    }
  }
  *reinterpret_cast<Chunk*>(static_cast<T*>(to.data) + place.in(to)) = chunk;
}

}  // namespace

// The copy has room for all that the table spans, so that is bounded.
bool is_worth_gathering(const AttentionProblem& p) {
  constexpr int kLeastQueries = 64;  // Fewer would leave the tiles mostly padding.
  constexpr double kMostBytes = 1 << 30;
  // Of each key, by a query, for its copy to pay.
  const double least_reads = vendor::reads_pages(p) ? 1536 : 384;
  const double sharing = p.query_offsets ? p.sequences : 1, queries = p.queries / sharing;
  const double scores = queries * p.group_size() * portable::decoding::most_visible(p);
  return queries >= kLeastQueries && scores >= least_reads * p.keys &&
         sharing * key_and_value_bytes(p) <= kMostBytes;
}

void gather_pages(const Context& context, AttentionProblem& p) {
  const HeadTensor k = take_tensor(context, p.dtype, p.sequences, p.keys, p.kv_heads, p.head_dim),
                   v = take_tensor(context, p.dtype, p.sequences, p.keys, p.kv_heads, p.value_dim);
  // For packed queries the rows of the copy count as packed keys.
  const int64_t all_keys = int64_t(p.keys) * (p.query_offsets ? p.sequences : 1);
  require(all_keys <= kMaxSequence, "a block table that spans fewer than 2^30 keys");
  int32_t* const key_offsets =
      p.query_offsets ? context.scratch.take<int32_t>(p.sequences + 1) : nullptr;
  with_floating(p.dtype, [&](auto element) {
    launch(context, gather<decltype(element)>,
           thread_for_each_place(p.sequences, p.keys, p.kv_heads, p.head_dim + p.value_dim), p, k,
           v, key_offsets, context.fault);
  });
  p.k = k, p.v = v, p.pages = {};
  p.keys = int32_t(all_keys), p.key_offsets = key_offsets;
}

}  // namespace ft::gpu
