// Orders slices along their tracks and builds the two trees: Python frames, and everything else.
#pragma once

#include <cstdint>

#include "span.hpp"

namespace stepscope {

// Among slices with equal ends, a lower level contains a higher one. Two levels have a meaning of their own.
constexpr uint8_t kFrameLevel = 0;
constexpr uint8_t kFlatLevel = 255;  // has no parent and no children

// A `start` is kNoTime, and a `duration` negative, if unknown. `order` is by track, then start, with every parent before
// its children. Returns how many slices cross the end of an earlier one in their tree.
size_t nest(In<int32_t> track, In<int64_t> start, In<int64_t> duration, In<uint8_t> level, uint32_t track_count,
            bool children_first, Out<int32_t> order, Out<int32_t> parent, Out<int32_t> depth, Out<int32_t> frame,
            Out<int64_t> self_time, size_t threads);

}  // namespace stepscope
