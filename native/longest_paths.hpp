// Simulates a dependency graph: each node happens as soon as all that it waits for has.
#pragma once

#include <cstdint>

#include "span.hpp"

namespace stepscope {

// An edge whose `weight` is kNoTime is switched off. `time` holds each node's earliest time, or kNoTime. Inferred edges
// can form a cycle, which is broken at the node that was `recorded` first.
// The last three are room to work in, two by node and one by edge. The caller gives it, so that it can be in a file.
void longest_paths(In<int32_t> source, In<int32_t> target, In<int64_t> weight, In<int64_t> recorded, Out<int64_t> time,
                   Out<int32_t> last_edge, Out<int32_t> first_out, Out<int32_t> waiting_for, Out<int32_t> next_out);

}  // namespace stepscope
