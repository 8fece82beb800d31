#include "scanner.hpp"

#include <algorithm>

namespace stepscope {
namespace {

constexpr size_t kPieceBytes = size_t{128} << 10;  // stays in the core's own cache between the copy and the scan
constexpr ptrdiff_t kHeaderReach = 1 << 16;
constexpr size_t kRepairWorkPerByte = 200;
constexpr size_t kRepairWorkAllowance = kMaxUnitBytes * 8;
constexpr ptrdiff_t kLongUnit = 4096;

bool is_one_of(char c, std::string_view bytes) { return bytes.find(c) != std::string_view::npos; }
bool is_padding(char c) { return c == '\0' || is_space(c); }

// Whether a field holds events after something else, as when its own list runs on into theirs, or after damage.
bool holds_stray_events(std::string field, bool follows_damage) {
    if (field.find("\"ph\"") == std::string::npos) return false;
    const size_t size = field.size();
    field.append(kPadding, '\0');
    Window window(field.data() + size);
    char before = '\0';
    for (const char* p = field.data(); !window.at_end(p) && window.work() < kMaxUnitBytes; ++p) {
        if (*p == '{' && window.is_whole_event(p)) return follows_damage || before == ',';
        if (!is_space(*p)) before = *p;
    }
    return false;
}

}  // namespace

void Scanner::feed(const char* bytes, size_t length) {
    if (finished_) throw std::invalid_argument("the scan has finished");
    while (length > 0) {
        const size_t piece = std::min(length, kPieceBytes);
        const auto kept = static_cast<size_t>(end_ - p_);
        if (p_ != buffer_.data()) {
            buffer_offset_ = offset_of(p_);
            std::memmove(buffer_.data(), p_, kept);
        }
        if (buffer_.size() < kept + piece + kPadding) buffer_.resize(kept + piece + kPadding);
        std::memcpy(buffer_.data() + kept, bytes, piece);
        std::memset(buffer_.data() + kept + piece, 0, kPadding);
        p_ = buffer_.data();
        end_ = p_ + kept + piece;
        bytes += piece;
        length -= piece;
        if (kept + piece >= retry_size_) run();
    }
}

void Scanner::feed(Piece& piece) {
    const std::string_view text = piece.text();
    const auto last = piece.events().end();
    size_t fed = 0;
    for (auto event = piece.events().begin(); event != last;) {
        if (end_ - p_ <= kLongUnit) retry_size_ = 0;
        feed(text.data() + fed, event->begin - fed);
        fed = event->begin;
        if (state_ == State::events && p_ == end_ && accept_parsed(piece, *event, 0)) {
            do {
                fed = event++->end;
            } while (event != last && event->gap > 0 && event->begin - event->gap == fed &&
                     accept_parsed(piece, *event, event->gap));
        } else {
            // Damage is judged by what follows it, so the next events must be read as text too.
            const size_t resume = fed + std::min<size_t>(kLongUnit, text.size() / 16);
            while (event != last && event->begin <= resume) ++event;
        }
    }
    feed(text.data() + fed, text.size() - fed);
}

void Scanner::finish() {
    if (std::exchange(finished_, true)) throw std::invalid_argument("the scan has finished");
    run();
    const int64_t size = offset_of(end_);
    if (state_ == State::trailing || (state_ == State::lost && is_bare_array_ && !in_events_)) {
        note(is_padding_ ? FaultKind::padding : FaultKind::trailing_data, lost_since_, size - lost_since_);
    } else if (state_ != State::start && state_ != State::closed && !cut_noted_) {
        const int64_t cut = state_ == State::lost ? lost_since_ : size;
        note(FaultKind::truncated, cut, size - cut);
        // A cut after the events is harmless, but text that cannot be read there may have been anything.
        if (state_ == State::lost && lost_content_ && is_event_list_closed()) note_unreadable(cut, size - cut, false);
        if (in_events_ && lost_content_) lost_bytes_ += size - cut;
    }
    // The list's end is written only now, since damage can look like one.
    if (has_event_list_) write(is_bare_array_ ? "\n]\n" : "\n  ]");
    wrote_element_ = true;
    for (size_t i = fields_before_events_; has_event_list_ && i < header.size(); ++i) write_element(header[i]);
    // Valid JSON would otherwise pass for a whole recording.
    if (!is_bare_array_ && in_events_) write_element("\"stepscope_was_cut\": true");
    if (!is_bare_array_ && lost_bytes_) write_element("\"stepscope_lost_bytes\": " + std::to_string(lost_bytes_));
    if (!is_bare_array_) write("\n}\n");
}

void Scanner::run() {
    next_run_ = find_run(p_, end_);
    for (bool moved = true; moved;) {
        switch (state_) {
            case State::start: moved = step_start(); break;
            case State::header: moved = step_header(); break;
            case State::events: moved = step_events(); break;
            case State::lost: moved = step_lost(); break;
            case State::closed: moved = step_closed(); break;
            case State::trailing:
                is_padding_ = is_padding_ && std::all_of(p_, end_, is_padding);
                p_ = end_, moved = false;
                break;
        }
        if (!moved && static_cast<size_t>(end_ - p_) > kMaxUnitBytes) moved = skip_endless_unit();
    }
    const auto waiting = static_cast<size_t>(end_ - p_);
    if (waiting > kMaxUnitBytes) throw LimitError("one string, event or header field is longer than 128 MiB");
    // An unfinished unit is read again from its start. Waiting until it has doubled keeps that linear.
    retry_size_ = std::min(waiting * 2, kMaxUnitBytes + 1);
}

bool Scanner::step_start() {
    if (offset_of(p_) == 0 && *p_ == '\xEF') {
        if (end_ - p_ < 3 && !finished_) return false;
        if (std::memcmp(p_, "\xEF\xBB\xBF", 3) == 0) note(FaultKind::encoding, 0, 3), p_ += 3;
    }
    p_ = skip_space(p_);
    if (p_ == end_) return false;
    Window window(end_);
    bool lacks_bracket = window.opens_like_event(p_);
    for (const char* p = p_; lacks_bracket && p - p_ < kHeaderReach && !window.at_end(p); ++p) {
        lacks_bracket = !window.is_events_key(p);
    }
    if (must_wait(window)) return false;
    if (*p_ == '[' || lacks_bracket) {
        if (lacks_bracket) note(FaultKind::punctuation, offset_of(p_), 1);
        if (lacks_bracket && offset_of(p_) >= kShortestEvent) note_unreadable(0, offset_of(p_), true);
        p_ += !lacks_bracket;
        is_bare_array_ = true;
        open_events();
        return true;
    }
    write("{");
    if (*p_ != '{') return lose_track();
    gap_start_ = offset_of(++p_);
    state_ = State::header;
    return true;
}

bool Scanner::skip_separators() {
    for (p_ = skip_space(p_); *p_ == ','; p_ = skip_space(p_ + 1)) {
        ++commas_;
        last_comma_ = offset_of(p_);
    }
    return p_ < end_;
}

void Scanner::settle_commas(bool element_follows) {
    const int64_t expected = needs_comma_ && element_follows;
    if (commas_ != expected) note(FaultKind::punctuation, commas_ > 0 ? last_comma_ : offset_of(p_), 1);
    commas_ = 0;
    needs_comma_ = true;
    const int64_t gap = offset_of(p_) - gap_start_;
    if (gap < usual_gap_ + kShortestEvent) {
        usual_gap_ = gap;
    } else {
        judge_gap();
    }
}

// The blanks and commas before `p_` have room for an event.
__attribute__((noinline)) void Scanner::judge_gap() {
    if (is_known_seam(gap_start_)) note_unreadable(gap_start_, offset_of(p_) - gap_start_, in_events_);
    doubts_.add(Doubts::Sign::blank_gap, gap_start_, nullptr);
}

__attribute__((noinline)) void Scanner::judge_keys(const Mender* mender) {
    if (parser_.repeats_own_key()) doubts_.add(Doubts::Sign::repeated_key, offset_of(p_), parser_.uses_of_keys());
    if (parser_.has_odd_keys(mender)) doubts_.add(Doubts::Sign::odd_keys, offset_of(p_), parser_.uses_of_keys());
}

__attribute__((noinline)) void Scanner::judge_text(const char* end, const Mender* mender) {
    if (mender && !mender->oddity.empty()) doubts_.add(Doubts::Sign::odd_repair, offset_of(p_), mender->oddity);
    if (end <= next_run_) return;
    next_run_ = find_run(end, end_);
    const std::string_view run = find_filler(p_, end, usual_gap_, !mender);
    if (run.empty()) return;
    // With what leads up to it, since holes of one size are common.
    const char* const lead = run.data() - std::min<ptrdiff_t>(run.data() - p_, 8);
    doubts_.add(Doubts::Sign::filler, offset_of(p_), {lead, static_cast<size_t>(run.data() - lead) + run.size()});
}

std::vector<int64_t> Scanner::seams() const {
    if (!has_event_list_ && field_with_events_ >= 0) return {field_with_events_};
    return doubts_.seams(event_count());
}

bool Scanner::is_known_seam(int64_t offset) const {
    return std::binary_search(known_seams_.begin(), known_seams_.end(), offset);
}

bool Scanner::skip_known_seam() {
    if (!is_known_seam(offset_of(p_))) return false;
    lose_track();
    p_ += *p_ == '"' && offset_of(p_) == lost_since_;  // a field's key must not be found again either
    return lost_content_ = true;
}

// What runs to the end of the text, or past the limit, may be no unit: a hole can leave a list or a string open.
bool Scanner::skip_endless_unit() {
    if (state_ == State::start) return false;
    if (state_ != State::lost && (end_ - p_ >= kLongUnit || !find_filler(p_, end_, usual_gap_, true).empty())) {
        Window window(end_);
        for (const char* p = p_ + 1; p < end_ && window.work() < kMaxUnitBytes; ++p) {
            if (*p == '{' && window.is_whole_event(p)) return lose_track();
        }
    }
    if (static_cast<size_t>(end_ - p_) <= kMaxUnitBytes) return false;
    const char* run = end_ - 1;
    while (run > p_ && (is_space(*run) ? is_space(run[-1]) : run[-1] == *run)) --run;
    if (end_ - run < end_ - p_ - kLongUnit * 256 || (!is_space(*run) && run > p_ && run[-1] == '"')) return false;
    if (state_ != State::lost) lose_track();
    p_ = end_;
    return lost_content_ = true;
}

void Scanner::note_unreadable(int64_t offset, int64_t length, bool held_events) {
    note(FaultKind::unreadable_text, offset, length);
    if (held_events) lost_bytes_ += length;
}

bool Scanner::step_header() {
    if (!skip_separators()) return false;
    if (*p_ == '"') return read_header_field();
    if (*p_ != '}') return lose_track();
    Window window(end_);
    const char* const next = window.after_space(p_ + 1);
    const bool ended_cleanly = has_event_list_ && records.fault_kind.size() == list_end_.faults;
    const bool closes = window.at_end(next) || (ended_cleanly && *next != ',' && *next != '}');
    if (must_wait(window)) return false;
    if (!closes) return lose_track();
    settle_commas(false);
    ++p_;
    state_ = State::closed;
    return true;
}

bool Scanner::read_header_field() {
    Window window(end_);
    const char* end = p_;
    std::string_view key;
    const bool has_key = window.read_key(end, key);
    if (has_key && window.at(end) == '[' && unescape(key) == "traceEvents") {
        settle_commas(true);
        p_ = end + 1;
        open_events();
        return true;
    }
    const bool valid = has_key && window.lex(end, [](const char*& p) { return skip_value(p, 1); });
    // A number that touches the end of the text may have lost digits.
    if (window.reached_end() && (!valid || is_digit(end[-1]))) return finished_ && give_up_on_cut_unit();
    const bool settled = valid && window.may_follow_header_field(end);
    Mender mender(window, Mender::Unit::header_field);
    const char* mended_end = p_;
    const bool mended = !settled && mender.mend(mended_end);
    if (must_wait(window)) return false;
    if (mended) {
        accept_header_field(std::move(mender.text), mended_end, &mender);
    } else if (valid) {
        accept_header_field({p_, end}, end);
    } else {
        lose_track();
    }
    return true;
}

void Scanner::accept_header_field(std::string text, const char* next, const Mender* mender) {
    if (skip_known_seam()) return;
    settle_commas(true);
    if (mender) note(mender->faults);
    judge_text(next, mender);
    if (!has_event_list_ && holds_stray_events(text, has_faults_)) field_with_events_ = offset_of(p_);
    header_bytes_ += text.size() + sizeof text;
    if (header_bytes_ > 2 * kMaxUnitBytes) throw LimitError("the fields beside its events exceed 256 MiB");
    if (!has_event_list_) write_element(text);
    header.push_back(std::move(text));
    gap_start_ = offset_of(p_ = next);
}

void Scanner::open_events() {
    if (!has_event_list_) {
        is_bare_array_ ? write("[") : write_element("\"traceEvents\": [");
        wrote_element_ = false;
        fields_before_events_ = header.size();
    }
    has_event_list_ = in_events_ = true;
    needs_comma_ = false;
    gap_start_ = offset_of(p_);
    usual_gap_ = std::max<int64_t>(usual_gap_, kShortestEvent);
    last_event_ = {};
    state_ = State::events;
}

bool Scanner::close_events() {
    settle_commas(false);
    list_end_ = {offset_of(p_), header.size(), records.fault_kind.size()};
    gap_start_ = offset_of(++p_);
    in_events_ = false;
    state_ = is_bare_array_ ? State::closed : State::header;
    return true;
}

bool Scanner::step_events() {
    while (skip_separators() && *p_ == '{') {
        const char* end = p_;
        if (!parser_.parse(end) || !parser_.has_time() || misread_name()) return read_event();
        accept_event(p_, end, end);
        if (state_ != State::events) return true;
    }
    if (p_ == end_) return false;
    return *p_ == ']' ? close_events() : read_other_element();
}

// An event that is unfinished, invalid, or valid but suspiciously short: a name may have closed it early.
bool Scanner::read_event() {
    const char* end = p_;
    const bool valid = parser_.parse(end);
    if (!valid && end >= end_) return finished_ && give_up_on_cut_unit();
    Window window(end_);
    const bool settled = valid && !misread_name() && window.may_follow_event(end);
    Mender mender(window, Mender::Unit::event, literal_names_);
    const char* mended_end = p_;
    const bool mended = !settled && mender.mend(mended_end);
    // A search that ran into the size limit has failed; it does not make the event itself too long.
    if (must_wait(window) && static_cast<size_t>(end_ - p_) < kMaxUnitBytes) return false;
    if (mended) {
        mender.text.append(kPadding, '\0');
        const char* text_end = mender.text.data();
        if (!parser_.parse(text_end)) return lose_track();
        // A repair that leaves no phase has read it as part of something else.
        if (!valid && !parser_.has_phase() && !parser_.is_empty()) return lose_track();
        accept_event(mender.text.data(), text_end, mended_end, &mender);
        return true;
    }
    if (!valid) return lose_track();
    accept_event(p_, end, end);
    return true;
}

void Scanner::accept_event(const char* text, const char* text_end, const char* next, const Mender* mender) {
    if (!known_seams_.empty() && skip_known_seam()) return;
    if (mender) note(mender->faults);
    settle_commas(true);
    if (mender || !parser_.has_usual_keys()) judge_keys(mender);
    if (mender || next > next_run_) judge_text(next, mender);
    last_event_ = {offset_of(p_), parser_.uses_of_keys()};
    if (parser_.has_phase()) {
        parser_.commit(offset_of(p_));
    } else if (!parser_.is_empty()) {
        note(FaultKind::not_an_event, offset_of(p_), next - p_);
    }
    if (rewrite_) write_element({text, static_cast<size_t>(text_end - text)});
    gap_start_ = offset_of(p_ = next);
}

// As accept_event(), for text that never enters the buffer. Before it come `skipped` bytes, with one comma if any.
inline bool Scanner::accept_parsed(Piece& piece, const Piece::Event& event, uint32_t skipped) {
    const int64_t offset = offset_of(p_) + skipped, gap = offset - gap_start_;
    if (event.has_run && (gap != event.gap || gap >= usual_gap_ + kShortestEvent)) return false;
    if (!known_seams_.empty() && is_known_seam(offset)) return false;
    const char* const text = piece.text().data() + event.begin;
    if (const char* p = text; !parser_.take_over(piece.parser(), event.parsed)) parser_.parse(p);
    buffer_offset_ += skipped;
    commas_ += skipped > 0;
    settle_commas(true);
    if (!parser_.has_usual_keys()) judge_keys(nullptr);
    last_event_ = {offset, parser_.uses_of_keys()};
    parser_.commit(offset);
    if (rewrite_) write_element({text, event.end - event.begin});
    buffer_offset_ += event.end - event.begin;
    gap_start_ = offset_of(p_);
    return true;
}

// Valid JSON in the place of an event, such as null, is kept as it is. Anything else is damage.
bool Scanner::read_other_element() {
    Window window(end_);
    const char* end = p_;
    const bool hides_events = *p_ == '[' && window.is_event_start(window.after_space(p_ + 1));
    const bool valid = !hides_events && (commas_ > 0 || !needs_comma_) &&
                       window.lex(end, [](const char*& p) { return skip_value(p, 1); }) &&
                       std::string_view(",]").find(window.at(window.after_space(end))) != std::string_view::npos;
    if (must_wait(window)) return false;
    if (!valid) return lose_track();
    settle_commas(true);
    note(FaultKind::not_an_event, offset_of(p_), end - p_);
    write_element({p_, static_cast<size_t>(end - p_)});
    gap_start_ = offset_of(p_ = end);
    last_event_ = {};
    return true;
}

bool Scanner::lose_track() {
    const bool is_amid = state_ == State::events || state_ == State::header;
    const bool follows_blanks = is_amid && offset_of(p_) - gap_start_ >= usual_gap_ + kShortestEvent;
    // What only continues an event shows that the last one closed with another's brace.
    if (state_ == State::events && last_event_.offset >= 0 && !follows_blanks && *p_ == (commas_ > 0 ? '"' : '}')) {
        doubts_.add(Doubts::Sign::loose_end, last_event_.offset, last_event_.uses_of_keys);
    }
    lost_since_ = follows_blanks ? gap_start_ : state_ == State::start ? 0 : offset_of(p_);
    lost_content_ = follows_blanks;
    lost_structure_ = *p_ == '{';
    p_ += *p_ == '{' && state_ == State::events;  // or the search would find the same event again
    state_ = State::lost;
    return true;
}

// Looks for the next event, the end of the event list, or the next header field.
bool Scanner::step_lost() {
    for (; p_ < end_; ++p_) {
        Window window(end_);
        const char* found = nullptr;
        if (*p_ == '{') {
            if (window.is_event_start(p_)) found = p_;
        } else if (in_events_) {
            const char* const next = *p_ == '}' || *p_ == '\n' ? window.after_commas(p_ + 1) : p_;
            // An indented array in "args" also ends a line with a bracket, but deeper than the list does.
            const bool may_close = next > p_ && window.at(next) == ']' && (*p_ == '}' || next - p_ <= 5);
            // Random bytes hold such a bracket every few pages.
            if (may_close && window.may_end_list(next)) found = next;
            lost_structure_ |= *p_ == '}';
            if (!found && next > p_ + 1 && (finished_ || !window.reached_end())) p_ = next - 1;
        } else if (!is_bare_array_) {
            if (*p_ == '"' ? window.is_events_key(p_)
                : *p_ == ',' ? window.is_key(window.after_space(p_ + 1))
                             : *p_ == '}' && window.at_end(window.after_space(p_ + 1))) {
                found = p_;
            }
        }
        if (must_wait(window)) return false;
        if (found) return regain_track(found);
        lost_content_ |= !is_space(*p_) && !is_one_of(*p_, "{}[],:\"");
        lost_structure_ |= is_one_of(*p_, "{}:\"");
        is_padding_ &= is_padding(*p_);
    }
    return false;
}

bool Scanner::regain_track(const char* at) {
    p_ = at;
    if (*at == '{' && has_event_list_ && !in_events_) {
        // The list had not ended after all, so what was read as fields since then was the remains of an event.
        lost_since_ = list_end_.offset;
        lost_content_ |= header.size() > list_end_.fields;
        header.resize(list_end_.fields);
        records.fault_kind.truncate(list_end_.faults);
        records.fault_offset.truncate(list_end_.faults);
        records.fault_length.truncate(list_end_.faults);
    }
    const int64_t length = std::max<int64_t>(offset_of(at) - lost_since_, 1);
    const bool held_events = in_events_ || *at == '{';
    if (lost_content_ || length >= kShortestEvent || (held_events && (lost_structure_ || !has_event_list_))) {
        note_unreadable(lost_since_, length, held_events);
    } else {
        note(FaultKind::punctuation, lost_since_, length);
    }
    commas_ = 0;
    gap_start_ = offset_of(at);
    if (*at == ']') return close_events();
    if (*at == '{') {
        open_events();
    } else {
        state_ = State::header;
        needs_comma_ = *at == ',';
    }
    return true;
}

bool Scanner::step_closed() {
    p_ = skip_space(p_);
    if (p_ == end_) return false;
    lose_track();
    is_padding_ = true;
    if (!is_bare_array_) state_ = State::trailing;  // two lists may be parts of one trace; two objects are not
    return true;
}

bool Scanner::give_up_on_cut_unit() {
    if (skip_endless_unit()) return true;
    note(FaultKind::truncated, offset_of(p_), end_ - p_);
    cut_noted_ = true;
    p_ = end_;
    return false;
}

bool Scanner::must_wait(const Window& window) {
    const bool waits = window.reached_end() && !finished_;
    // Work that will be done again does not count, or the limit would depend on where pieces end.
    if (waits && static_cast<size_t>(end_ - p_) < kMaxUnitBytes) return true;
    repair_work_ += window.work();
    if (repair_work_ > kRepairWorkAllowance + kRepairWorkPerByte * static_cast<size_t>(offset_of(p_))) {
        throw LimitError("it is too damaged to repair in reasonable time");
    }
    return waits;
}

void Scanner::note(FaultKind kind, int64_t offset, int64_t length) {
    has_faults_ = true;
    records.fault_kind.push(static_cast<uint8_t>(kind));
    records.fault_offset.push(offset);
    records.fault_length.push(length);
}

void Scanner::note(const std::vector<Fault>& faults) {
    for (const Fault& fault : faults) note(fault.kind, offset_of(fault.first), fault.end - fault.first);
}

void Scanner::write(std::string_view text) {
    if (rewrite_) rewritten.append(text.data(), text.size());
}

void Scanner::write_element(std::string_view text) {
    write(wrote_element_ ? ",\n  " : "\n  ");
    write(text);
    wrote_element_ = true;
}

}  // namespace stepscope
