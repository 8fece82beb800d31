// The timeline's loops: slices into rows, the highest value of a range, and totals of a stretch of time.
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <vector>

#include "bindings.hpp"
#include "lexer.hpp"

namespace stepscope {
namespace {

constexpr size_t kFanOut = 16;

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

std::tuple<nb::object, nb::object, nb::object> lay_out(In<int32_t> order, In<int32_t> track, In<bool> aside,
                                                       In<int64_t> start, In<int64_t> duration, In<int32_t> parent,
                                                       In<int64_t> slack, Out<int32_t> lane) {
    const size_t count = common_size(order, track, aside, start, duration, parent, lane);
    Column<int32_t> ids, row_band;
    Column<int64_t> row_first;
    {
        const nb::gil_scoped_release release;
        for (size_t first = 0, end = 0; first < count; first = end) {
            const int32_t own = track(order(first));
            Lanes lanes[2];
            std::vector<size_t> next[2];
            for (; end < count && track(order(end)) == own; ++end) {
                const int32_t id = order(end), above = parent(id);
                if (start(id) == kNoTime) continue;
                const size_t side = aside(id), lowest = above < 0 ? 0 : static_cast<size_t>(lane(above)) + 1;
                const int64_t held = std::max(duration(id), slack(own)) - slack(own);
                const size_t taken = lanes[side].take(lowest, start(id), start(id) + held);
                lane(id) = static_cast<int32_t>(taken);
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
            for (size_t i = first; i < end; ++i) {
                const int32_t id = order(i);
                if (start(id) != kNoTime) ids.data()[next[aside(id)][static_cast<size_t>(lane(id))]++] = id;
            }
        }
    }
    return {hand_over(ids), hand_over(row_first), hand_over(row_band)};
}

// Above the values come levels that each hold the highest and the sum of every kFanOut entries below.
class Pyramid {
public:
    explicit Pyramid(In<float> values) : highest_{{values.data(), values.data() + values.size()}}, sums_(1) {
        const nb::gil_scoped_release release;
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
        for (size_t i = 0, count = common_size(firsts, ends, places, totals); i < count; ++i) {
            size_t first = static_cast<size_t>(firsts(i)), end = static_cast<size_t>(ends(i));
            if (first > end || end > highest_[0].size()) throw std::out_of_range("no such range");
            const float* best = nullptr;
            size_t best_level = 0;
            double total = 0;
            for (size_t level = 0; first < end; ++level, first /= kFanOut, end /= kFanOut) {
                const auto visit = [&](size_t at) {
                    total += sum(level, at);
                    if (!best || highest_[level][at] > *best) best = &highest_[level][at], best_level = level;
                };
                while (first < end && first % kFanOut) visit(first++);
                while (first < end && end % kFanOut) visit(--end);
            }
            for (; best_level > 0; --best_level) {
                const size_t at = static_cast<size_t>(best - highest_[best_level].data());
                const float* const block = &highest_[best_level - 1][at * kFanOut];
                best = std::max_element(block, block + kFanOut);
            }
            places(i) = best ? best - highest_[0].data() : -1;
            totals(i) = total;
        }
    }

private:
    double sum(size_t level, size_t at) const { return level ? sums_[level][at] : highest_[0][at]; }

    std::vector<std::vector<float>> highest_;
    std::vector<std::vector<double>> sums_;
};

// How far the slices of one owner have been counted, so that time in two of them counts once.
struct Counted {
    int32_t owner = -1;
    int64_t until = 0;

    int64_t more(int32_t whose, int64_t start, int64_t end) {
        if (std::exchange(owner, whose) != whose) until = start;
        const int64_t from = std::max(start, until);
        until = std::max(until, end);
        return until - from;
    }
};

void add(int64_t& total, int64_t more) {
    if (__builtin_add_overflow(total, more, &total)) total = INT64_MAX;
}

void total_by_name(In<int32_t> ids, In<int32_t> track, In<int32_t> name, In<int64_t> start, In<int64_t> duration,
                   In<int32_t> parent, In<int32_t> depth, In<bool> nests, int64_t from, int64_t to, Out<int64_t> calls,
                   Out<int64_t> total, Out<int64_t> self, Out<int32_t> longest) {
    common_size(track, name, start, duration, parent, depth);
    std::vector<Counted> by_name(common_size(calls, total, self, longest)), by_depth;
    for (size_t i = 0; i < ids.size(); ++i) {
        const int32_t id = ids(i), own = name(id);
        const int64_t end = start(id) + std::max<int64_t>(duration(id), 0);
        if (start(id) == kNoTime || start(id) >= to || (start(id) < from && end <= from)) continue;
        const int64_t first = std::max(start(id), from), last = std::min(end, to);
        if (!calls(own)++ || duration(id) > duration(longest(own))) longest(own) = id;
        add(total(own), nests(track(id)) ? by_name[own].more(track(id), first, last) : last - first);
        add(self(own), last - first);
        if (parent(id) < 0) continue;
        by_depth.resize(std::max(by_depth.size(), static_cast<size_t>(depth(id)) + 1));
        self(name(parent(id))) -= by_depth[depth(id)].more(parent(id), first, last);
    }
}

}  // namespace

void bind_timeline(nb::module_& module) {
    module.def("lay_out", &lay_out);
    module.def("total_by_name", &total_by_name, WithoutGil());
    nb::class_<Pyramid>(module, "Pyramid").def(nb::init<In<float>>()).def("over", &Pyramid::over, WithoutGil());
}

}  // namespace stepscope
