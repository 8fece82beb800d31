// What a scan produces: columns of events, and the texts, lanes and shapes that they refer to.
#pragma once

#include "column.hpp"
#include "pool.hpp"

namespace stepscope {

// A cell holds a small integer (times two) or the id of a pooled text (times two, plus one).
using Cell = int64_t;
inline Cell integer_cell(int64_t value) { return value * 2; }
inline Cell text_cell(int32_t id) { return Cell{id} * 2 + 1; }

// Where a member stood: in "args", beside it, or in an "args" that a later one replaced.
enum class Scope : uint8_t { argument, outer, replaced };

// The same order as Damage in model/damage.py.
enum class FaultKind : uint8_t {
    invalid_utf8,
    control_character,
    unescaped_quote,
    backslash,
    bad_value,
    punctuation,
    encoding,
    truncated,
    unreadable_text,
    not_an_event,
    trailing_data,
    padding,
};

struct EventColumns {
    Column<uint8_t> phase;
    Column<int32_t> name, category, lane, shape;
    Column<int64_t> start, duration, first_cell, offset;
};

struct Records {
    // Complete ("X") events are apart from the rest, so that they can become the events table without a copy.
    EventColumns slices, marks;
    Column<Cell> cells;
    int64_t cells_drained = 0;
    Column<uint8_t> fault_kind;
    Column<int64_t> fault_offset, fault_length;

    Pool names;   // decoded: names, categories, keys, process and thread ids
    Pool values;  // JSON text: every value that is not a small integer
    Column<Cell> lane_process, lane_thread;

    // A shape is the keys of an event's cells, in order: those from its `shape_start` to the next shape's.
    Column<int64_t> shape_start;
    Column<int32_t> member_key;
    Column<uint8_t> member_scope;
};

}  // namespace stepscope
