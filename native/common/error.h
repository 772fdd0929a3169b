#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace ft {

// Reaches JavaScript as a FlashtraceError with the same code (see lib/backend/errors.ts).
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  Error(const char* code, const Parts&... parts)
      : std::runtime_error(join(parts...)), code_(code) {}

  const char* code() const { return code_; }

 private:
  template <class... Parts>
  static std::string join(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }

  const char* code_;
};

// The TypeScript layer words the errors that users meet. These checks stand behind it, so that no
// call into an addon can touch memory that it was not given.
inline void require(bool holds, const char* expectation) {
  if (!holds) throw Error("INVALID_ARGUMENT", "the native layer expected ", expectation);
}

}  // namespace ft
