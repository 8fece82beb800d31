// Turns cells back into the JSON objects that they were read from.
#pragma once

#include "records.hpp"

namespace stepscope {

struct TextsView {
    const int64_t* offsets;
    const char* bytes;
    std::string_view operator[](int64_t id) const {
        return {bytes + offsets[id], static_cast<size_t>(offsets[id + 1] - offsets[id])};
    }
};

struct CellStore {
    const Cell* cells;
    const int64_t* shape_start;
    const int32_t* member_key;
    const uint8_t* member_scope;
    TextsView keys, values;
};

// Appends one compact object: the members of `scope` among the cells of one event.
void append_object(const CellStore& store, int32_t shape, int64_t first_cell, Scope scope, Column<char>& text);

}  // namespace stepscope
