// Loops over columns that NumPy cannot express. Callers allocate the outputs, which may be mapped files.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <tuple>

#include "cell_text.hpp"
#include "lexer.hpp"

namespace stepscope {

inline void inherit(In<int32_t> order, In<int32_t> parent, Out<int32_t> values) {
    for (size_t i = 0, count = common_size(order, parent, values); i < count; ++i) {
        const int32_t id = order[i];
        if (values[id] < 0 && parent[id] >= 0) values[id] = values[parent[id]];
    }
}

inline void add_to_ancestors(In<int32_t> order, In<int32_t> parent, Out<int64_t> values) {
    for (size_t i = common_size(order, parent, values); i-- > 0;) {
        const int32_t id = order[i];
        if (parent[id] >= 0) __builtin_add_overflow(values[parent[id]], values[id], &values[parent[id]]);
    }
}

inline void pair_up(In<int64_t> group, In<bool> opens, bool first_in_first_out, Out<int64_t> partner) {
    std::deque<size_t> waiting;
    for (size_t i = 0, count = common_size(group, opens, partner); i < count; ++i) {
        if (i > 0 && group[i] != group[i - 1]) waiting.clear();
        partner[i] = -1;
        if (opens[i]) {
            waiting.push_back(i);
        } else if (!waiting.empty()) {
            const size_t opener = first_in_first_out ? waiting.front() : waiting.back();
            first_in_first_out ? waiting.pop_front() : waiting.pop_back();
            partner[opener] = static_cast<int64_t>(i);
            partner[i] = static_cast<int64_t>(opener);
        }
    }
}

inline Column<int32_t> trace_back(In<int32_t> source, In<int32_t> last_edge, In<int64_t> time, int64_t node,
                                  int64_t until) {
    Column<int32_t> edges;
    const size_t longest = common_size(last_edge, time);  // any longer path is a cycle
    while (last_edge[node] >= 0 && time[node] > until && edges.size() < longest) {
        edges.push(last_edge[node]);
        node = source[last_edge[node]];
    }
    return edges;
}

// Up to 15 digits and a power of ten are both exact as doubles, so their quotient is correctly rounded.
inline bool read_short_decimal(std::string_view text, std::string_view unit, double& number) {
    int64_t digits = 0, scale = 0;
    size_t at = 0;
    for (; at < text.size() && at < 15 && (is_digit(text[at]) || (text[at] == '.' && scale == 0 && at > 0)); ++at) {
        scale = text[at] == '.' ? 1 : scale * 10;
        if (text[at] != '.') digits = digits * 10 + (text[at] - '0');
    }
    number = static_cast<double>(digits) / static_cast<double>(scale ? scale : 1);
    return at > 0 && (at == text.size() || text.substr(at) == unit);
}

template <typename Combine>
void reduce_by(In<int64_t> group, In<int64_t> values, Out<int64_t> results, Combine combine) {
    for (size_t i = 0, count = common_size(group, values); i < count; ++i) {
        results[group[i]] = combine(results[group[i]], values[i]);
    }
}

inline void add_by(In<int64_t> group, In<int64_t> values, Out<int64_t> results) {
    reduce_by(group, values, results,
              [](int64_t a, int64_t b) { return __builtin_add_overflow(a, b, &a) ? INT64_MAX : a; });
}

inline void raise_by(In<int64_t> group, In<int64_t> values, Out<int64_t> results) {
    reduce_by(group, values, results, [](int64_t a, int64_t b) { return std::max(a, b); });
}

// `parse` converts a valid JSON number.
template <double parse(const char*)>
void texts_as_floats(In<int64_t> offsets, In<uint8_t> bytes, In<int64_t> indices, const char* unit,
                     Out<double> numbers) {
    const TextsView texts{offsets, bytes};
    std::string padded;
    for (size_t i = 0, count = common_size(indices, numbers); i < count; ++i) {
        const std::string_view text = texts[indices[i]];
        const size_t quotes = text.size() > 2 && text.front() == '"';
        if (read_short_decimal(text.substr(quotes, text.size() - 2 * quotes), unit, numbers[i])) continue;
        padded.assign(text.substr(quotes, text.size() - 2 * quotes));
        const char* end = padded.c_str();
        const bool is_number = skip_number(end) && (*end == '\0' || std::strcmp(end, unit) == 0);
        padded.resize(static_cast<size_t>(end - padded.c_str()));
        numbers[i] = is_number ? parse(padded.c_str()) : std::nan("");
    }
}

inline std::tuple<Column<int64_t>, Column<char>> objects_as_text(
    In<int32_t> shape, In<int64_t> first_cell, uint8_t scope, In<int64_t> cells, In<int64_t> shape_start,
    In<int32_t> member_key, In<uint8_t> member_scope, In<int64_t> key_offsets, In<uint8_t> key_bytes,
    In<int64_t> value_offsets, In<uint8_t> value_bytes) {
    const CellStore store{cells, shape_start, member_key, member_scope, {key_offsets, key_bytes},
                          {value_offsets, value_bytes}};
    Column<int64_t> offsets;
    Column<char> text;
    offsets.push(0);
    for (size_t i = 0, count = common_size(shape, first_cell); i < count; ++i) {
        append_object(store, shape[i], first_cell[i], static_cast<Scope>(scope), text);
        offsets.push(static_cast<int64_t>(text.size()));
    }
    return {std::move(offsets), std::move(text)};
}

}  // namespace stepscope
