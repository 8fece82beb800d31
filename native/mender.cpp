#include "mender.hpp"

#include <algorithm>
#include <cctype>

namespace stepscope {
namespace {

constexpr int kAttemptsPerReading = 200;
constexpr ptrdiff_t kLongestDamagedKey = 256;
constexpr ptrdiff_t kLongestBareWord = 1024;
constexpr ptrdiff_t kMostStrayCommas = 8;
constexpr size_t kMostPastedLines = 64;  // with quotes in them. More are the remains of other events.

bool is_event_key(std::string_view key) {
    for (const char* known : {"pid", "tid", "ts", "ph", "cat", "dur", "args", "id", "id2", "bp", "s", "scope", "cname",
                              "tts", "tdur", "bind_id", "flow_in", "flow_out", "sf", "stack"}) {
        if (key == known) return true;
    }
    return false;
}

// The ways in which C, C++, Python and people print a number that is not one.
bool means_no_number(std::string_view word) {
    std::string lower;
    for (const char c : word) lower += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    lower.erase(0, lower.find_first_not_of("+-"));
    for (const char* known : {"inf", "infinity", "nan", "nan(ind)", "nan(snan)", "n/a", "none"}) {
        if (lower == known) return true;
    }
    return lower.rfind("1.#", 0) == 0;
}

}  // namespace

bool Mender::mend(const char*& p) {
    first_ = p;
    for (const Quotes quotes : {Quotes::all_escaped, Quotes::bare_in_pairs, Quotes::bare, Quotes::bare_before_any_key}) {
        quotes_ = quotes;
        ends_passed_over_.clear();
        const size_t work_before = window_.work();
        for (int tries = 0; tries < kAttemptsPerReading && window_.work() - work_before < kMaxUnitBytes; ++tries) {
            if (attempt()) return p = p_, true;
            // Valid but for the end of the text: no reading of quotes may turn a cut event into a whole one.
            if (quotes == Quotes::all_escaped && tries == 0 && window_.at_end(p_)) return false;
            if (strings_read_ == 0) break;
            ends_passed_over_.resize(strings_read_);
            ++ends_passed_over_.back();
        }
    }
    return false;
}

bool Mender::attempt() {
    p_ = first_;
    text.clear();
    faults.clear();
    oddity = {};
    event_keys_.clear();
    strings_read_ = 0;
    took_bare_quotes_ = has_time_ = repeats_key_ = false;
    if (unit_ == Unit::header_field) return member(1) && window_.may_follow_header_field(p_);
    if (!container(1)) return false;
    if (!has_time_) return !took_bare_quotes_ && window_.may_follow_event(p_);
    return !took_bare_quotes_ || (!repeats_key_ && window_.may_follow_event(p_));
}

bool Mender::value(Place place) {
    switch (window_.at(p_)) {
        case '"': return (place.is_event_name && literal_names_ && literal_name()) || string_value(place);
        case '{':
            if (unit_ == Unit::event && window_.is_whole_event(p_) && place.closer == '}') return false;
            [[fallthrough]];
        case '[': return container(place.depth + 1);
        default: return bare_value(place);
    }
}

bool Mender::container(int depth) {
    check_depth(depth);
    const char closer = *p_ == '{' ? '}' : ']';
    text += *p_++;
    for (bool is_first = true;; is_first = false) {
        const char* const gap = p_;
        p_ = window_.after_commas(p_);
        if (window_.at_end(p_)) return false;
        const bool closes = *p_ == closer;
        const auto commas = std::count(gap, p_, ',');
        if (commas > kMostStrayCommas) return false;
        const bool needs_comma = !closes && !is_first;
        if (commas > needs_comma) {
            const char* comma = p_;
            while (*--comma != ',') {}
            fault(FaultKind::punctuation, comma, comma + 1);
        } else if (commas < needs_comma) {
            if (closer != '}' || !window_.is_key(p_)) return false;
            fault(FaultKind::punctuation, p_, p_ + 1);
        }
        if (needs_comma) text += ',';
        std::remove_copy(gap, p_, std::back_inserter(text), ',');
        if (closes) return text += *p_++, true;
        // A missing bracket must not swallow the next event.
        if (closer == ']' && is_next_unit(p_)) return false;
        if (!(closer == '}' ? member(depth) : value({depth, closer}))) return false;
    }
}

bool Mender::member(int depth) {
    if (depth > 1 && unit_ == Unit::header_field && window_.is_events_key(p_)) return false;
    std::string_view name;
    const bool in_event = unit_ == Unit::event && depth == 1;
    // Writers spell an event's own keys themselves, so damage there is the remains of its name, or a hole.
    const auto is_foreign = [](char c) { return c == '"' || static_cast<signed char>(c) < ' '; };
    const bool is_clean = window_.is_key(p_);
    if (!key(name) || (in_event && !is_clean && std::any_of(name.begin(), name.end(), is_foreign))) return false;
    text += ": ";
    if (in_event) {
        if (is_event_key(name) || name == "name") {
            const bool repeated = std::count(event_keys_.begin(), event_keys_.end(), name) > 0;
            if (!repeated) event_keys_.push_back(name);
            repeats_key_ |= repeated;
        }
        has_time_ |= name == "ts" || (name == "ph" && window_.at(p_) == '"' && window_.at(p_ + 1) == 'M');
    }
    return value({depth, '}', in_event && name == "name"});
}

bool Mender::key(std::string_view& name) {
    const char* const first = p_;
    if (window_.read_key(p_, name)) {
        text.append(first, name.size() + 2);
        return true;
    }
    const bool opens = *first == '"';
    const char* const end = opens ? end_of_key_with_quotes(first) : end_of_unquoted_key(first);
    if (!end) return false;
    Garbage garbage(window_);
    for (const char* p = first + 1; p < end; ++p) {
        if (garbage.is_hole_by(p)) return false;
    }
    if (!opens) fault(FaultKind::punctuation, first, end);
    name = {first + opens, static_cast<size_t>(end - first - opens)};
    // Users choose the keys of a file's own fields, and the writer does not escape them.
    const bool has_lone_quote = unit_ == Unit::event && std::count(name.begin(), name.end(), '"') % 2 != 0;
    if (!garbage.is_text() || garbage.line_breaks() > 0 || has_lone_quote) oddity = name;
    append_mended_string(first + opens, end, text, faults);
    p_ = window_.after_space(window_.after_space(end + 1) + 1);
    return true;
}

// For `tid": 0`, whose opening quote is missing.
const char* Mender::end_of_unquoted_key(const char* p) {
    const char* const first = p;
    while (std::isalpha(static_cast<unsigned char>(window_.at(p))) || window_.at(p) == '_') ++p;
    return p > first && window_.at(p) == '"' && window_.at(window_.after_space(p + 1)) == ':' ? p : nullptr;
}

const char* Mender::end_of_key_with_quotes(const char* p) {
    if (window_.at(window_.after_space(p + 1)) == ',') return nullptr;  // that quote closed something
    for (const char* const limit = p++ + kLongestDamagedKey; p < limit && !window_.at_end(p); ++p) {
        if (*p == '{' && is_next_unit(p)) break;
        if (*p != '"') continue;
        const char next = window_.at(window_.after_space(p + 1));
        if (next == ':') return p;
        if (next == ',' || next == '}') break;
    }
    return nullptr;
}

bool Mender::is_next_unit(const char* p) {
    if (unit_ == Unit::header_field && *p == '"') return window_.is_events_key(p);
    if (*p != '{') return false;
    if (window_.is_whole_event(p)) return true;
    const char* before = p - 1;
    while (before > first_ && (is_space(*before) || *before == ',')) --before;
    return *before == '}' && window_.opens_like_event(p);
}

bool Mender::string_value(Place place) {
    int to_pass_over = strings_read_ < ends_passed_over_.size() ? ends_passed_over_[strings_read_] : 0;
    size_t bare_quotes = 0;
    bool escaped = false;
    const char* p = p_ + 1;
    Garbage garbage(window_);
    for (; !window_.at_end(p) && !is_next_unit(p); escaped = *p++ == '\\' && !escaped) {
        if (garbage.is_hole_by(p)) break;
        if (unit_ == Unit::event && bare_quotes > 0 && garbage.line_breaks() > kMostPastedLines) break;
        if (*p != '"') continue;
        // An escaped quote can still be the end, of a path that ends in a backslash.
        const bool allowed = !escaped || quotes_ != Quotes::all_escaped;
        if (allowed && may_end_string(p, bare_quotes, place) && to_pass_over-- == 0) {
            ++strings_read_;
            took_bare_quotes_ |= bare_quotes > 0;
            const std::string_view body(p_ + 1, static_cast<size_t>(p - p_ - 1));
            const bool is_page = garbage.line_breaks() >= 4 && body.size() > 2 * kShortestEvent;
            if (is_page || (bare_quotes > 0 && holds_remains_of_key(body))) oddity = body;
            append_mended_string(p_ + 1, p, text, faults);
            p_ = p + 1;
            return true;
        }
        bare_quotes += !escaped;
        if (bare_quotes > 0 && quotes_ == Quotes::all_escaped) break;
    }
    p_ = p;
    return false;
}

// A name that ends in its duration runs to the last such ending before the event's phase.
bool Mender::literal_name() {
    const char* end = nullptr;
    Garbage garbage(window_);
    for (const char* p = p_ + 1; !window_.at_end(p) && !is_next_unit(p) && !garbage.is_hole_by(p); ++p) {
        if (*p != '"') continue;
        const char* next = p;
        std::string_view key;
        if (end && window_.read_key(next, key) && key == "ph") break;
        const bool is_timed = duration_suffix_length({p_ + 1, static_cast<size_t>(p - p_ - 1)}) > 0;
        if (is_timed && window_.at(p + 1) == ',') end = p;
    }
    if (!end) return false;
    const std::string_view body(p_ + 1, static_cast<size_t>(end - p_ - 1));
    if (body.find("\"dur\":") != std::string_view::npos) oddity = body;  // the rest of an event is in it
    append_mended_string(p_ + 1, end, text, faults, true);
    p_ = end + 1;
    return true;
}

bool Mender::may_end_string(const char* quote, size_t bare_quotes, Place place) {
    if (quotes_ == Quotes::all_escaped) return true;
    if (quotes_ == Quotes::bare_in_pairs && bare_quotes % 2 != 0) return false;
    const char* next = window_.after_commas(quote + 1);
    if (window_.at(next) == place.closer) {
        next = window_.after_space(next + 1);
        return window_.at_end(next) || std::string_view(",]}{").find(*next) != std::string_view::npos;
    }
    if (window_.at_end(next)) return unit_ == Unit::header_field;
    if (window_.at(window_.after_space(quote + 1)) != ',') return false;
    if (place.closer == ']') return bare_quotes == 0 || *next == '"';
    std::string_view key;
    if (window_.read_key(next, key)) {
        const bool is_whole = bare_quotes == 0 && quotes_ == Quotes::bare_in_pairs;
        return !place.is_event_name || is_whole || quotes_ == Quotes::bare_before_any_key || is_event_key(key);
    }
    // Two damaged strings side by side can be told apart only where the writer broke the line between them.
    if (bare_quotes > 0 && std::find(quote, next, '\n') == next) return false;
    return *next == '"' ? !place.is_event_name && end_of_key_with_quotes(next) : end_of_unquoted_key(next) != nullptr;
}

bool Mender::bare_value(Place place) {
    const char* const first = p_;
    Garbage garbage(window_);
    for (; !window_.at_end(p_) && std::string_view(",]}\"{[\n").find(*p_) == std::string_view::npos; ++p_) {
        if (garbage.is_hole_by(p_) || !garbage.is_text() || p_ - first > kLongestBareWord) return false;
    }
    if (window_.at_end(p_)) return false;
    const char* end = p_;
    while (end > first && is_space(end[-1])) --end;
    const std::string_view word(first, static_cast<size_t>(end - first));
    const char* valid_end = first;
    if (!word.empty() && skip_value(valid_end, 0) && valid_end == end) {
        text += word;
    } else if (word.empty() && (*p_ == ']' || text.back() != ' ' || text[text.size() - 2] != ':')) {
        return false;
    } else {
        fault(FaultKind::bad_value, first, word.empty() ? first + 1 : end);
        std::vector<Fault> within;
        if (word.empty() || means_no_number(word)) {
            text += "null";
        } else {
            // Writers leave names unquoted, in arguments. They do not spoil numbers.
            const bool was_number = is_digit(word[0]) && word.substr(0, 2) != "0x";
            const bool is_events_own = unit_ == Unit::event && place.depth == 1;
            if (was_number || is_events_own || end - first >= kShortestEvent) oddity = word;
            append_mended_string(first, end, text, within);
        }
    }
    p_ = end;
    return true;
}

}  // namespace stepscope
