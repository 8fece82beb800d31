#include "nesting.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <vector>

#include "lexer.hpp"
#include "limits.hpp"
#include "runs.hpp"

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

// Calls `work` with each number below `count`, and sums the results. A thread that cannot start is done without.
template <typename Work>
size_t sum_side_by_side(size_t count, size_t threads, Work work) {
    std::atomic<size_t> next{0};
    const auto take_turns = [&] {
        size_t sum = 0;
        for (size_t item; (item = next++) < count;) sum += work(item);
        return sum;
    };
    std::vector<std::future<size_t>> others;
    for (size_t started = 1; started < std::min({threads, count, kMostThreads}); ++started) {
        others.push_back(std::async(std::launch::async | std::launch::deferred, take_turns));
    }
    size_t sum = take_turns();
    for (auto& other : others) sum += other.get();
    return sum;
}

}  // namespace

size_t nest(In<int32_t> track, In<int64_t> start, In<int64_t> duration, In<uint8_t> level, uint32_t track_count,
            bool children_first, Out<int32_t> order, Out<int32_t> parent, Out<int32_t> depth, Out<int32_t> frame,
            Out<int64_t> self_time, size_t threads) {
    const size_t count = common_size(track, start, duration, level, order, parent, depth, frame, self_time);
    std::vector<size_t> ends(size_t{track_count} + 1);
    for (size_t id = 0; id < count; ++id) ++ends[checked(track[id], track_count) + 1];
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for (size_t id = 0; id < count; ++id) order[ends[track[id]]++] = static_cast<int32_t>(id);

    // Only ids are sorted: one track can hold nearly all of a huge trace.
    const auto slice_of = [&](int32_t id) {
        return Slice{start[id], start[id] + std::max<int64_t>(duration[id], 0), id, level[id]};
    };
    return sum_side_by_side(track_count, threads, [&](size_t own) {
        const Out<int32_t> ids = order.slice(own ? ends[own - 1] : 0, ends[own]);
        merge_runs(ids.data(), ids.size(), [&](int32_t one, int32_t other) {
            if (start[one] != start[other]) return start[one] < start[other];
            const Slice a = slice_of(one), b = slice_of(other);
            if (a.end != b.end) return a.end > b.end;
            if (a.level != b.level) return a.level < b.level;
            return children_first && a.end > a.start ? a.id > b.id : a.id < b.id;
        });
        size_t crossings = 0;
        std::vector<Open> calls, frames;
        for (size_t at = 0; at < ids.size(); ++at) {
            const Slice slice = slice_of(ids[at]);
            const bool nests = slice.start != kNoTime && slice.level != kFlatLevel;
            parent[slice.id] = -1;
            depth[slice.id] = 0;
            self_time[slice.id] = duration[slice.id];
            frame[slice.id] = nests ? innermost_frame(frames, slice) : -1;
            if (nests) crossings += place(slice, slice.level == kFrameLevel ? frames : calls, parent, depth, self_time);
        }
        return crossings;
    });
}

}  // namespace stepscope
