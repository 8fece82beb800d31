// Walks a Chrome trace document that arrives in pieces, holding no more text than the event being read.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "event_parser.hpp"
#include "mender.hpp"
#include "piece.hpp"

namespace stepscope {

class Scanner {
public:
    // With `rewrite`, the document is also written to `rewritten` as strictly valid JSON.
    // For the next two, see NameStyle in formats/chrome/opening.py.
    // `known_seams` are the seams() of an earlier scan of the same text, and are skipped as unreadable.
    Scanner(bool rewrite, bool timed_names, bool literal_names, std::vector<int64_t> known_seams = {})
        : rewrite_(rewrite),
          literal_names_(literal_names),
          known_seams_(std::move(known_seams)),
          parser_(records, timed_names) {}

    void feed(const char* bytes, size_t length);
    void feed(Piece& piece);  // as feeding its text, but quicker
    void finish();

    bool has_event_list() const { return has_event_list_; }
    bool is_event_list_closed() const { return has_event_list_ && !in_events_; }
    // Past the list's end, faults are counted from it, and taken back if it proves to be no end.
    bool is_batch_settled() const { return finished_ || !is_event_list_closed(); }
    bool is_bare_array() const { return is_bare_array_; }
    size_t event_count() const { return parser_.count(); }
    // Of the text that should have been events, how much could not be read.
    int64_t lost_bytes() const { return lost_bytes_; }
    // After finish(): the offsets of events, fields and gaps that were read, but are what a hole left.
    std::vector<int64_t> seams() const;

    Records records;
    std::vector<std::string> header;  // every top-level field but the events, each as valid `"key": value`
    Column<char> rewritten;

private:
    enum class State { start, header, events, lost, closed, trailing };

    // Each of these consumes something or changes the state, or returns false to wait for more text.
    bool step_start();
    bool step_header();
    bool step_events();
    bool step_lost();
    bool step_closed();
    bool read_event();
    bool read_header_field();
    bool read_other_element();

    void run();
    bool misread_name() const { return literal_names_ && parser_.has_doubtful_name(); }
    bool skip_separators();
    void settle_commas(bool element_follows);
    void judge_gap();
    void judge_keys(const Mender* mender);
    void judge_text(const char* end, const Mender* mender);
    bool is_known_seam(int64_t offset) const;
    bool skip_known_seam();
    bool skip_endless_unit();
    void note_unreadable(int64_t offset, int64_t length, bool held_events);
    void accept_event(const char* text, const char* text_end, const char* next, const Mender* mender = nullptr);
    bool accept_parsed(Piece& piece, const Piece::Event& event, uint32_t skipped);
    void accept_header_field(std::string text, const char* next, const Mender* mender = nullptr);
    void open_events();
    bool close_events();
    bool lose_track();
    bool give_up_on_cut_unit();
    bool regain_track(const char* at);
    bool must_wait(const Window& window);
    void note(FaultKind kind, int64_t offset, int64_t length);
    void note(const std::vector<Fault>& faults);
    void write(std::string_view text);
    void write_element(std::string_view text);
    int64_t offset_of(const char* p) const { return buffer_offset_ + (p - buffer_.data()); }

    const bool rewrite_, literal_names_;
    const std::vector<int64_t> known_seams_;
    EventParser parser_;
    Doubts doubts_;
    std::vector<char> buffer_ = std::vector<char>(kPadding);
    int64_t buffer_offset_ = 0;
    const char* p_ = buffer_.data();
    const char* end_ = p_;
    const char* next_run_ = p_;  // no event that ends before this needs a search for filler
    size_t retry_size_ = 0;
    bool finished_ = false;

    State state_ = State::start;
    bool is_bare_array_ = false;
    bool has_event_list_ = false;
    bool in_events_ = false;
    bool needs_comma_ = false;
    bool wrote_element_ = false;
    bool cut_noted_ = false;
    bool has_faults_ = false;  // even if they have been taken from `records`
    int64_t commas_ = 0;
    int64_t last_comma_ = 0;
    int64_t lost_since_ = 0;
    bool lost_content_ = false;  // more than punctuation has been skipped
    bool lost_structure_ = false;  // so has punctuation that, between events, can only be part of one
    bool is_padding_ = true;       // all that follows the document so far
    int64_t lost_bytes_ = 0;
    int64_t field_with_events_ = -1;  // where the events are if a hole took the key of their list
    int64_t gap_start_ = 0;  // where the last event, field or opening bracket ended
    int64_t usual_gap_ = kShortestEvent;
    struct {
        int64_t offset = -1;
        const size_t* uses_of_keys = nullptr;
    } last_event_;
    struct {
        int64_t offset;
        size_t fields, faults;
    } list_end_{};
    size_t fields_before_events_ = 0;
    size_t header_bytes_ = 0;
    size_t repair_work_ = 0;
};

}  // namespace stepscope
