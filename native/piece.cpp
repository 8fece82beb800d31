#include "piece.hpp"

#include <algorithm>

#include "holes.hpp"

namespace stepscope {
namespace {

constexpr size_t kMostKeptBytes = size_t{1} << 20;

}  // namespace

char* Piece::reset(size_t size) {
    text_.resize(size + kPadding);
    std::memset(text_.data() + size, 0, kPadding);
    events_.clear();
    return text_.data();
}

void Piece::parse() {
    if (!state_ || state_->parser.table_bytes() > kMostKeptBytes) state_ = std::make_unique<State>(timed_names_);
    state_->records.cells.truncate(0);
    try {
        find_events();
    } catch (const LimitError&) {  // if that text really is an event, the scanner will refuse it
    }
}

void Piece::find_events() {
    EventParser& parser = state_->parser;
    const char *const first = text_.data(), *const end = first + text().size();
    const char *p = first, *next_run = find_run(first, end);
    const auto offset = [&](const char* at) { return static_cast<uint32_t>(at - first); };
    for (uint32_t gap = 0; (p = gap ? p : std::find(p, end, '{')) < end;) {
        const char* const begin = p;
        const bool is_valid = parser.parse(p);
        bool is_kept = is_valid && parser.has_phase() && parser.has_time() && !parser.repeats_own_key() &&
                       !(literal_names_ && parser.has_doubtful_name());
        const bool has_run = is_kept && p > next_run;
        if (has_run) {
            next_run = find_run(p, end);
            is_kept = find_filler(begin, p, gap, true).empty();
        }
        if (is_kept) events_.push_back({parser.set_aside(), offset(begin), offset(p), gap, has_run});
        // The search goes on from where the parser stopped, so that no text is parsed twice.
        p = std::clamp(p, begin + 1, end);
        const char* const comma = skip_space(p);
        const char* const next = *comma == ',' ? skip_space(comma + 1) : end;
        gap = is_valid && *next == '{' ? static_cast<uint32_t>(next - p) : 0;
        if (gap) p = next;
    }
}

}  // namespace stepscope
