// Looking ahead in damaged text, where the answer may depend on bytes that have not arrived yet.
#pragma once

#include <string_view>

#include "lexer.hpp"

namespace stepscope {

// Every look at or past the end is remembered. A caller that sees reached_end() while more input may come must throw
// its answer away and ask again later: that is what makes repairs independent of where buffers end.
class Window {
public:
    explicit Window(const char* end) : end_(end) {}

    bool reached_end() const { return reached_end_; }
    size_t work() const { return work_; }

    bool at_end(const char* p) {
        ++work_;
        if (p < end_) return false;
        return reached_end_ = true;
    }
    char at(const char* p) { return at_end(p) ? '\0' : *p; }

    const char* after_space(const char* p) {
        while (is_space(at(p))) ++p;
        return p;
    }
    const char* after_commas(const char* p) {
        while (is_space(at(p)) || at(p) == ',') ++p;
        return p;
    }

    // Runs one of the lexer's functions.
    template <typename Skip>
    bool lex(const char*& p, Skip skip) {
        const char* const first = p;
        const bool valid = skip(p);
        work_ += static_cast<size_t>(p - first);
        at_end(p);
        return valid;
    }

    // Whether an undamaged key and its colon stand at `p`. If so, `p` moves to the value.
    bool read_key(const char*& p, std::string_view& key);
    bool is_key(const char* p) {
        std::string_view key;
        return read_key(p, key);
    }
    bool is_events_key(const char* p);

    bool is_whole_event(const char* p);    // valid, with a phase, and followed by what follows events
    bool opens_like_event(const char* p);  // names a phase before any other brace
    bool is_event_start(const char* p) { return opens_like_event(p) || is_whole_event(p); }
    bool may_follow_event(const char* p);
    bool may_end_list(const char* p);  // `p` is on a closing bracket
    bool may_follow_header_field(const char* p);

private:
    const char* end_;
    bool reached_end_ = false;
    size_t work_ = 0;
};

}  // namespace stepscope
