#include "holes.hpp"

#include <algorithm>
#include <cctype>

namespace stepscope {
namespace {

constexpr size_t kMostLineBreaks = 1000;
constexpr size_t kLongestRun = 1 << 20;
constexpr size_t kMostSeams = 64;     // of one sign. More are the writer's way.
constexpr size_t kFewestEvents = 16;  // from which to tell what is usual in a file

bool is_base64(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '+' || c == '/'; }

// `run` lies in a string of the text from `first` to `end`.
bool is_likely_in_string(std::string_view run, const char* first, const char* end, bool is_valid) {
    const char *const before = run.data(), *const after = before + run.size();
    // A hole would leave some of the string.
    if (before[-1] == '"' && after < end && *after == '"' && (is_valid || run[0] > ' ')) return true;
    if (run[0] == ' ') return run.size() < 96;
    if (std::string_view("=-_*#~.+>0").find(run[0]) != std::string_view::npos) return run.size() <= 160;
    constexpr ptrdiff_t kAround = 24;
    return run[0] == 'A' && before - first > kAround && end - after > kAround &&
           std::all_of(before - kAround, before, is_base64) && std::all_of(after, after + kAround, is_base64);
}

}  // namespace

bool Garbage::is_hole_by(const char* p) {
    const auto byte = static_cast<unsigned char>(*p);
    run_ = *p == p[-1] ? run_ + 1 : 1;
    if (byte == '"') return run_ >= kShortestEvent;
    // A run from the string's first byte on may be all of it.
    if (byte >= ' ' && byte < 0x80) return run_ == kLongestRun && *(p - run_) != '"';
    if (is_space(*p)) return (*p == '\n' && ++line_breaks_ > kMostLineBreaks) || run_ >= kShortestEvent;
    if (byte >= 0x80) {
        if (valid_until_ && p < valid_until_) return false;
        const char* next = p;
        if (window_.lex(next, skip_utf8_character)) return valid_until_ = next, false;
        ++invalid_;
    } else if (byte != 0x1B) {  // that one colours a log line
        ++controls_;
    }
    // Text in another encoding is invalid throughout, but has no control characters.
    return run_ >= (byte == 0 || byte == 0xFF ? 4 : 16) || (controls_ > 0 && controls_ + invalid_ >= 20);
}

const char* find_run(const char* p, const char* end) {
    for (; end - p >= Block::kSize; p += kShortestEvent - Block::kSize) {
        if (Block(p).are_equal_or_blank(Block(p + 1)) % 0x8000 == 0x7FFF) return p;
    }
    return end;
}

std::string_view find_filler(const char* first, const char* end, ptrdiff_t indentation, bool is_valid) {
    bool in_string = false;
    for (const char *p = first, *next; p < end; p = next) {
        const bool is_blank = !in_string && is_space(*p);
        next = p + 1;
        if (*p == '"') {
            in_string = !in_string;
            continue;
        }
        if (*p == '\\') {
            ++next;
            continue;
        }
        while (next < end && (is_blank ? is_space(*next) : *next == *p)) ++next;
        const std::string_view run(p, static_cast<size_t>(next - p));
        bool is_likely = next - p < kShortestEvent;
        if (is_blank) {
            // Each level of a pretty-printed file is at most twice as deep as the one around it.
            const size_t line = run.rfind('\n');
            const auto depth = static_cast<ptrdiff_t>(run.size() - line - 1);
            is_likely |= line < 16 && depth <= 2 * indentation;
            if (line != std::string_view::npos) indentation = depth;
        } else if (!is_likely) {
            const bool is_nesting = *p == '[' || *p == ']' || *p == '}';
            is_likely = in_string ? is_likely_in_string(run, first, end, is_valid) : is_nesting;
        }
        if (!is_likely) return run;
    }
    return {};
}

bool holds_remains_of_key(std::string_view body) {
    size_t quotes = 0;
    bool has_key = false;
    for (size_t at = 0; at < body.size(); ++at) {
        if (body[at] == '\\') {
            ++at;
        } else if (body[at] == '"') {
            const bool ends_key = at + 1 < body.size() && body[at + 1] == ':';
            const bool ends_value = body.substr(at + 1, 2) == ",\"" || body.substr(at + 1, 3) == ", \"";
            if ((ends_key || ends_value) && quotes % 2 == 0) return true;  // in pasted JSON, a quote would open it
            has_key |= ends_key;
            ++quotes;
        }
    }
    return has_key && quotes % 2 != 0;
}

void Doubts::add(Sign sign, int64_t offset, const size_t* uses) {
    std::vector<Doubt>& doubts = by_sign_[static_cast<size_t>(sign)];
    if (doubts.size() <= kMostSeams) doubts.push_back({offset, uses});
}

void Doubts::add(Sign sign, int64_t offset, std::string_view text) {
    if (by_sign_[static_cast<size_t>(sign)].size() > kMostSeams) return;
    add(sign, offset, &++uses_of_text_[std::hash<std::string_view>()(text)]);
}

std::vector<int64_t> Doubts::seams(size_t event_count) const {
    std::vector<int64_t> offsets;
    for (size_t index = 0; index < by_sign_.size(); ++index) {
        const auto sign = static_cast<Sign>(index);
        const std::vector<Doubt>& doubts = by_sign_[index];
        const bool is_weak = sign == Sign::odd_keys || sign == Sign::odd_repair;
        if (doubts.size() > kMostSeams || (is_weak && doubts.size() * kFewestEvents > event_count)) continue;
        for (const Doubt& doubt : doubts) {
            if (!doubt.uses || *doubt.uses <= 1) offsets.push_back(doubt.offset);
        }
    }
    std::sort(offsets.begin(), offsets.end());
    return offsets;
}

}  // namespace stepscope
