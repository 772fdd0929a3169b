#include "gpu/attention/outside.h"
#include "gpu/attention/places.cuh"
#include "gpu/attention/splits.h"

namespace ft::gpu {
namespace {

using Chunk = Pack<float, kWide>;

// Each share's result counts for its part of the row's total. The sink joins here.
template <class T>
__global__ void __launch_bounds__(kThreads)
    merge_shares(const FT_GRID_CONSTANT AttentionForward whole,
                 const FT_GRID_CONSTANT AttentionForward parts) {
  const Place place(whole.queries, whole.heads, whole.value_dim);
  if (place.entry >= whole.batch) return;
  const int64_t row = whole.row_index(place.entry, place.head, place.position);
  const int64_t rows = whole.row_index(whole.batch, 0, 0);
  const float sink = whole.sinks ? whole.sinks[place.head] : -kInfinity;

  float maximum = sink;
#pragma unroll 8
  for (int share = 0; share < parts.shares.count; ++share)
    maximum = fmaxf(maximum, parts.lse[share * rows + row]);
  if (maximum == -kInfinity) maximum = 0.f;

  float total = expf(sink - maximum);
  Chunk sums{};
  const T* from = static_cast<const T*>(parts.out.data) + place.in(parts.out);
#pragma unroll 4
  for (int share = 0; share < parts.shares.count; ++share) {
    const Lse lse = parts.load_lse(share * rows + row);
    const auto out = *reinterpret_cast<const Pack<T, kWide>*>(from);
    from += whole.batch * parts.out.batch_stride;
    const float weight = expf((lse.rounded - maximum) + lse.residual);
    total += weight;
#pragma unroll
    for (int i = 0; i < kWide; ++i) sums[i] += weight == 0.f ? 0.f : weight * float(out[i]);
  }

  const float normaliser = total == 0.f ? 0.f : 1.f / total;
  for (float& sum : sums.values) sum *= normaliser;
  store({whole.out.data, whole.out_dtype()}, place.in(whole.out), sums);
  if (place.dim == 0) whole.store_lse(row, Lse::of(maximum, logf(total)));
}

// dk and dv are taken as one tensor, with their dims side by side.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_repeats(const FT_GRID_CONSTANT AttentionBackward whole,
                const FT_GRID_CONSTANT AttentionBackward parts) {
  Place place(whole.keys, whole.kv_heads, whole.head_dim + whole.value_dim);
  if (place.entry >= whole.batch) return;
  const bool of_keys = place.dim < whole.head_dim;
  if (!of_keys) place.dim -= whole.head_dim;
  const HeadTensor &from = of_keys ? parts.dk : parts.dv, &to = of_keys ? whole.dk : whole.dv;
  const int64_t result = place.in(to);
  place.head *= parts.key_repeats;

  Chunk sums{};
#pragma unroll 4
  for (int repeat = 0; repeat < parts.key_repeats; ++repeat, ++place.head) {
    const auto part =
        *reinterpret_cast<const Pack<T, kWide>*>(static_cast<const T*>(from.data) + place.in(from));
#pragma unroll
    for (int i = 0; i < kWide; ++i) sums[i] += float(part[i]);
  }
  store({to.data, whole.dtype}, result, sums);
}

}  // namespace

KeySplit::KeySplit(const Context& context, const AttentionForward& whole, const Pace& pace)
    : context_(context), whole_(whole), parts_(whole) {
  const int count = count_key_shares(whole, pace, context.multiprocessors);
  if (count == 1) return;
  const int64_t batch = int64_t(count) * whole.batch, rows = whole.row_index(batch, 0, 0);
  parts_.shares = KeyShares::of(count);
  parts_.sinks = nullptr;
  parts_.out =
      take_tensor(context, whole.out_dtype(), batch, whole.queries, whole.heads, whole.value_dim);
  parts_.lse = context.scratch.take<float>(2 * rows);
  parts_.lse_residual = parts_.lse + rows;
}

void KeySplit::merge() const {
  if (parts_.shares.count == 1) return;
  const AttentionForward& p = whole_;
  with_floating(p.out_dtype(), [&](auto element) {
    launch(context_, merge_shares<decltype(element)>,
           thread_for_each_place(p.batch, p.queries, p.heads, p.value_dim), p, parts_);
  });
  // No share wrote the rows that lie between packed sequences.
  if (p.query_offsets) fill_outside(context_, p);
}

GroupSplit::GroupSplit(const Context& context, const AttentionBackward& whole, const Pace& pace)
    : context_(context), whole_(whole), parts_(whole) {
  AttentionBackward& p = parts_;
  p.key_repeats = count_group_shares(whole, pace, context.multiprocessors);
  if (p.key_repeats == 1) return;
  p.kv_heads *= p.key_repeats;
  p.dk = take_tensor(context, p.dtype, p.batch, p.keys, p.kv_heads, p.head_dim);
  p.dv = take_tensor(context, p.dtype, p.batch, p.keys, p.kv_heads, p.value_dim);
  fill_outside(context, p);
}

void GroupSplit::merge() const {
  if (parts_.key_repeats == 1) return;
  const AttentionBackward& p = whole_;
  with_floating(p.dtype, [&](auto element) {
    launch(context_, sum_repeats<decltype(element)>,
           thread_for_each_place(p.batch, p.keys, p.kv_heads, p.head_dim + p.value_dim), p, parts_);
  });
}

}  // namespace ft::gpu
