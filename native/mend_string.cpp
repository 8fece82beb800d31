// The repairs inside one string, once its two ends are known.
#include <algorithm>
#include <cctype>

#include "mender.hpp"

namespace stepscope {
namespace {

struct Habits {
    bool literal_backslashes = false;  // one illegal escape shows that the writer escaped nothing
    bool slashed_quotes = true;        // every bare quote is a `\"` whose backslash became a slash
};

bool is_unicode_escape(const char* p) {
    return p[1] == 'u' && std::all_of(p + 2, p + 6, [](unsigned char c) { return std::isxdigit(c); });
}

Habits habits_of(const char* first, const char* end) {
    Habits habits;
    for (const char* p = first; p < end; ++p) {
        if (*p == '"') habits.slashed_quotes &= p > first && p[-1] == '/';
        if (*p != '\\') continue;
        const char* after = p;
        habits.literal_backslashes |= !(skip_escape(after) && after <= end) && !is_unicode_escape(p);
        ++p;
    }
    return habits;
}

}  // namespace

void append_mended_string(const char* first, const char* end, std::string& text, std::vector<Fault>& faults,
                          bool nothing_is_escaped) {
    const Habits habits = nothing_is_escaped ? Habits{true, false} : habits_of(first, end);
    const size_t earlier = faults.size();
    // One fault per kind and string, from its first bad byte to its last.
    const auto note = [&](FaultKind kind, const char* from, const char* to) {
        for (size_t i = earlier; i < faults.size(); ++i) {
            if (faults[i].kind == kind) return void(faults[i].end = to);
        }
        faults.push_back({kind, from, to});
    };
    text += '"';
    for (const char* p = first; p < end;) {
        const char* const from = p;
        const auto byte = static_cast<unsigned char>(*p);
        if (byte == '"' || (byte == '/' && habits.slashed_quotes && p + 1 < end && p[1] == '"')) {
            p += byte == '/' ? 2 : 1;
            text += "\\\"";
            note(FaultKind::unescaped_quote, from, p);
        } else if (byte == '\\' && habits.literal_backslashes) {
            text += "\\\\";
            note(FaultKind::backslash, from, ++p);
        } else if (byte < ' ') {
            text += byte < 16 ? "\\u000" : "\\u001";
            text += "0123456789abcdef"[byte & 15];
            note(FaultKind::control_character, from, ++p);
        } else if (byte != '\\' && byte < 0x80) {
            text += *p++;
        } else if (byte == '\\' ? skip_escape(p) : skip_utf8_character(p)) {
            text.append(from, p);
        } else {
            p = byte == '\\' ? from + 6 : std::max(p, from + 1);
            text += "\xEF\xBF\xBD";
            note(FaultKind::invalid_utf8, from, p);
        }
    }
    text += '"';
}

}  // namespace stepscope
