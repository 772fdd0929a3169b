// Between JavaScript's values and C++'s, with a check on each that comes in.
#pragma once

// Throwing into a worker that is being terminated would otherwise abort the whole process.
#define NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS
#include <napi.h>

#include "binding/launch.h"
#include "common/compiler.h"
#include "common/error.h"

namespace ft {

inline double number(Napi::Value value) {
  require(value.IsNumber(), "a number");
  return value.As<Napi::Number>().DoubleValue();
}

inline size_t size(Napi::Value value) {
  return whole(number(value), 0, kMaxCount, "a count of bytes");
}

inline int rank(Napi::Value value) { return int(whole(number(value), 0, INT32_MAX, "a rank")); }

inline Napi::Object object(Napi::Value value) {
  require(value.IsObject(), "an object");
  return value.As<Napi::Object>();
}

// The elements of a typed array, which JavaScript goes on owning.
template <class T>
struct Elements {
  T* data;
  size_t count;

  T* begin() const { return data; }
  T* end() const { return data + count; }
};

// Asks N-API once, where Napi::TypedArrayOf would ask several times at every launch.
template <class T>
Elements<T> elements(Napi::Value value, napi_typedarray_type wanted) {
  napi_typedarray_type type;
  size_t count;
  void* data;
  require(napi_get_typedarray_info(value.Env(), value, &type, &count, &data, nullptr, nullptr) ==
                  napi_ok &&
              type == wanted,
          "a typed array of the right type");
  return {static_cast<T*>(data), count};
}

inline Elements<char> bytes(Napi::Value value) { return elements<char>(value, napi_uint8_array); }

inline Elements<double> doubles(Napi::Value value) {
  return elements<double>(value, napi_float64_array);
}

inline std::vector<double> numbers(Napi::Value value) {
  const auto array = doubles(value);
  return {array.begin(), array.end()};
}

inline std::string text(Napi::Value value) {
  require(value.IsString(), "a string");
  return value.As<Napi::String>().Utf8Value();
}

template <class Convert>
auto list(Napi::Value value, Convert convert) {
  require(value.IsArray(), "an array");
  const auto array = value.As<Napi::Array>();
  std::vector<decltype(convert(value))> items;
  for (uint32_t i = 0; i < array.Length(); ++i) items.push_back(convert(array.Get(i)));
  return items;
}

inline std::vector<SourceFile> source_files(Napi::Value value) {
  const auto files = list(value, [](Napi::Value file) {
    return SourceFile{text(object(file).Get("name")), text(object(file).Get("text"))};
  });
  require(!files.empty(), "a source to compile");
  return files;
}

template <class T>
Napi::Array to_array(Napi::Env env, const std::vector<T>& values) {
  Napi::Array array = Napi::Array::New(env, values.size());
  for (uint32_t i = 0; i < values.size(); ++i) array.Set(i, values[i]);
  return array;
}

inline Napi::Error to_javascript(Napi::Env env, const std::exception& failure) {
  const auto* ours = dynamic_cast<const Error*>(&failure);
  const bool no_memory = dynamic_cast<const std::bad_alloc*>(&failure) ||
                         dynamic_cast<const std::length_error*>(&failure);
  Napi::Error error = Napi::Error::New(env, no_memory ? "out of host memory" : failure.what());
  error.Set("code", ours ? ours->code() : no_memory ? "OUT_OF_MEMORY" : "DEVICE_ERROR");
  return error;
}

}  // namespace ft
