#pragma once

#include <cstdio>
#include <cstdlib>

// Aborts, which is how a fuzzer is told of a find.
inline void require(bool holds, const char* promise) {
    if (holds) return;
    std::fprintf(stderr, "broken promise: %s\n", promise);
    std::abort();
}
