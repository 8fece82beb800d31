// What the scanner refuses. docs/reference/limits.md states these to users.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace stepscope {

constexpr int kMaxDepth = 1000;
constexpr size_t kMaxUnitBytes = size_t{128} << 20;  // one event or header field, so also one string
constexpr size_t kMaxIds = 2'000'000'000;            // rows and texts are numbered with 32 bits
constexpr size_t kMostThreads = 16;                  // for one file; more would only wait for each other

struct LimitError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline void check_depth(int depth) {
    if (depth > kMaxDepth) throw LimitError("JSON is nested more than 1,000 levels deep");
}

}  // namespace stepscope
