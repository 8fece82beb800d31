// Quicker forms of NumPy's lookups, for columns of millions of rows that are mostly in order of time.
#pragma once

#include <algorithm>
#include <tuple>

#include "column.hpp"
#include "lexer.hpp"
#include "runs.hpp"
#include "span.hpp"

namespace stepscope {

// As in NumPy, a negative row counts from the end.
inline size_t row_of(int64_t row, size_t size) { return static_cast<size_t>(row) + (row < 0 ? size : 0); }

// NumPy would first widen the rows to 64 bits.
template <typename Item>
void take(In<Item> values, In<int32_t> rows, Out<Item> taken) {
    const size_t count = common_size(rows, taken);
    for (size_t i = 0; i < count; ++i) taken.data()[i] = values[row_of(rows.data()[i], values.size())];
}

inline void mark(In<int32_t> rows, Out<bool> marked) {
    for (size_t i = 0; i < rows.size(); ++i) marked[row_of(rows.data()[i], marked.size())] = true;
}

// Each search first looks near the last one's result.
inline void search_sorted(In<int64_t> sorted, In<int64_t> wanted, bool right, Out<int64_t> places) {
    constexpr size_t kNear = 64;
    const int64_t* const keys = sorted.data();
    size_t last = 0;
    for (size_t i = 0, count = common_size(wanted, places); i < count; ++i) {
        const auto is_before = [value = wanted[i], right](int64_t key) { return key < value || (right && key == value); };
        size_t low = last, high = last;
        for (size_t step = 1; high < sorted.size() && is_before(keys[high]); step *= 2) {
            low = high + 1;
            high = step > kNear ? sorted.size() : std::min(high + step, sorted.size());
        }
        for (size_t step = 1; low > 0 && !is_before(keys[low - 1]); step *= 2) {
            high = low - 1;
            low = step > kNear ? 0 : low - std::min(step, low);
        }
        last = static_cast<size_t>(std::partition_point(keys + low, keys + high, is_before) - keys);
        places[i] = static_cast<int64_t>(last);
    }
}

// Marks the rows whose start and duration are both known.
inline void find_timed(In<int64_t> start, In<int64_t> duration, In<int64_t> rows, Out<bool> is_timed) {
    const size_t size = common_size(start, duration);
    for (size_t i = 0, count = common_size(rows, is_timed); i < count; ++i) {
        const size_t row = row_of(rows[i], size);
        is_timed[i] = (start[row] != kNoTime) & (duration[row] >= 0);
    }
}

// The starts and ends of the stretches that the timed ones of `rows` cover.
inline std::tuple<Column<int64_t>, Column<int64_t>> cover(In<int64_t> start, In<int64_t> duration, In<int64_t> rows) {
    struct Stretch {
        int64_t start, end;
    };
    Column<Stretch> stretches;
    stretches.reserve_more(1);
    const auto join = [](Stretch& last, const Stretch& next) {
        const bool touches = last.start <= next.start && next.start <= last.end;
        if (touches) last.end = std::max(last.end, next.end);
        return touches;
    };
    const size_t size = common_size(start, duration);
    for (size_t i = 0; i < rows.size(); ++i) {
        const size_t row = row_of(rows[i], size);
        if (start[row] == kNoTime || duration[row] < 0) continue;
        Stretch next{start[row], 0};
        if (__builtin_add_overflow(next.start, duration[row], &next.end)) next.end = INT64_MAX;
        if (!stretches.size() || !join(stretches.data()[stretches.size() - 1], next)) stretches.push(next);
    }
    merge_runs(stretches.data(), stretches.size(), [](const Stretch& a, const Stretch& b) { return a.start < b.start; });
    size_t kept = 0;
    for (size_t i = 0; i < stretches.size(); ++i) {
        if (!kept || !join(stretches.data()[kept - 1], stretches[i])) stretches.data()[kept++] = stretches[i];
    }
    Column<int64_t> starts, ends;
    starts.reserve_exactly(kept);
    ends.reserve_exactly(kept);
    for (size_t i = 0; i < kept; ++i) starts.push(stretches[i].start), ends.push(stretches[i].end);
    return {std::move(starts), std::move(ends)};
}

}  // namespace stepscope
