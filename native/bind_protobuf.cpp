// Protobuf's wire format as columns, for any schema.
#include <string_view>
#include <unordered_map>

#include "bindings.hpp"
#include "protobuf.hpp"

namespace stepscope {
namespace {

Cursor cursor_over(const In<uint8_t>& data, int64_t start, int64_t end) {
    if (start < 0 || end < start || static_cast<size_t>(end) > data.size()) throw std::out_of_range("no such bytes");
    return {data.data(), static_cast<size_t>(start), static_cast<size_t>(end)};
}

nb::tuple protobuf_fields(In<uint8_t> data, In<int64_t> starts, In<int64_t> ends, Out<int64_t> stopped) {
    Column<int32_t> owners, tags;
    Column<int64_t> values, field_ends;
    {
        const nb::gil_scoped_release unlocked;
        for (size_t i = 0, count = common_size(starts, ends, stopped); i < count; ++i) {
            Cursor cursor = cursor_over(data, starts(i), ends(i));
            stopped(i) = starts(i);
            for (uint64_t tag, value; cursor.at < cursor.end && cursor.field(tag, value);) {
                owners.push(static_cast<int32_t>(i));
                tags.push(static_cast<int32_t>(tag));
                values.push(static_cast<int64_t>(value));
                field_ends.push(stopped(i) = static_cast<int64_t>(cursor.at));
            }
        }
    }
    return nb::make_tuple(hand_over(owners), hand_over(tags), hand_over(values), hand_over(field_ends));
}

void first_equal_bytes(In<uint8_t> data, In<int64_t> starts, In<int64_t> ends, Out<int64_t> firsts) {
    std::unordered_map<std::string_view, int64_t> seen;
    for (size_t i = 0, count = common_size(starts, ends, firsts); i < count; ++i) {
        const Cursor cursor = cursor_over(data, starts(i), ends(i));
        const std::string_view bytes(reinterpret_cast<const char*>(cursor.data) + cursor.at, cursor.end - cursor.at);
        firsts(i) = seen.try_emplace(bytes, static_cast<int64_t>(i)).first->second;
    }
}

}  // namespace

void bind_protobuf(nb::module_& module) {
    module.def("protobuf_fields", &protobuf_fields);
    module.def("first_equal_bytes", &first_equal_bytes, WithoutGil());
}

}  // namespace stepscope
