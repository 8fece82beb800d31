// Protobuf's wire format. Every read is checked against the end of its message.
#pragma once

#include <cstdint>
#include <string_view>
#include <tuple>
#include <vector>

#include "column.hpp"
#include "span.hpp"

namespace stepscope {

enum Wire { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

struct Cursor {
    const uint8_t* data;
    size_t at, end;

    bool varint(uint64_t& value) {
        value = 0;
        for (unsigned shift = 0; shift < 64 && at < end; shift += 7) {
            const uint8_t byte = data[at++];
            value |= static_cast<uint64_t>(byte & 0x7F) << shift;
            if (byte < 0x80) return true;
        }
        return false;
    }

    bool skip(uint64_t size) {
        if (size > end - at) return false;
        at += size;
        return true;
    }

    bool fixed(unsigned size, uint64_t& value) {
        if (!skip(size)) return false;
        value = 0;
        for (unsigned i = 1; i <= size; ++i) value = value << 8 | data[at - i];
        return true;
    }

    // The value of a run of bytes is its length.
    bool field(uint64_t& tag, uint64_t& value) {
        if (!varint(tag) || tag < 8 || tag > INT32_MAX) return false;
        switch (tag & 7) {
            case kVarint: return varint(value);
            case kFixed64: return fixed(8, value);
            case kBytes: return varint(value) && skip(value);
            case kFixed32: return fixed(4, value);
            default: return false;
        }
    }
};

inline std::tuple<Column<int32_t>, Column<int32_t>, Column<int64_t>, Column<int64_t>> protobuf_fields(
    In<uint8_t> data, In<int64_t> starts, In<int64_t> ends, Out<int64_t> stopped) {
    Column<int32_t> owners, tags;
    Column<int64_t> values, field_ends;
    for (size_t i = 0, count = common_size(starts, ends, stopped); i < count; ++i) {
        const int64_t start = stopped[i] = starts[i];
        const In<uint8_t> message = data.slice(start, ends[i]);
        Cursor cursor{message.data(), 0, message.size()};
        for (uint64_t tag, value; cursor.at < cursor.end && cursor.field(tag, value);) {
            owners.push(static_cast<int32_t>(i));
            tags.push(static_cast<int32_t>(tag));
            values.push(static_cast<int64_t>(value));
            field_ends.push(stopped[i] = start + static_cast<int64_t>(cursor.at));
        }
    }
    return {std::move(owners), std::move(tags), std::move(values), std::move(field_ends)};
}

inline void first_equal_bytes(In<uint8_t> data, In<int64_t> starts, In<int64_t> ends, Out<int64_t> firsts) {
    const size_t count = common_size(starts, ends, firsts);
    const auto text = [&](size_t row) {
        const In<uint8_t> bytes = data.slice(starts[row], ends[row]);
        return std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    };
    struct Slot {
        size_t hash = 0;
        int64_t row = -1;
    };
    // Open addressing is several times as quick as std::unordered_map, which allocates a node for each text.
    size_t size = 2;
    while (size < count + count / 4 + 1) size *= 2;
    std::vector<Slot> slots(size);
    for (size_t i = 0; i < count; ++i) {
        const size_t hash = std::hash<std::string_view>{}(text(i));
        size_t at = hash & (size - 1);
        while (slots[at].row >= 0 && (slots[at].hash != hash || text(slots[at].row) != text(i))) {
            at = (at + 1) & (size - 1);
        }
        if (slots[at].row < 0) slots[at] = {hash, static_cast<int64_t>(i)};
        firsts[i] = slots[at].row;
    }
}

}  // namespace stepscope
