// Rewrites one damaged event, or one header field, as strictly valid JSON.
#pragma once

#include <string>
#include <vector>

#include "holes.hpp"
#include "records.hpp"

namespace stepscope {

struct Fault {
    FaultKind kind;
    const char* first;
    const char* end;
};

// Most faults have one reading. A bare quote does not: any later quote might end its string. The mender tries the
// quotes that are followed by something possible, nearest first, and backs up when the rest of the event then fails.
class Mender {
public:
    enum class Unit { event, header_field };

    Mender(Window& window, Unit unit, bool literal_names = false)
        : window_(window), unit_(unit), literal_names_(literal_names) {}

    // On success, `p` moves past the damaged unit, and `text` and `faults` describe its repair.
    bool mend(const char*& p);

    std::string text;
    std::vector<Fault> faults;
    std::string_view oddity;  // a repaired value that a hole could have left too, if there is one

private:
    // Readings of quotes, from the most conservative.
    enum class Quotes { all_escaped, bare_in_pairs, bare, bare_before_any_key };

    struct Place {
        int depth;
        char closer;
        bool is_event_name = false;
    };

    bool attempt();
    bool value(Place place);
    bool container(int depth);
    bool member(int depth);
    bool key(std::string_view& name);
    bool string_value(Place place);
    bool literal_name();
    bool bare_value(Place place);
    bool may_end_string(const char* quote, size_t bare_quotes, Place place);
    bool is_next_unit(const char* p);
    const char* end_of_unquoted_key(const char* p);
    const char* end_of_key_with_quotes(const char* p);
    void fault(FaultKind kind, const char* first, const char* end) { faults.push_back({kind, first, end}); }

    Window& window_;
    const Unit unit_;
    const bool literal_names_;
    Quotes quotes_ = Quotes::all_escaped;
    const char* first_ = nullptr;
    const char* p_ = nullptr;
    std::vector<int> ends_passed_over_;  // per string, in order: how many of its possible ends to refuse
    size_t strings_read_ = 0;
    bool took_bare_quotes_ = false;
    bool has_time_ = false;
    bool repeats_key_ = false;
    std::vector<std::string_view> event_keys_;
};

// Appends the bytes from `first` to `end` as a valid JSON string, noting what had to change.
void append_mended_string(const char* first, const char* end, std::string& text, std::vector<Fault>& faults,
                          bool nothing_is_escaped = false);

}  // namespace stepscope
