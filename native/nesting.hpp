// Orders slices along their tracks and builds the two trees: Python frames, and everything else.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stepscope {

// Among slices with equal ends, a lower level contains a higher one. Two levels have a meaning of their own.
constexpr uint8_t kFrameLevel = 0;
constexpr uint8_t kFlatLevel = 255;  // has no parent and no children

struct Slices {
    size_t count;
    const int32_t* track;
    const int64_t* start;     // kNoTime if unknown
    const int64_t* duration;  // negative if unknown
    const uint8_t* level;
};

struct Trees {
    int32_t* order;  // by track, then start; every parent comes before its children
    int32_t* parent;
    int32_t* depth;
    int32_t* frame;
    int64_t* self_time;
};

// Returns how many slices cross the end of an earlier one in their tree.
size_t nest(const Slices& slices, size_t track_count, bool children_first, const Trees& trees);

}  // namespace stepscope
