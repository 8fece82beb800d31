#include "cell_text.hpp"

#include <charconv>

namespace stepscope {
namespace {

void append_quoted(std::string_view key, Column<char>& text) {
    text.push('"');
    for (const char c : key) {
        if (static_cast<unsigned char>(c) < ' ') {
            text.append(c < 16 ? "\\u000" : "\\u001", 5);
            text.push("0123456789abcdef"[c & 15]);
            continue;
        }
        if (c == '"' || c == '\\') text.push('\\');
        text.push(c);
    }
    text.push('"');
}

void append_compact(std::string_view value, Column<char>& text) {
    bool in_string = false, escaped = false;
    for (const char c : value) {
        if (in_string || !is_space(c)) text.push(c);
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
    }
}

}  // namespace

void append_object(const CellStore& store, int32_t shape, int64_t first_cell, Scope scope, Column<char>& text) {
    text.push('{');
    const size_t opened = text.size();
    const size_t first = store.shape_start[shape], end = store.shape_start[shape + int64_t{1}];
    for (size_t member = first; member < end; ++member) {
        if (store.member_scope[member] != static_cast<uint8_t>(scope)) continue;
        if (text.size() > opened) text.push(',');
        append_quoted(store.keys[store.member_key[member]], text);
        text.push(':');
        const Cell cell = store.cells[first_cell + (member - first)];
        if (cell & 1) {
            append_compact(store.values[cell >> 1], text);
        } else {
            char digits[24];
            text.append(digits, static_cast<size_t>(std::to_chars(digits, std::end(digits), cell / 2).ptr - digits));
        }
    }
    text.push('}');
}

}  // namespace stepscope
