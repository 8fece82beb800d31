// The timeline's loops: slices into rows, the highest value of a range, and totals of a stretch of time.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "column.hpp"
#include "lexer.hpp"
#include "span.hpp"

namespace stepscope {

constexpr size_t kFanOut = 16;
constexpr size_t kAhead = 8;  // how many ranges ahead memory is fetched

// When each lane falls free, as a tree of minima: thousands of slices can be open at once.
class Lanes {
public:
    size_t take(size_t lowest, int64_t start, int64_t end) {
        while (std::max(lowest, used_) >= leaves_) grow();
        size_t node = leaves_ + lowest;
        while (free_at_[node] > start) {
            while (node & 1) node >>= 1;
            ++node;
        }
        while (node < leaves_) node = 2 * node + (free_at_[2 * node] > start);
        const size_t lane = node - leaves_;
        used_ = std::max(used_, lane + 1);
        for (free_at_[node] = end; node >>= 1;) refresh(node);
        return lane;
    }
    size_t used() const { return used_; }

private:
    void refresh(size_t node) { free_at_[node] = std::min(free_at_[2 * node], free_at_[2 * node + 1]); }
    void grow() {
        free_at_.insert(free_at_.begin(), leaves_, 0);
        leaves_ *= 2;
        free_at_.resize(2 * leaves_, INT64_MIN);
        for (size_t node = leaves_; --node;) refresh(node);
    }

    size_t leaves_ = 1, used_ = 0;
    std::vector<int64_t> free_at_{INT64_MIN, INT64_MIN};
};

inline std::tuple<Column<int32_t>, Column<int64_t>, Column<int32_t>> lay_out(
    In<int32_t> order, In<int32_t> track, In<bool> aside, In<int64_t> start, In<int64_t> duration, In<int32_t> parent,
    In<int64_t> slack, Out<int32_t> lane) {
    const size_t count = common_size(order, track, aside, start, duration, parent, lane);
    Column<int32_t> ids, row_band;
    Column<int64_t> row_first;
    for (size_t first = 0, end = 0; first < count; first = end) {
        const int32_t own = track[order[first]];
        Lanes lanes[2];
        std::vector<size_t> next[2];
        for (; end < count && track[order[end]] == own; ++end) {
            const int32_t id = order[end], above = parent[id];
            if (start[id] == kNoTime) continue;
            const size_t side = aside[id], lowest = above < 0 ? 0 : checked(lane[above], count) + 1;
            const int64_t held = std::max(duration[id], slack[own]) - slack[own];
            const size_t taken = lanes[side].take(lowest, start[id], start[id] + held);
            lane[id] = static_cast<int32_t>(taken);
            next[side].resize(lanes[side].used());
            ++next[side][taken];
        }
        for (int32_t side = 0; side < 2; ++side) {
            for (size_t& place : next[side]) {
                const size_t size = std::exchange(place, ids.size());
                row_band.push(2 * own + side);
                row_first.push(static_cast<int64_t>(place));
                ids.reserve_more(size);
                ids.extend(size);
            }
        }
        const Out<int32_t> placed = ids;
        for (size_t i = first; i < end; ++i) {
            const int32_t id = order[i];
            if (start[id] != kNoTime) placed[next[aside[id]].at(lane[id])++] = id;
        }
    }
    return {std::move(ids), std::move(row_first), std::move(row_band)};
}

// NumPy's searches run one after the other, and each waits for memory. These advance together, so their waits overlap.
inline void count_before(In<int64_t> sorted, In<int64_t> edges, Out<int64_t> counts) {
    const size_t count = common_size(edges, counts);
    if (!count) return;
    const int64_t *const values = sorted.data(), *const wanted = edges.data();
    const int64_t* const first = std::lower_bound(values, values + sorted.size(), wanted[0]);
    int64_t size = std::lower_bound(first, values + sorted.size(), wanted[count - 1]) - first;
    int64_t* const places = counts.data();
    std::fill_n(places, count, first - values);
    for (; size > 0; size /= 2) {
        const int64_t middle = size / 2, step = size - middle;
        for (size_t i = 0; i < count; ++i) places[i] += step & -int64_t{values[places[i] + middle] < wanted[i]};
    }
}

// Above the values come levels that each hold the highest and the sum of every kFanOut entries below.
class Pyramid {
public:
    explicit Pyramid(In<float> values) : highest_{{values.data(), values.data() + values.size()}}, sums_(1) {
        for (size_t level = 0; highest_[level].size() >= kFanOut; ++level) {
            const size_t size = highest_[level].size() / kFanOut;
            std::vector<float> highest(size);
            std::vector<double> sums(size);
            for (size_t i = 0; i < size; ++i) {
                const float* const block = &highest_[level][i * kFanOut];
                highest[i] = *std::max_element(block, block + kFanOut);
                for (size_t k = 0; k < kFanOut; ++k) sums[i] += sum(level, i * kFanOut + k);
            }
            highest_.push_back(std::move(highest));
            sums_.push_back(std::move(sums));
        }
    }

