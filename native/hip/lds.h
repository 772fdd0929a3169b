#pragma once

namespace ft::gpu {

// The shared memory that a kernel may have on every chip, without asking. gfx950 has more.
inline constexpr int kLdsBytes = 64 << 10;

}  // namespace ft::gpu
