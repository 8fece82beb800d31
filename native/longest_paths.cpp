#include "longest_paths.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "lexer.hpp"

namespace stepscope {

void longest_paths(const Edges& edges, size_t node_count, const int64_t* recorded, int64_t* time, int32_t* last_edge) {
    std::vector<int32_t> first_out(node_count + 2), outgoing(edges.count), waiting_for(node_count);
    for (size_t edge = 0; edge < edges.count; ++edge) {
        if (std::max<size_t>(edges.source[edge], edges.target[edge]) >= node_count) throw std::out_of_range("no such node");
        if (edges.weight[edge] == kNoTime) continue;
        ++first_out[edges.source[edge] + 2];
        ++waiting_for[edges.target[edge]];
    }
    std::partial_sum(first_out.begin(), first_out.end(), first_out.begin());
    for (size_t edge = 0; edge < edges.count; ++edge) {
        if (edges.weight[edge] != kNoTime) outgoing[first_out[edges.source[edge] + 1]++] = static_cast<int32_t>(edge);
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
            const int32_t edge = outgoing[at], target = edges.target[edge];
            if (waiting_for[target] == 0) continue;  // it was forced
            int64_t arrival;
            if (__builtin_add_overflow(time[node], edges.weight[edge], &arrival)) arrival = INT64_MAX;
            if (arrival > time[target]) time[target] = arrival, last_edge[target] = edge;
            if (--waiting_for[target] == 0) ready.push_back(target);
        }
    }
}

}  // namespace stepscope
