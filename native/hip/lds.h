#pragma once

namespace ft::gpu {

// A compute unit's shared memory, all of which a kernel may have without asking.
inline constexpr int kLdsBytes = 64 << 10;

}  // namespace ft::gpu
