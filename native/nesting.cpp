#include "nesting.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "lexer.hpp"

namespace stepscope {
namespace {

struct Span {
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
bool place(const Span& span, std::vector<Open>& stack, const Trees& trees) {
    bool crosses = false;
    for (; !stack.empty() && stack.back().end < span.end; stack.pop_back()) crosses |= stack.back().end > span.start;
    if (!stack.empty()) {
        Open& parent = stack.back();
        trees.parent[span.id] = parent.id;
        trees.depth[span.id] = static_cast<int32_t>(stack.size());
        trees.self_time[parent.id] -= std::max<int64_t>(span.end - std::max(span.start, parent.covered_until), 0);
        parent.covered_until = std::max(parent.covered_until, span.end);
    }
    if (span.end > span.start) stack.push_back({span.end, span.start, span.id});
    return crosses;
}

int32_t innermost_frame(const std::vector<Open>& frames, const Span& span) {
    const auto outside =
        std::partition_point(frames.begin(), frames.end(), [&](const Open& frame) { return frame.end >= span.end; });
    return outside == frames.begin() ? -1 : outside[-1].id;
}

}  // namespace

size_t nest(const Slices& slices, size_t track_count, bool children_first, const Trees& trees) {
    std::vector<size_t> next(track_count + 1);
    for (size_t id = 0; id < slices.count; ++id) {
        if (static_cast<size_t>(slices.track[id]) >= track_count) throw std::out_of_range("no such track");
        ++next[static_cast<size_t>(slices.track[id]) + 1];
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (size_t id = 0; id < slices.count; ++id) {
        trees.order[next[static_cast<size_t>(slices.track[id])]++] = static_cast<int32_t>(id);
        trees.parent[id] = trees.frame[id] = -1;
        trees.depth[id] = 0;
        trees.self_time[id] = slices.duration[id];
    }

    size_t crossings = 0;
    // Only ids are sorted: one track can hold nearly all of a huge trace.
    const auto span_of = [&slices](int32_t id) {
        const int64_t start = slices.start[id];
        return Span{start, start + std::max<int64_t>(slices.duration[id], 0), id, slices.level[id]};
    };
    std::vector<Open> calls, frames;
    for (size_t track = 0, at = 0; track < track_count; ++track) {
        merge_runs(trees.order + at, next[track] - at, [&](int32_t one, int32_t other) {
            if (slices.start[one] != slices.start[other]) return slices.start[one] < slices.start[other];
            const Span a = span_of(one), b = span_of(other);
            if (a.end != b.end) return a.end > b.end;
            if (a.level != b.level) return a.level < b.level;
            return children_first && a.end > a.start ? a.id > b.id : a.id < b.id;
        });
        calls.clear();
        frames.clear();
        while (at < next[track]) {
            const Span span = span_of(trees.order[at++]);
            if (span.start == kNoTime || span.level == kFlatLevel) continue;
            trees.frame[span.id] = innermost_frame(frames, span);
            crossings += place(span, span.level == kFrameLevel ? frames : calls, trees);
        }
    }
    return crossings;
}

}  // namespace stepscope
