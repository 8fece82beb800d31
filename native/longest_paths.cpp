#include "longest_paths.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "lexer.hpp"

namespace stepscope {

void longest_paths(In<int32_t> source, In<int32_t> target, In<int64_t> weight, In<int64_t> recorded, Out<int64_t> time,
                   Out<int32_t> last_edge) {
    const size_t edge_count = common_size(source, target, weight), node_count = common_size(recorded, time, last_edge);
    std::vector<int32_t> first_out(node_count + 2), outgoing(edge_count), waiting_for(node_count);
    for (size_t edge = 0; edge < edge_count; ++edge) {
        checked(std::max<size_t>(source[edge], target[edge]), node_count);
        if (weight[edge] == kNoTime) continue;
        ++first_out[source[edge] + 2];
        ++waiting_for[target[edge]];
    }
    std::partial_sum(first_out.begin(), first_out.end(), first_out.begin());
    for (size_t edge = 0; edge < edge_count; ++edge) {
        if (weight[edge] != kNoTime) outgoing[first_out[source[edge] + 1]++] = static_cast<int32_t>(edge);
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
        for (int32_t at = first_out[node]; at < first_out[node + 1]; ++at) {
            const int32_t edge = outgoing[at], next = target[edge];
            if (waiting_for[next] == 0) continue;  // it was forced
            int64_t arrival;
            if (__builtin_add_overflow(time[node], weight[edge], &arrival)) arrival = INT64_MAX;
            if (arrival > time[next]) time[next] = arrival, last_edge[next] = edge;
            if (--waiting_for[next] == 0) ready.push_back(next);
        }
    }
}

}  // namespace stepscope
