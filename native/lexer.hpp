// Strict JSON tokens. Each function moves `p` past its token and returns true, or leaves `p` on the first byte that
// cannot belong to it. The zero padding therefore makes text that merely ends early fail exactly at its end.
#pragma once

#include <limits>
#include <string>
#include <string_view>

#include "bytes.hpp"

namespace stepscope {

constexpr int64_t kNoTime = std::numeric_limits<int64_t>::min();

bool skip_utf8_character(const char*& p);
bool skip_escape(const char*& p);  // a lone surrogate fails: it has no UTF-8 form
bool skip_number(const char*& p);
bool skip_value(const char*& p, int depth);
bool skip_key(const char*& p);  // with its colon and the space around that

// The text between the quotes of a string that skip_string accepted.
std::string unescape(std::string_view body);

// The length of an ending such as "[3.636 ms]" or "[12.000 us]", or 0.
size_t duration_suffix_length(std::string_view name);

// Nanoseconds, rounded to nearest, from a number that skip_number accepted. kNoTime if it is out of range.
int64_t microseconds_to_ns(std::string_view number);

inline bool skip_string(const char*& p, bool& has_escapes) {
    for (++p;;) {
        p = skip_plain_text(p);
        if (*p == '"') return ++p, true;
        if (*p == '\\') {
            has_escapes = true;
            if (!skip_escape(p)) return false;
        } else if (!skip_utf8_character(p)) {
            return false;
        }
    }
}

inline bool skip_string(const char*& p) {
    bool has_escapes = false;
    return skip_string(p, has_escapes);
}

// Reads a run of digits, eight at a time, and returns its length. Past 19 digits `value` has wrapped.
inline size_t read_digits(const char*& p, uint64_t& value) {
    static constexpr uint64_t kPowers[] = {1, 10, 100, 1000, 10'000, 100'000, 1'000'000, 10'000'000, 100'000'000};
    const char* const first = p;
    value = 0;
    for (;;) {
        uint64_t word = load<uint64_t>(p) ^ 0x3030303030303030;
        const uint64_t others = (word | (word + 0x7676767676767676)) & 0x8080808080808080;
        const int count = others ? __builtin_ctzll(others) / 8 : 8;
        if (count == 0) break;
        word <<= 64 - 8 * count;
        word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;
        word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF;
        value = value * kPowers[count] + ((word * 10'000 + (word >> 32)) & 0xFFFFFFFF);
        p += count;
        if (count < 8) break;
    }
    return static_cast<size_t>(p - first);
}

// An integer of up to 18 digits that prints back as it was written. Otherwise `p` stays where it was.
inline bool read_small_integer(const char*& p, int64_t& value) {
    const bool negative = *p == '-';
    const char* const first = p + negative;
    const char* end = first;
    uint64_t magnitude;
    const size_t count = read_digits(end, magnitude);
    if (count - 1 >= 18 || *end == '.' || (*end | 0x20) == 'e') return false;
    if (*first == '0' && (count > 1 || negative)) return false;
    value = negative ? -static_cast<int64_t>(magnitude) : static_cast<int64_t>(magnitude);
    p = end;
    return true;
}

inline bool read_microseconds(const char*& p, int64_t& ns) {
    const char* end = p;
    uint64_t whole;
    const size_t count = read_digits(end, whole);
    if (count - 1 < 16 && whole < 4'000'000'000'000'000 && (*p != '0' || count == 1)) {
        int64_t fraction = 0;
        if (*end == '.' && is_digit(end[1]) && is_digit(end[2]) && is_digit(end[3])) {
            fraction = (end[1] - '0') * 100 + (end[2] - '0') * 10 + (end[3] - '0');
            end += 4;
        }
        if (*end == ',') {
            ns = static_cast<int64_t>(whole) * 1000 + fraction;
            p = end;
            return true;
        }
    }
    const char* const first = p;
    if (!skip_number(p)) return false;
    ns = microseconds_to_ns({first, static_cast<size_t>(p - first)});
    return true;
}

}  // namespace stepscope