    void over(In<int64_t> firsts, In<int64_t> ends, Out<int64_t> places, Out<double> totals) const {
        const size_t count = common_size(firsts, ends, places, totals);
        for (size_t i = 0; i < count; ++i) In<float>(highest_[0]).slice(firsts[i], ends[i]);  // checks the range
        std::vector<uint8_t> levels(count);
        for (size_t i = 0; i < count; ++i) {
            if (i + kAhead < count) fetch_ends(firsts[i + kAhead], ends[i + kAhead]);
            size_t first = static_cast<size_t>(firsts[i]), end = static_cast<size_t>(ends[i]);
            uint64_t best = 0;
            double total = 0;
            for (size_t level = 0; first < end; ++level, first /= kFanOut, end /= kFanOut) {
                const auto visit = [&](size_t from, size_t to) {
                    for (size_t at = from; at < to; ++at) total += sum(level, at);
                    const uint64_t found = highest_of(level, from, to);
                    levels[i] = found > best ? static_cast<uint8_t>(level) : levels[i];
                    best = std::max(best, found);
                };
                const size_t inner_first = std::min((first + kFanOut - 1) / kFanOut * kFanOut, end);
                const size_t inner_end = std::max(end / kFanOut * kFanOut, inner_first);
                visit(std::exchange(first, inner_first), inner_first);
                visit(inner_end, std::exchange(end, inner_end));
            }
            places[i] = place_in(best);
            totals[i] = total;
        }
        // Level by level, so that the ranges wait for memory together.
        for (size_t level = highest_.size() - 1; level > 0; --level) {
            for (size_t i = 0; i < count; ++i) {
                if (i + kAhead < count && levels[i + kAhead] >= level) {
                    __builtin_prefetch(&highest_[level - 1][static_cast<size_t>(places[i + kAhead]) * kFanOut]);
                }
                if (levels[i] < level) continue;
                const size_t first = static_cast<size_t>(places[i]) * kFanOut;
                places[i] = place_in(highest_of(level - 1, first, first + kFanOut));
            }
        }
    }

private:
    // A value's bits above its place plus one. No value is negative, so these compare as the values do, with no branch.
    uint64_t highest_of(size_t level, size_t first, size_t end) const {
        uint64_t best = 0;
        for (size_t at = first; at < end; ++at) {
            uint32_t bits;
            std::memcpy(&bits, &highest_[level][at], sizeof bits);
            best = std::max(best, uint64_t{bits} << 32 | (at + 1));
        }
        return best;
    }
    static int64_t place_in(uint64_t found) { return static_cast<int64_t>(found & UINT32_MAX) - 1; }
    void fetch_ends(int64_t first, int64_t end) const {
        for (const int64_t at : {first, end}) __builtin_prefetch(highest_[0].data() + at);
    }
    double sum(size_t level, size_t at) const { return level ? sums_[level][at] : highest_[0][at]; }

    std::vector<std::vector<float>> highest_;
    std::vector<std::vector<double>> sums_;
};

// Measures the union of one owner's slices, given in order of their starts, so that overlaps count once.
struct UnionLength {
    int32_t owner = -1;
    int64_t until = 0;

    int64_t extend(int32_t whose, int64_t start, int64_t end) {
        if (std::exchange(owner, whose) != whose) until = start;
        const int64_t from = std::max(start, until);
        until = std::max(until, end);
        return until - from;
    }
};

inline void add_saturating(int64_t& total, int64_t more) {
    if (__builtin_add_overflow(total, more, &total)) total = INT64_MAX;
}

inline void total_by_name(In<int32_t> ids, In<int32_t> track, In<int32_t> name, In<int64_t> start, In<int64_t> duration,
                          In<int32_t> parent, In<int32_t> depth, In<bool> nests, int64_t from, int64_t to,
                          Out<int64_t> calls, Out<int64_t> total, Out<int64_t> self, Out<int32_t> longest) {
    const size_t count = common_size(track, name, start, duration, parent, depth);
    std::vector<UnionLength> by_name(common_size(calls, total, self, longest)), by_depth;
    for (size_t i = 0; i < ids.size(); ++i) {
        const int32_t id = ids[i], own = name[id];
        const int64_t end = start[id] + std::max<int64_t>(duration[id], 0);
        if (start[id] == kNoTime || start[id] >= to || (start[id] < from && end <= from)) continue;
        const int64_t first = std::max(start[id], from), last = std::min(end, to);
        if (!calls[own]++ || duration[id] > duration[longest[own]]) longest[own] = id;
        add_saturating(total[own], nests[track[id]] ? by_name[own].extend(track[id], first, last) : last - first);
        add_saturating(self[own], last - first);
        if (parent[id] < 0) continue;
        by_depth.resize(std::max(by_depth.size(), checked(depth[id], count) + 1));
        self[name[parent[id]]] -= by_depth[depth[id]].extend(parent[id], first, last);
    }
}

}  // namespace stepscope
