#include "longest_paths.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "lexer.hpp"

namespace stepscope {

void longest_paths(In<int32_t> source, In<int32_t> target, In<int64_t> weight, In<int64_t> recorded, Out<int64_t> time,
                   Out<int32_t> last_edge, Out<int32_t> first_out, Out<int32_t> waiting_for, Out<int32_t> next_out) {
    const size_t edge_count = common_size(source, target, weight, next_out);
    const size_t node_count = common_size(recorded, time, last_edge, first_out, waiting_for);
    for (size_t node = 0; node < node_count; ++node) first_out[node] = -1, waiting_for[node] = 0;
    // Each node's edges form a list, in their own order.
    for (size_t edge = edge_count; edge--;) {
        checked(std::max<size_t>(source[edge], target[edge]), node_count);
        if (weight[edge] == kNoTime) continue;
        next_out[edge] = std::exchange(first_out[source[edge]], static_cast<int32_t>(edge));
        ++waiting_for[target[edge]];
    }

    std::vector<int32_t> ready, by_recorded_time;
    for (size_t node = 0; node < node_count; ++node) {
        last_edge[node] = -1;
        if (waiting_for[node] == 0) ready.push_back(static_cast<int32_t>(node));
    }
    for (size_t done = 0, next_to_force = 0; done < node_count; ++done) {
        if (ready.empty()) {
            if (by_recorded_time.empty()) {
                by_recorded_time.resize(node_count);
                std::iota(by_recorded_time.begin(), by_recorded_time.end(), 0);
                std::stable_sort(by_recorded_time.begin(), by_recorded_time.end(),
                                 [&](int32_t a, int32_t b) { return recorded[a] < recorded[b]; });
            }
            while (waiting_for[by_recorded_time[next_to_force]] == 0) ++next_to_force;
            ready.push_back(by_recorded_time[next_to_force]);
            waiting_for[ready.back()] = 0;
        }
        const int32_t node = ready.back();
        ready.pop_back();
        if (time[node] == kNoTime) time[node] = recorded[node];
        for (int32_t edge = first_out[node]; edge >= 0; edge = next_out[edge]) {
            const int32_t next = target[edge];
            if (waiting_for[next] == 0) continue;  // it was forced
            int64_t arrival;
            if (__builtin_add_overflow(time[node], weight[edge], &arrival)) arrival = INT64_MAX;
            if (arrival > time[next]) time[next] = arrival, last_edge[next] = edge;
            if (--waiting_for[next] == 0) ready.push_back(next);
        }
    }
}

}  // namespace stepscope
