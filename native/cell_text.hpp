// Turns cells back into the JSON objects that they were read from.
#pragma once

#include "records.hpp"
#include "span.hpp"

namespace stepscope {

struct TextsView {
    In<int64_t> offsets;
    In<uint8_t> bytes;
    std::string_view operator[](size_t id) const {
        const In<uint8_t> text = bytes.slice(offsets[id], offsets[id + 1]);
        return {reinterpret_cast<const char*>(text.data()), text.size()};
    }
};

struct CellStore {
    In<Cell> cells;
    In<int64_t> shape_start;
    In<int32_t> member_key;
    In<uint8_t> member_scope;
    TextsView keys, values;
};

// Appends one compact object: the members of `scope` among the cells of one event.
void append_object(const CellStore& store, int32_t shape, int64_t first_cell, Scope scope, Column<char>& text);

}  // namespace stepscope
