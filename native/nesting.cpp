#include "nesting.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "lexer.hpp"

namespace stepscope {
namespace {

struct Slice {
    int64_t start, end;
    int32_t id;
    uint8_t level;
};

struct Open {
    int64_t end, covered_until;
    int32_t id;
};

// Writers emit a track as a few sorted runs, so merging those is nearly linear.
template <typename Less>
void merge_runs(int32_t* ids, size_t count, Less less) {
    std::vector<size_t> edges{0};
    for (size_t i = 1; i < count; ++i) {
        if (less(ids[i], ids[i - 1])) edges.push_back(i);
    }
    edges.push_back(count);
    while (edges.size() > 2) {
        size_t kept = 1;
        for (size_t i = 2; i < edges.size(); i += 2) {
            int32_t* const middle = ids + edges[i - 1];
            int32_t* const first = std::upper_bound(ids + edges[i - 2], middle, *middle, less);
            int32_t* const last = std::lower_bound(middle, ids + edges[i], middle[-1], less);
            std::inplace_merge(first, middle, last, less);
            edges[kept++] = edges[i];
        }
        if (edges.size() % 2 == 0) edges[kept++] = edges.back();
        edges.resize(kept);
    }
}

// Closing a crossed slice loses nothing: whatever it still contains, the slice that crosses it contains too.
bool place(const Slice& slice, std::vector<Open>& stack, Out<int32_t> parents, Out<int32_t> depth,
           Out<int64_t> self_time) {
    bool crosses = false;
    for (; !stack.empty() && stack.back().end < slice.end; stack.pop_back()) crosses |= stack.back().end > slice.start;
    if (!stack.empty()) {
        Open& parent = stack.back();
        parents[slice.id] = parent.id;
        depth[slice.id] = static_cast<int32_t>(stack.size());
        self_time[parent.id] -= std::max<int64_t>(slice.end - std::max(slice.start, parent.covered_until), 0);
        parent.covered_until = std::max(parent.covered_until, slice.end);
    }
    if (slice.end > slice.start) stack.push_back({slice.end, slice.start, slice.id});
    return crosses;
}

int32_t innermost_frame(const std::vector<Open>& frames, const Slice& slice) {
    const auto outside =
        std::partition_point(frames.begin(), frames.end(), [&](const Open& frame) { return frame.end >= slice.end; });
    return outside == frames.begin() ? -1 : outside[-1].id;
}

}  // namespace

size_t nest(In<int32_t> track, In<int64_t> start, In<int64_t> duration, In<uint8_t> level, uint32_t track_count,
            bool children_first, Out<int32_t> order, Out<int32_t> parent, Out<int32_t> depth, Out<int32_t> frame,
            Out<int64_t> self_time) {
    const size_t count = common_size(track, start, duration, level, order, parent, depth, frame, self_time);
    std::vector<size_t> next(size_t{track_count} + 1);
    for (size_t id = 0; id < count; ++id) ++next[checked(track[id], track_count) + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (size_t id = 0; id < count; ++id) {
        order[next[track[id]]++] = static_cast<int32_t>(id);
        parent[id] = frame[id] = -1;
        depth[id] = 0;
        self_time[id] = duration[id];
    }

    size_t crossings = 0;
    // Only ids are sorted: one track can hold nearly all of a huge trace.
    const auto slice_of = [&](int32_t id) {
        return Slice{start[id], start[id] + std::max<int64_t>(duration[id], 0), id, level[id]};
    };
    std::vector<Open> calls, frames;
    for (size_t own = 0, at = 0; own < track_count; ++own) {
        merge_runs(order.data() + at, next[own] - at, [&](int32_t one, int32_t other) {
            if (start[one] != start[other]) return start[one] < start[other];
            const Slice a = slice_of(one), b = slice_of(other);
            if (a.end != b.end) return a.end > b.end;
            if (a.level != b.level) return a.level < b.level;
            return children_first && a.end > a.start ? a.id > b.id : a.id < b.id;
        });
        calls.clear();
        frames.clear();
        while (at < next[own]) {
            const Slice slice = slice_of(order[at++]);
            if (slice.start == kNoTime || slice.level == kFlatLevel) continue;
            frame[slice.id] = innermost_frame(frames, slice);
            crossings += place(slice, slice.level == kFrameLevel ? frames : calls, parent, depth, self_time);
        }
    }
    return crossings;
}

}  // namespace stepscope
