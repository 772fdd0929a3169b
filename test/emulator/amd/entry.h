// How a module's kernel is called when its parameters are only bytes.
#pragma once

#include <cstring>
#include <functional>
#include <tuple>

namespace emulator {

// Copies the parameters, each from its natural alignment, and says how many bytes they took.
using Entry = std::function<void()> (*)(const char* bytes, size_t* taken);

template <class T>
T take(const char* bytes, size_t& offset) {
  offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
  T value;
  std::memcpy(&value, bytes + offset - sizeof(T), sizeof(T));
  return value;
}

template <class... Parameters>
std::function<void()> bound(void (*kernel)(Parameters...), const char* bytes, size_t* taken) {
  const std::tuple<Parameters...> arguments{take<Parameters>(bytes, *taken)...};
  return [=] { std::apply(kernel, arguments); };
}

}  // namespace emulator

#define EMULATOR_EXPORT(kernel)                                                           \
  extern "C" __attribute__((visibility("default"))) std::function<void()> entry_##kernel( \
      const char* bytes, size_t* taken) {                                                 \
    return emulator::bound(kernel, bytes, taken);                                         \
  }
