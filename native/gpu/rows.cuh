// Work along dense rows: a team of threads to each, passing over it as often as it needs. The
// passes after the first come from cache.
#pragma once

#include "gpu/elements.cuh"

namespace ft::gpu {

template <int kTeamSize, int kPackWidth>
struct RowTeam {
  static constexpr int kTeam = kTeamSize, kWidth = kPackWidth;
  int64_t row, columns;

  FT_DEVICE explicit RowTeam(const Rows& rows)
      : row(thread_index() / kTeam), columns(rows.columns) {}

  FT_DEVICE bool leads() const { return threadIdx.x % kTeam == 0; }
  FT_DEVICE float sum(float value) const { return team_sum<kTeam>(value); }

  // Calls visit(column, index in the tensor) for each of this thread's packs.
  template <class Visitor>
  FT_DEVICE void each(Visitor visit) const {
    for (int64_t column = threadIdx.x % kTeam * kWidth; column < columns;
         column += kTeam * kWidth) {
      visit(column, row * columns + column);
    }
  }

  // Calls visit(pack, column, index) for each of this thread's packs of `x`, from column `start`
  // on. Several are loaded at once, since one would leave the memory idle while the thread works on
  // it.
  template <class T, class Visitor>
  FT_DEVICE void each_pack_of(const T* x, Visitor visit, int64_t start = 0) const {
    constexpr int kAtOnce = 4, kStride = kTeam * kWidth;
    using Stored = Pack<T, kWidth>;
    const T* const own = x + row * columns;
    for (int64_t first = start + threadIdx.x % kTeam * kWidth; first < columns;
         first += kAtOnce * kStride) {
      Stored packs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kStride < columns)
          packs[i] = *reinterpret_cast<const Stored*>(own + first + i * kStride);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t column = first + i * kStride;
        if (column < columns) visit(packs[i], column, row * columns + column);
      }
    }
  }

  // The same for any floating `x`, whose packs come as they are stored.
  template <class Visitor>
  FT_DEVICE void each_pack(const Array& x, Visitor visit) const {
    with_element_like<float>(x.dtype, [&](auto element) {
      each_pack_of(static_cast<const decltype(element)*>(x.data), visit);
    });
  }

  // Calls visit(value) for each of this thread's elements of `x`.
  template <class Visitor>
  FT_DEVICE void each_value(const Array& x, Visitor visit) const {
    each([&](int64_t, int64_t index) {
      const auto pack = load<kWidth>(x, index);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) visit(pack[i]);
    });
  }
};

template <class Team, class Body, class... Arguments>
__global__ void __launch_bounds__(kThreads) over_rows(const Body body, Arguments... arguments) {
  const Team team(body.kernel);
  if (team.row < body.kernel.rows) body(team, arguments...);
}

// `Body` holds the parameters as `kernel`, and is called with each row's team.
template <class Body, class... Arguments>
void launch_over_rows(const Context& context, const Body& body, bool wide, Arguments... arguments) {
  with_width(wide, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    const int64_t rows = body.kernel.rows;
    if (body.kernel.columns > 2048) {
      launch(context, over_rows<RowTeam<kThreads, kWidth>, Body, Arguments...>, {rows, kThreads},
             body, arguments...);
    } else {
      launch(context, over_rows<RowTeam<kWarpSize, kWidth>, Body, Arguments...>,
             thread_for_each(rows * kWarpSize), body, arguments...);
    }
  });
}

}  // namespace ft::gpu
