#include "lexer.hpp"

#include <algorithm>

#include "limits.hpp"

namespace stepscope {
namespace {

constexpr int64_t kMaxTime = 4'000'000'000'000'000'000;  // so that a start plus a duration cannot overflow

bool read_hex4(const char*& p, uint32_t& code) {
    code = 0;
    for (int i = 0; i < 4; ++i, ++p) {
        const int letter = (*p | 0x20) - 'a';
        if (!is_digit(*p) && (letter < 0 || letter > 5)) return false;
        code = code * 16 + static_cast<uint32_t>(is_digit(*p) ? *p - '0' : letter + 10);
    }
    return true;
}

bool skip_word(const char*& p, std::string_view word) {
    for (const char expected : word) {
        if (*p != expected) return false;
        ++p;
    }
    return true;
}

bool skip_digits(const char*& p) {
    if (!is_digit(*p)) return false;
    while (is_digit(*p)) ++p;
    return true;
}

// `p` is just past "\u".
bool read_code_point(const char*& p, uint32_t& code) {
    if (!read_hex4(p, code)) return false;
    if (code < 0xD800 || code > 0xDFFF) return true;
    uint32_t low;
    if (code > 0xDBFF || !skip_word(p, "\\u") || !read_hex4(p, low) || low < 0xDC00 || low > 0xDFFF) return false;
    code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    return true;
}

void append_utf8(std::string& text, uint32_t code) {
    static constexpr uint32_t kLead[] = {0, 0xC0, 0xE0, 0xF0};
    const int tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    text += static_cast<char>(kLead[tail] | code >> 6 * tail);
    for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

bool skip_container(const char*& p, int depth) {
    check_depth(depth + 1);
    const char closer = *p == '{' ? '}' : ']';
    p = skip_space(p + 1);
    if (*p == closer) return ++p, true;
    for (;;) {
        if (closer == '}' && !skip_key(p)) return false;
        if (!skip_value(p, depth + 1)) return false;
        p = skip_space(p);
        if (*p == closer) return ++p, true;
        if (*p != ',') return false;
        p = skip_space(p + 1);
    }
}

}  // namespace

bool skip_utf8_character(const char*& p) {
    const auto lead = static_cast<unsigned char>(*p);
    if (lead < 0xC2 || lead > 0xF4) return false;
    // The second byte's range rules out overlong forms, surrogates and code points past U+10FFFF.
    unsigned char low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    ++p;
    for (int left = 1 + (lead >= 0xE0) + (lead >= 0xF0); left > 0; --left, ++p, low = 0x80, high = 0xBF) {
        const auto next = static_cast<unsigned char>(*p);
        if (next < low || next > high) return false;
    }
    return true;
}

bool skip_escape(const char*& p) {
    ++p;
    uint32_t code;
    if (*p == 'u') return read_code_point(++p, code);
    if (std::string_view("\"\\/bfnrt").find(*p) == std::string_view::npos) return false;
    return ++p, true;
}

bool skip_number(const char*& p) {
    if (*p == '-') ++p;
    if (*p == '0') {
        ++p;
    } else if (!skip_digits(p)) {
        return false;
    }
    if (*p == '.' && !skip_digits(++p)) return false;
    if ((*p | 0x20) != 'e') return true;
    ++p;
    if (*p == '+' || *p == '-') ++p;
    return skip_digits(p);
}

bool skip_key(const char*& p) {
    if (*p != '"' || !skip_string(p)) return false;
    p = skip_space(p);
    if (*p != ':') return false;
    p = skip_space(p + 1);
    return true;
}

bool skip_value(const char*& p, int depth) {
    switch (*p) {
        case '"': return skip_string(p);
        case '{':
        case '[': return skip_container(p, depth);
        case 't': return skip_word(p, "true");
        case 'f': return skip_word(p, "false");
        case 'n': return skip_word(p, "null");
        default: return skip_number(p);
    }
}

std::string unescape(std::string_view body) {
    std::string text;
    text.reserve(body.size() + Block::kSize);
    for (const char *p = body.data(), *end = p + body.size(); p < end;) {
        if (*p != '\\') {
            text += *p++;
            continue;
        }
        const char letter = p[1];
        p += 2;
        uint32_t code;
        if (letter == 'u' && read_code_point(p, code)) {
            append_utf8(text, code);
        } else {
            const size_t control = std::string_view("bfnrt").find(letter);
            text += control == std::string_view::npos ? letter : "\b\f\n\r\t"[control];
        }
    }
    return text;
}

size_t duration_suffix_length(std::string_view name) {
    if (name.size() < 6) return 0;
    const std::string_view unit = name.substr(name.size() - 4);
    if (unit != " ms]" && unit != " us]") return 0;
    const size_t opener = name.find_last_not_of("0123456789.-", name.size() - 5);
    return opener < name.size() - 5 && name[opener] == '[' ? name.size() - opener : 0;
}

int64_t microseconds_to_ns(std::string_view number) {
    const bool negative = number.front() == '-';
    number.remove_prefix(negative);
    size_t mantissa_size = 0;
    while (mantissa_size < number.size() && (number[mantissa_size] | 0x20) != 'e') ++mantissa_size;
    int64_t exponent = 0;
    for (const char c : number.substr(mantissa_size)) {
        if (is_digit(c)) exponent = std::min<int64_t>(exponent * 10 + (c - '0'), 1'000'000'000);
    }
    if (number.find('-') != std::string_view::npos) exponent = -exponent;
    const std::string_view mantissa = number.substr(0, mantissa_size);

    int64_t whole_digits = static_cast<int64_t>(std::min(mantissa.find('.'), mantissa.size())) + exponent + 3;
    int64_t ns = 0;
    for (const char c : mantissa) {
        if (c == '.') continue;
        if (whole_digits <= 0) {
            ns += whole_digits == 0 && c >= '5';
            break;
        }
        if (ns >= kMaxTime / 10) return kNoTime;
        ns = ns * 10 + (c - '0');
        --whole_digits;
    }
    for (; whole_digits > 0 && ns != 0; --whole_digits) {
        if (ns >= kMaxTime / 10) return kNoTime;
        ns *= 10;
    }
    return negative ? -ns : ns;
}

}  // namespace stepscope
