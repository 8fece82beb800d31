// A stable sort for columns that are mostly in order.
#pragma once

#include <algorithm>
#include <vector>

namespace stepscope {

// Writers emit a track as a few sorted runs, so merging those is nearly linear.
template <typename Item, typename Less>
void merge_runs(Item* items, size_t count, Less less) {
    std::vector<size_t> edges{0};
    for (size_t i = 1; i < count; ++i) {
        if (less(items[i], items[i - 1])) edges.push_back(i);
    }
    edges.push_back(count);
    while (edges.size() > 2) {
        size_t kept = 1;
        for (size_t i = 2; i < edges.size(); i += 2) {
            Item* const middle = items + edges[i - 1];
            Item* const first = std::upper_bound(items + edges[i - 2], middle, *middle, less);
            Item* const last = std::lower_bound(middle, items + edges[i], middle[-1], less);
            std::inplace_merge(first, middle, last, less);
            edges[kept++] = edges[i];
        }
        if (edges.size() % 2 == 0) edges[kept++] = edges.back();
        edges.resize(kept);
    }
}

}  // namespace stepscope
