// The promises of the protobuf decoder, on any bytes, and on every run of bytes inside them.
#include <algorithm>
#include <array>
#include <vector>

#include "protobuf.hpp"
#include "require.hpp"

namespace stepscope {
namespace {

using Bytes = std::vector<uint8_t>;
using Field = std::array<uint64_t, 3>;  // tag, value, end

std::vector<Field> fields_of(const Bytes& message) {
    std::vector<Field> fields;
    Cursor cursor{message.data(), 0, message.size()};
    for (uint64_t tag, value; cursor.at < cursor.end && cursor.field(tag, value);) {
        require(cursor.at <= cursor.end, "a field ends within its message");
        require(fields.empty() || fields.back()[2] < cursor.at, "each field moves on");
        fields.push_back({tag, value, cursor.at});
    }
    return fields;
}

// Each message is copied to a block of its own size, so that reading past it is seen.
void check(const Bytes& message, int depth) {
    const auto fields = fields_of(message);
    const size_t cut = message.empty() ? 0 : message.size() * message.back() / 256;
    const auto lost = std::find_if(fields.begin(), fields.end(), [&](const Field& field) { return field[2] > cut; });
    require(fields_of(Bytes(message.data(), message.data() + cut)) == std::vector<Field>(fields.begin(), lost),
            "a cut message keeps exactly its complete fields");
    for (const auto& [tag, length, end] : fields) {
        if ((tag & 7) != kBytes || depth == 6) continue;
        require(length < end, "a run of bytes starts within its message");
        check(Bytes(message.data() + end - length, message.data() + end), depth + 1);
    }
}

}  // namespace
}  // namespace stepscope

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    stepscope::check({data, data + size}, 0);
    return 0;
}
