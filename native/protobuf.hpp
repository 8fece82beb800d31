// Protobuf's wire format. Every read is checked against the end of its message.
#pragma once

#include <cstddef>
#include <cstdint>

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

}  // namespace stepscope
