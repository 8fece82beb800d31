#include "event_parser.hpp"

#include <algorithm>

namespace stepscope {
namespace {

constexpr size_t kMaxShortcuts = 12;
// Looking up short strings that are always new, such as times and addresses, costs a cache miss each and saves nothing.
constexpr int32_t kNeverRepeats = 4096;
constexpr size_t kShortString = 32;
constexpr size_t kLongKey = 160;

// Where the array at `p` ends if no string in it holds a bracket, or null if that is not near.
inline const char* guess_array_end(const char* p) {
    int depth = 0;
    for (const char* const limit = p + 2048; p < limit; p += Block::kSize) {
        const Block block(p);
        const uint32_t opens = block.equal('[');
        for (uint32_t brackets = opens | block.equal(']'); brackets; brackets &= brackets - 1) {
            const int at = lowest_bit(brackets);
            depth += static_cast<int>(opens >> at & 1) * 2 - 1;
            if (depth == 0) return p + at + 1;
        }
        if (block.equal('\0')) break;
    }
    return nullptr;
}

}  // namespace

EventParser::EventParser(Records& records, bool timed_names) : records_(records), timed_names_(timed_names), nodes_(1) {
    records_.shape_start.push(0);
}

bool EventParser::parse(const char*& cursor) {
    event_ = {};
    pending_cells_ = 0;
    const char* p = cursor;
    Node* node = &nodes_.front();
    for (bool valid = true; valid;) {
        Role role = Role::cell;
        Node* next = nullptr;
        for (const Shortcut& shortcut : node->shortcuts) {
            if (same_bytes(p, shortcut.text.data(), shortcut.length) &&
                (shortcut.role >= Role::open_args || p[shortcut.length] > ' ')) {
                next = shortcut.target;
                role = shortcut.role;
                p += shortcut.length;
                break;
            }
        }
        if (!next) {
            cursor = p;
            next = lex_to_next_value(node, cursor);
            if (!next) return false;
            p = cursor;
            role = next->role;
        }
        node = next;
        switch (role) {
            case Role::phase: valid = read_phase(p); break;
            case Role::name: valid = timed_names_ ? read_timed_name(p) : read_text(p, event_.name); break;
            case Role::category: valid = read_text(p, event_.category); break;
            case Role::process: valid = read_identifier(p, event_.process); break;
            case Role::thread: valid = read_identifier(p, event_.thread); break;
            case Role::start: valid = read_time(p, event_.start); break;
            case Role::duration: valid = read_time(p, event_.duration); break;
            case Role::cell: valid = read_cell(p, *node); break;
            case Role::open_args:
            case Role::close_args: break;
            case Role::close_event:
                last_ = node;
                cursor = p;
                return true;
        }
    }
    cursor = p;
    return false;
}

EventParser::Node* EventParser::lex_to_next_value(Node* from, const char*& p) {
    const char* const first = p;
    const bool at_root = from == &nodes_.front();
    p = skip_space(p + at_root);
    int32_t key = 0;
    Role role = from->in_args ? Role::close_args : Role::close_event;
    if (*p == '}') {
        ++p;
    } else {
        if (!at_root && from->role != Role::open_args) {
            if (*p != ',') return nullptr;
            p = skip_space(p + 1);
        }
        if (*p != '"' || !read_text(p, key)) return nullptr;
        p = skip_space(p);
        if (*p != ':') return nullptr;
        p = skip_space(p + 1);
        role = from->in_args ? Role::cell : role_of(key, *p);
        p += role == Role::open_args;
    }
    Node* const target = child(from, key, role);

    Shortcut shortcut{{}, static_cast<uint32_t>(p - first), role, target};
    // The bytes before an "args" that is not an object would also match one that is.
    const bool ambiguous = role == Role::cell && !from->in_args && records_.names[key] == "args";
    if (shortcut.length <= shortcut.text.size() && !ambiguous && *p > ' ' * (role < Role::open_args)) {
        std::memcpy(shortcut.text.data(), first, shortcut.length);
        if (from->shortcuts.size() == kMaxShortcuts) from->shortcuts.erase(from->shortcuts.begin());
        from->shortcuts.push_back(shortcut);
    }
    return target;
}

EventParser::Role EventParser::role_of(int32_t key, char first_of_value) const {
    const std::string_view text = records_.names[key];
    if (text == "ph") return Role::phase;
    if (text == "name") return Role::name;
    if (text == "cat") return Role::category;
    if (text == "pid") return Role::process;
    if (text == "tid") return Role::thread;
    if (text == "ts") return Role::start;
    if (text == "dur") return Role::duration;
    return text == "args" && first_of_value == '{' ? Role::open_args : Role::cell;
}

EventParser::Pair EventParser::edge(const Node* parent, int32_t key, Role role) {
    return {reinterpret_cast<uintptr_t>(parent), static_cast<uint64_t>(key) << 8 | static_cast<uint8_t>(role)};
}

EventParser::Node* EventParser::child(Node* parent, int32_t key, Role role) {
    Node*& known = children_[edge(parent, key, role)];
    if (!known) {
        const bool in_args = role == Role::open_args || (parent->in_args && role != Role::close_args);
        known = &nodes_.emplace_back(Node{{}, parent, key, -1, 0, role, in_args});
        const unsigned own = role < Role::cell ? bit(role) : 0;
        known->own_keys = static_cast<uint8_t>(parent->own_keys | own);
        known->repeats_own_key = parent->repeats_own_key || (parent->own_keys & own);
        known->has_long_key = parent->has_long_key || records_.names[key].size() > kLongKey;
        const unsigned usual = bit(Role::name) | bit(Role::process) | bit(Role::thread) | bit(Role::start);
        known->is_plain = !known->repeats_own_key && !known->has_long_key && (known->own_keys & usual) == usual;
    }
    return known;
}

inline bool EventParser::read_phase(const char*& p) {
    if (p[0] == '"' && p[1] >= 'A' && p[1] <= 'z' && p[1] != '\\' && p[2] == '"') {
        event_.phase = static_cast<uint8_t>(p[1]);
        p += 3;
        return true;
    }
    const bool is_string = *p == '"';
    int32_t id;
    if (!read_text(p, id)) return false;
    const std::string_view text = records_.names[id];
    event_.phase = is_string && text.size() == 1 ? static_cast<uint8_t>(text[0]) : 0;
    return true;
}

// A value that is not a string stands for its JSON text, and null for none.
inline bool EventParser::read_text(const char*& p, int32_t& id) {
    const char* const first = p;
    if (*p != '"') {
        if (!skip_value(p, 1) || *p == '\0') return false;  // a number at the end of the text may be cut
        id = *first == 'n' ? 0 : records_.names.intern(first, static_cast<size_t>(p - first));
        return true;
    }
    bool has_escapes = false;
    if (!skip_string(p, has_escapes)) return false;
    const std::string_view body(first + 1, static_cast<size_t>(p - first - 2));
    id = has_escapes ? records_.names.intern_unpadded(unescape(body)) : records_.names.intern(body.data(), body.size());
    return true;
}

bool EventParser::read_timed_name(const char*& p) {
    if (*p != '"') return read_text(p, event_.name);
    const char* const first = p + 1;
    if (!skip_string(p, event_.name_has_escapes)) return false;
    std::string_view body(first, static_cast<size_t>(p - first - 1));
    const size_t suffix = duration_suffix_length(body);
    event_.name_is_timed = suffix > 0;
    body.remove_suffix(suffix);
    event_.name = event_.name_has_escapes ? records_.names.intern_unpadded(unescape(body))
                                          : records_.names.intern(body.data(), body.size());
    return true;
}

// One thread can be written both as 7 and as "7".
inline bool EventParser::read_identifier(const char*& p, Cell& cell) {
    int64_t number;
    const bool quoted = *p == '"';
    const char* end = p + quoted;
    if (read_small_integer(end, number) && (!quoted || *end == '"')) {
        cell = integer_cell(number);
        p = end + quoted;
        return true;
    }
    int32_t id;
    if (!read_text(p, id)) return false;
    cell = text_cell(id);
    return true;
}

inline bool EventParser::read_time(const char*& p, int64_t& ns) {
    if (is_digit(*p) || *p == '-') return read_microseconds(p, ns);
    const char* number = p + 1;
    if (*p != '"' || !read_microseconds(number, ns) || *number != '"') ns = kNoTime;
    return skip_value(p, 1);
}

inline bool EventParser::read_cell(const char*& p, Node& node) {
    records_.cells.reserve_more(pending_cells_ + 1);
    Cell& cell = records_.cells.data()[records_.cells.size() + pending_cells_++];
    const char* const first = p;
    int64_t number;
    if (*p == '[') {
        // Only valid values are pooled, so finding the guess there proves that it is the whole array.
        if (const char* const end = guess_array_end(p)) {
            const int32_t id = records_.values.find(p, static_cast<size_t>(end - p));
            if (id != Pool::kAbsent) return cell = text_cell(id), p = end, true;
        }
    } else if (read_small_integer(p, number)) {
        return cell = integer_cell(number), true;
    }
    if (!skip_value(p, 2) || *p == '\0') return false;
    cell = pool_value(first, static_cast<size_t>(p - first), node);
    return true;
}

inline Cell EventParser::pool_value(const char* first, size_t length, Node& node) {
    Pool& values = records_.values;
    if (node.novelty > kNeverRepeats && length <= kShortString) return text_cell(values.append(first, length));
    const size_t known = values.offsets.size();
    const Cell cell = text_cell(values.intern(first, length));
    if (node.in_args && *first == '"') node.novelty = std::clamp(node.novelty + (values.offsets.size() > known ? 1 : -8), 0, 1 << 20);
    return cell;
}

EventParser::Parsed EventParser::set_aside() {
    name_counterparts_.resize(records_.names.offsets.size(), Pool::kAbsent);
    value_counterparts_.resize(records_.values.offsets.size(), Pool::kAbsent);
    records_.cells.extend(pending_cells_);
    return {event_, last_, records_.cells.size() - pending_cells_};
}

size_t EventParser::table_bytes() const {
    const Pool &names = records_.names, &values = records_.values;
    const size_t texts = names.offsets.size() + values.offsets.size();
    return names.bytes.size() + values.bytes.size() + texts * 32 + nodes_.size() * 256;
}

bool EventParser::take_over(EventParser& other, const Parsed& parsed) {
    event_ = parsed.event;
    if (!parsed.last->counterpart && !find_counterparts(other, *parsed.last)) return false;
    if (!find_name(other, event_.category) || !find_identifier(other, event_.process) ||
        !find_identifier(other, event_.thread)) {
        return false;
    }
    if (!find_name(other, event_.name)) {
        const std::string_view name = other.records_.names[event_.name];
        event_.name = records_.names.intern(name.data(), name.size());
    }
    last_ = parsed.last->counterpart;
    const std::vector<Node*>& nodes = parsed.last->cell_counterparts;
    records_.cells.reserve_more(pending_cells_ = nodes.size());
    const Cell* const theirs = other.records_.cells.data() + parsed.first_cell;
    Cell* const cells = records_.cells.data() + records_.cells.size();
    for (size_t i = 0, count = nodes.size(); i < count; ++i) {
        if (!((cells[i] = theirs[i]) & 1)) continue;
        const auto id = static_cast<int32_t>(theirs[i] >> 1);
        int32_t& known = other.value_counterparts_[id];
        if (known != Pool::kAbsent && nodes[i]->novelty == 0) {
            cells[i] = text_cell(known);
            continue;
        }
        const std::string_view text = other.records_.values[id];
        const bool is_looked_up = nodes[i]->novelty <= kNeverRepeats;
        cells[i] = pool_value(text.data(), text.size(), *nodes[i]);
        if (is_looked_up) known = static_cast<int32_t>(cells[i] >> 1);
    }
    return true;
}

bool EventParser::find_counterparts(EventParser& other, Node& last) {
    std::vector<const Node*> path;
    for (const Node* theirs = &last; theirs->parent; theirs = theirs->parent) path.push_back(theirs);
    std::vector<Node*> cells;
    Node* node = &nodes_.front();
    for (auto theirs = path.rbegin(); theirs != path.rend(); ++theirs) {
        int32_t key = (*theirs)->key;
        if (!find_name(other, key)) return false;
        const auto found = children_.find(edge(node, key, (*theirs)->role));
        if (found == children_.end()) return false;
        node = found->second;
        if (node->role == Role::cell) cells.push_back(node);
    }
    last.counterpart = node;
    last.cell_counterparts = std::move(cells);
    return true;
}

// Turns the other parser's id into ours, if we have that name.
inline bool EventParser::find_name(EventParser& other, int32_t& id) const {
    int32_t& known = other.name_counterparts_[id];
    if (known == Pool::kAbsent) {
        const std::string_view name = other.records_.names[id];
        if ((known = records_.names.find(name.data(), name.size())) == Pool::kAbsent) return false;
    }
    id = known;
    return true;
}

inline bool EventParser::find_identifier(EventParser& other, Cell& cell) const {
    if (!(cell & 1)) return true;
    auto id = static_cast<int32_t>(cell >> 1);
    return find_name(other, id) && (cell = text_cell(id), true);
}

inline int32_t EventParser::lane() {
    const Pair key{static_cast<uint64_t>(event_.process), static_cast<uint64_t>(event_.thread)};
    KnownLane& recent = recent_lanes_[PairHash()(key) % recent_lanes_.size()];
    if (recent.process == event_.process && recent.thread == event_.thread) return recent.lane;
    const auto [entry, is_new] = lanes_.try_emplace(key, static_cast<int32_t>(lanes_.size()));
    if (is_new) {
        records_.lane_process.push(event_.process);
        records_.lane_thread.push(event_.thread);
    }
    recent = {event_.process, event_.thread, entry->second};
    return entry->second;
}

inline int32_t EventParser::shape() {
    if (last_->shape >= 0) return last_->shape;
    // Walking backwards, the first of two equal keys to be met is the one that JSON parsers keep.
    std::vector<std::pair<int32_t, Scope>> members;
    std::unordered_map<Pair, bool, PairHash> seen;
    bool args_settled = false;
    for (const Node* node = last_; node->parent; node = node->parent) {
        const bool is_args = !node->parent->in_args && records_.names[node->key] == "args";
        if (node->role == Role::cell) {
            const bool repeated = !seen.try_emplace({node->key, node->in_args}, true).second;
            const bool replaced = repeated || (args_settled && (node->in_args || is_args));
            members.emplace_back(node->key, replaced ? Scope::replaced : node->in_args ? Scope::argument : Scope::outer);
        }
        args_settled |= is_args;
    }
    std::for_each(members.rbegin(), members.rend(), [&](const auto& member) {
        records_.member_key.push(member.first);
        records_.member_scope.push(static_cast<uint8_t>(member.second));
    });
    last_->shape = static_cast<int32_t>(records_.shape_start.size() - 1);
    records_.shape_start.push(static_cast<int64_t>(records_.member_key.size()));
    return last_->shape;
}

void EventParser::commit(int64_t offset) {
    if (++count_ > kMaxIds) throw LimitError("it holds more than two billion events");
    const bool is_slice = event_.phase == 'X';
    EventColumns& columns = is_slice ? records_.slices : records_.marks;
    if (is_slice) {
        columns.duration.push(event_.duration);
    } else {
        columns.phase.push(event_.phase);
    }
    columns.name.push(event_.name);
    columns.category.push(event_.category);
    columns.lane.push(lane());
    columns.shape.push(shape());
    columns.start.push(event_.start);
    columns.first_cell.push(records_.cells_drained + static_cast<int64_t>(records_.cells.size()));
    columns.offset.push(offset);
    records_.cells.extend(pending_cells_);
    own_keys_of_phase_[event_.phase] = last_->own_keys;
    ++last_->uses;
}

}  // namespace stepscope
