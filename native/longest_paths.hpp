// Simulates a dependency graph: each node happens as soon as all that it waits for has.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepscope {

struct Edges {
    size_t count;
    const int32_t* source;
    const int32_t* target;
    const int64_t* weight;  // kNoTime for an edge that is switched off
};

// `time` holds each node's earliest time, or kNoTime. Inferred edges can form a cycle, which is broken at the node that
// was `recorded` first.
void longest_paths(const Edges& edges, size_t node_count, const int64_t* recorded, int64_t* time, int32_t* last_edge);

}  // namespace stepscope
