// Reads one strictly valid event into columns.
#pragma once

#include <array>
#include <deque>
#include <unordered_map>

#include "lexer.hpp"
#include "records.hpp"

namespace stepscope {

class EventParser {
    struct Node;

    struct Event {
        uint8_t phase = 0;
        bool name_has_escapes = false, name_is_timed = false;
        int32_t name = 0, category = 0;
        Cell process = text_cell(0), thread = text_cell(0);
        int64_t start = kNoTime, duration = kNoTime;
    };

public:
    // An event that was parsed but not committed, in the ids of the parser that read it.
    struct Parsed {
        Event event;
        Node* last;
        size_t first_cell;
    };

    EventParser(Records& records, bool timed_names);

    // `p` is on the opening brace, and moves as the lexer's functions move it. Nothing is added until commit().
    bool parse(const char*& p);
    void commit(int64_t offset);

    // In place of commit(): keeps the event for another parser, which must always be the same one.
    Parsed set_aside();
    // In place of parse(), with the same outcome. It declines an event with new keys, or with a new text besides its
    // name and arguments, since only parse() numbers those in the order in which they stand.
    bool take_over(EventParser& other, const Parsed& parsed);
    size_t table_bytes() const;  // roughly

    bool is_empty() const { return last_->parent == &nodes_.front(); }
    bool has_phase() const { return event_.phase != 0; }
    bool has_time() const { return event_.start != kNoTime || event_.phase == 'M'; }
    // With timed names: it had an escape, or a slice's name ended before its duration.
    bool has_doubtful_name() const { return event_.name_has_escapes || (event_.phase == 'X' && !event_.name_is_timed); }
    size_t count() const { return count_; }

    // What the halves of two events make when the bytes between them are gone.
    bool has_usual_keys() const {  // quick, and true of nearly every event
        return last_->is_plain && (event_.phase == 'X' || !(last_->own_keys & bit(Role::duration)));
    }
    bool repeats_own_key() const { return last_->repeats_own_key; }
    bool has_odd_keys(bool was_mended) const {
        const uint8_t phase = event_.phase;
        const bool is_flow = phase == 's' || phase == 'f';
        unsigned needed = phase == 'X' || is_flow ? bit(Role::name) | bit(Role::process) | bit(Role::thread) : 0;
        if (is_flow) needed |= bit(Role::start);
        if (was_mended && phase != 'M') needed |= phase == 'X' ? ~0u : bit(Role::name) | bit(Role::start);
        return (own_keys_of_phase_[phase] & needed & ~last_->own_keys) || last_->has_long_key ||
               (is_flow && last_->own_keys & bit(Role::duration));
    }
    // How many events have this one's keys. It goes on counting.
    const size_t* uses_of_keys() const { return &last_->uses; }

private:
    enum class Role : uint8_t {
        phase, name, category, process, thread, start, duration, cell, open_args, close_args, close_event
    };
    static constexpr unsigned bit(Role role) { return 1u << static_cast<unsigned>(role); }

    // The bytes that once led from one value to the next, such as `, "pid": `. Writers repeat them exactly, so one
    // comparison usually replaces lexing a comma, spaces, a key and a colon, and looking that key up.
    struct Shortcut {
        std::array<char, 48> text;
        uint32_t length;
        Role role;
        Node* target;
    };

    // The keys read so far, as a path from the event's opening brace.
    struct Node {
        std::vector<Shortcut> shortcuts;
        Node* parent = nullptr;
        int32_t key = 0;
        int32_t shape = -1;
        int32_t novelty = 0;  // rises with each new string under this key, and falls fast with each repeat
        Role role = Role::cell;
        bool in_args = false;
        uint8_t own_keys = 0;  // a bit for each role, of those before `cell`, on the path
        bool repeats_own_key = false, has_long_key = false;
        bool is_plain = false;  // neither of those, and with a name, a place and a start
        size_t uses = 0;
        // In the parser that takes events over: the node of the same keys, and those of its cells.
        Node* counterpart = nullptr;
        std::vector<Node*> cell_counterparts{};
    };

    using Pair = std::pair<uint64_t, uint64_t>;
    struct PairHash {
        size_t operator()(const Pair& pair) const { return hash_pair(pair.first, pair.second); }
    };

    struct KnownLane {
        Cell process = -1, thread = -1;
        int32_t lane = 0;
    };

    Node* lex_to_next_value(Node* from, const char*& p);
    Node* child(Node* parent, int32_t key, Role role);
    Role role_of(int32_t key, char first_of_value) const;
    bool read_phase(const char*& p);
    bool read_text(const char*& p, int32_t& id);
    bool read_timed_name(const char*& p);
    bool read_identifier(const char*& p, Cell& cell);
    bool read_time(const char*& p, int64_t& ns);
    bool read_cell(const char*& p, Node& node);
    Cell pool_value(const char* first, size_t length, Node& node);
    bool find_counterparts(EventParser& other, Node& last);
    bool find_name(EventParser& other, int32_t& id) const;
    bool find_identifier(EventParser& other, Cell& cell) const;
    static Pair edge(const Node* parent, int32_t key, Role role);
    int32_t lane();
    int32_t shape();

    Records& records_;
    const bool timed_names_;
    std::deque<Node> nodes_;
    std::unordered_map<Pair, Node*, PairHash> children_;
    std::unordered_map<Pair, int32_t, PairHash> lanes_;
    std::array<KnownLane, 64> recent_lanes_;
    std::array<uint8_t, 256> own_keys_of_phase_{};  // those of the last event of each
    Event event_;
    Node* last_ = nullptr;
    size_t pending_cells_ = 0;
    size_t count_ = 0;
    std::vector<int32_t> name_counterparts_, value_counterparts_;  // by id; Pool::kAbsent until it is known
};

}  // namespace stepscope
