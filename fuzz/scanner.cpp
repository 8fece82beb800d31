// The scanner's promises, on any bytes. An input's last byte chooses the style of names and the sizes of pieces.
#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <tuple>

#include "cell_text.hpp"
#include "parallel_scanner.hpp"
#include "require.hpp"

namespace stepscope {
namespace {

struct Style {
    bool timed_names, literal_names;
};

// In terms that do not depend on the order in which texts were pooled.
struct Reading {
    std::vector<std::string> events, header;
    std::vector<std::tuple<FaultKind, int64_t, int64_t>> faults;
    std::string rewritten;
    bool has_list, is_closed;
    std::vector<int64_t> seams;
    int64_t lost_bytes;

    auto parts() const { return std::tie(events, header, faults, rewritten, has_list, is_closed, seams, lost_bytes); }
};

bool is_json(std::string text) {
    const size_t size = text.size();
    text.append(kPadding, '\0');
    const char* p = skip_space(text.data());
    return skip_value(p, -4) && skip_space(p) == text.data() + size;  // the limit on depth starts within an event
}

bool is_utf8(std::string_view text) {
    for (const char *p = text.data(), *end = p + text.size(); p < end;) {
        if (static_cast<unsigned char>(*p) < 0x80) {
            ++p;
        } else if (!skip_utf8_character(p) || p > end) {
            return false;
        }
    }
    return true;
}

TextsView view_of(const Pool& pool) {
    return {pool.offsets, {reinterpret_cast<const uint8_t*>(pool.bytes.data()), pool.bytes.size()}};
}

std::string describe(const Records& records, In<Cell> cells, const EventColumns& columns, size_t row) {
    const auto identifier = [&](Cell cell) {
        return cell & 1 ? std::string(records.names[static_cast<int32_t>(cell >> 1)]) : std::to_string(cell / 2);
    };
    const bool is_slice = &columns == &records.slices;
    std::string text = std::to_string(is_slice ? columns.duration[row] : columns.phase[row]);
    text += is_slice ? " X " : " mark ";
    text += std::to_string(columns.start[row]) + '\n';
    text.append(records.names[columns.name[row]]) += '\n';
    text.append(records.names[columns.category[row]]) += '\n';
    text += identifier(records.lane_process[columns.lane[row]]) + '\n';
    text += identifier(records.lane_thread[columns.lane[row]]) + '\n';
    const CellStore store{cells, records.shape_start, records.member_key, records.member_scope,
                          view_of(records.names), view_of(records.values)};
    for (const Scope scope : {Scope::argument, Scope::outer}) {
        Column<char> object;
        append_object(store, columns.shape[row], columns.first_cell[row], scope, object);
        require(is_json({object.data(), object.size()}), "arguments are valid JSON");
        text.append(object.data(), object.size());
    }
    require(is_utf8(text), "texts are UTF-8");
    return text;
}

// As a scan does when it spills its columns.
void take_batch(Records& records, std::vector<Cell>& cells, Reading& reading) {
    cells.insert(cells.end(), records.cells.data(), records.cells.data() + records.cells.size());
    records.cells_drained += static_cast<int64_t>(records.cells.size());
    for (size_t i = 0; i < records.fault_kind.size(); ++i) {
        reading.faults.emplace_back(FaultKind{records.fault_kind[i]}, records.fault_offset[i], records.fault_length[i]);
    }
    std::free(records.cells.release());
    records.fault_kind.truncate(0);
    records.fault_offset.truncate(0);
    records.fault_length.truncate(0);
}

enum class Way { plain, parsed_ahead, on_threads };

// Nothing, if the text is past a limit. With `longest_piece` 0, it is fed whole.
std::optional<Reading> read(std::string_view text, Style style, size_t longest_piece = 0, Way way = Way::plain,
                            const std::vector<int64_t>& seams = {}) {
    ParallelScanner scanner(true, style.timed_names, style.literal_names, seams, way == Way::on_threads ? 2 : 1, 256);
    Piece ahead(style.timed_names, style.literal_names);  // on threads, chance decides which pieces are parsed ahead
    Records& records = scanner.records;
    Reading reading;
    std::vector<Cell> cells;
    std::minstd_rand chance(static_cast<uint32_t>(text.size()));
    try {
        for (std::string_view rest = text; !rest.empty();) {
            const std::string_view piece = rest.substr(0, longest_piece ? 1 + chance() % longest_piece : rest.size());
            if (way == Way::parsed_ahead) {
                std::memcpy(ahead.reset(piece.size()), piece.data(), piece.size());
                ahead.parse();
                scanner.Scanner::feed(ahead);
            } else {
                scanner.feed(piece.data(), piece.size());
            }
            rest.remove_prefix(piece.size());
            if (longest_piece && chance() % 4 == 0 && scanner.is_batch_settled()) take_batch(records, cells, reading);
        }
        scanner.finish();
    } catch (const LimitError&) {
        return {};
    }
    take_batch(records, cells, reading);

    std::map<int64_t, std::string> by_offset;
    for (const EventColumns* columns : {&records.slices, &records.marks}) {
        for (size_t row = 0; row < columns->name.size(); ++row) {
            by_offset[columns->offset[row]] = describe(records, cells, *columns, row);
            require(text.at(static_cast<size_t>(columns->offset[row])) == '{', "an event's offset is its brace's");
        }
    }
    require(by_offset.size() == scanner.event_count(), "each event is read once");
    for (auto& [offset, event] : by_offset) reading.events.push_back(std::move(event));
    for (const auto& [kind, offset, length] : reading.faults) {
        const auto size = static_cast<int64_t>(text.size());
        require(offset >= 0 && length >= 0 && offset + length <= size, "a fault lies within the text");
    }
    for (const std::string& field : scanner.header) require(is_json('{' + field + '}'), "header fields are valid JSON");
    reading.header = scanner.header;
    reading.rewritten.assign(scanner.rewritten.data(), scanner.rewritten.size());
    reading.has_list = scanner.has_event_list();
    reading.is_closed = scanner.is_event_list_closed();
    reading.seams = scanner.seams();
    reading.lost_bytes = scanner.lost_bytes();
    return reading;
}

void check(std::string_view text, uint8_t choice) {
    const Style style{choice % 4 >= 2, choice % 4 == 3};
    const auto whole = read(text, style);
    const auto is_same = [](const auto& a, const auto& b) { return a && b ? a->parts() == b->parts() : !a == !b; };
    const size_t longest = size_t{1} << (choice / 4 % 10);
    require(is_same(whole, read(text, style, longest)), "results do not depend on where pieces end");
    const Way way = text.size() % 16 ? Way::parsed_ahead : Way::on_threads;  // starting a thread is slow
    require(is_same(whole, read(text, style, longest * 64, way)), "results do not depend on what is parsed ahead");
    if (whole && !whole->seams.empty()) {
        const auto plain = read(text, style, 0, Way::plain, whole->seams);
        require(is_same(plain, read(text, style, longest * 64, way, whole->seams)), "nor do those of a second scan");
    }
    if (!whole || !whole->has_list) return;

    require(is_json(whole->rewritten), "the repair is valid JSON");
    const auto again = read(whole->rewritten, {style.timed_names, false});
    require(again && again->events == whole->events, "the repair holds the same events");
    for (const auto& [kind, offset, length] : again->faults) {
        require(kind == FaultKind::not_an_event, "the repair rescans with no damage");  // valid JSON, so it is kept
    }
}

}  // namespace
}  // namespace stepscope

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    if (size > 0) stepscope::check({reinterpret_cast<const char*>(data), size - 1}, data[size - 1]);
    return 0;
}
