#include "window.hpp"

namespace stepscope {

bool Window::read_key(const char*& p, std::string_view& key) {
    const char* value = p;
    if (at(p) != '"' || !lex(value, skip_key)) return false;
    const std::string_view whole(p + 1, static_cast<size_t>(value - p - 1));
    key = whole.substr(0, whole.rfind('"'));
    p = value;
    return true;
}

bool Window::is_events_key(const char* p) {
    for (const char expected : std::string_view("\"traceEvents\"")) {
        if (at(p++) != expected) return false;
    }
    p = after_space(p);
    return at(p) == ':' && at(after_space(p + 1)) == '[';
}

bool Window::is_whole_event(const char* p) {
    if (at(p) != '{') return false;
    bool has_phase = false;
    do {
        p = after_space(p + 1);
        std::string_view key;
        if (!read_key(p, key)) return false;
        has_phase |= key == "ph" && at(p) == '"';
        if (!lex(p, [](const char*& value) { return skip_value(value, 1); })) return false;
        p = after_space(p);
    } while (at(p) == ',');
    return has_phase && at(p) == '}' && may_follow_event(p + 1);
}

bool Window::opens_like_event(const char* p) {
    if (at(p) != '{' || at(after_commas(p + 1)) != '"') return false;
    for (const char* const limit = ++p + 4096; p < limit && !at_end(p) && *p != '{' && *p != '}'; ++p) {
        if (*p != '"' || at(p + 1) != 'p' || at(p + 2) != 'h') continue;
        const char* value = p;
        std::string_view key;
        if (read_key(value, key) && key == "ph") return at(value) == '"' && at(value + 2) == '"';
    }
    return false;
}

bool Window::may_follow_event(const char* p) {
    const auto is_key_or_cut = [&](const char* key) { return lex(key, skip_key) || at_end(key); };
    p = after_commas(p);
    if (at(p) == '{') {
        p = after_commas(p + 1);
        if (at(p) != '}') return is_key_or_cut(p);
        p = after_space(p + 1);
        return at_end(p) || *p == ',' || *p == ']';
    }
    if (at(p) != ']') return at_end(p);
    p = after_space(p + 1);
    if (at(p) == ',') return is_key_or_cut(after_space(p + 1));
    return at_end(at(p) == '}' ? after_space(p + 1) : p);
}

bool Window::may_end_list(const char* p) {
    if (may_follow_event(p)) return true;
    // Else only padding, or the start of a second document, may follow.
    p = after_space(p + 1);
    if (at(p) == '}') p = after_space(p + 1);
    if (at(p) == '{') return is_key(after_space(p + 1));
    return at(p) == '\0' && at(p + 1) == '\0' && at(p + 2) == '\0' && at(p + 3) == '\0';
}

bool Window::may_follow_header_field(const char* p) {
    const char* const next = after_commas(p);
    if (at(next) == '"') return is_key(next) || at(after_space(p)) == ',';
    return at_end(at(next) == '}' ? after_space(next + 1) : next);
}

}  // namespace stepscope
