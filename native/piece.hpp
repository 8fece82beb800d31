// A stretch of a trace's text, whose undamaged events are parsed ahead of the scanner, on another thread.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "event_parser.hpp"

namespace stepscope {

// It cannot know whether a brace really opens an event. It only says what parsing there gives, and the scanner uses
// that answer if it arrives at the same brace. So a wrong guess costs time, and changes no result.
class Piece {
public:
    struct Event {
        EventParser::Parsed parsed;
        uint32_t begin, end;
        uint32_t gap;  // how far before `begin` the previous event ends, if only blanks and one comma part them; else 0
        bool has_run;  // of blanks or one byte. They are no filler, if events are usually `gap` apart.
    };

    Piece(bool timed_names, bool literal_names) : timed_names_(timed_names), literal_names_(literal_names) {}

    char* reset(size_t size);  // gives room for the text, keeping any that is there
    void parse();

    std::string_view text() const { return {text_.data(), text_.size() - kPadding}; }  // padded
    const std::vector<Event>& events() const { return events_; }
    EventParser& parser() { return state_->parser; }

private:
    // Kept from one text to the next, since most names and keys recur.
    struct State {
        explicit State(bool timed_names) : parser(records, timed_names) {}
        Records records;
        EventParser parser;
    };

    void find_events();

    const bool timed_names_, literal_names_;
    std::unique_ptr<State> state_;
    std::vector<char> text_;
    std::vector<Event> events_;
};

}  // namespace stepscope
