#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "bindings.hpp"
#include "parallel_scanner.hpp"

namespace stepscope {
namespace {

// A base class, so that the texts outlive the threads that read them.
struct HeldTexts {
    std::deque<nb::bytes> texts;
    size_t held_bytes = 0;
};

struct BoundScanner : HeldTexts, ParallelScanner {
    using ParallelScanner::ParallelScanner;
};

void feed(BoundScanner& scanner, const nb::bytes& text) {
    const char* const bytes = text.c_str();
    const size_t length = text.size();
    scanner.texts.push_back(text);
    scanner.held_bytes += length;
    {
        const nb::gil_scoped_release release;
        scanner.feed(bytes, length);
    }
    while (!scanner.texts.empty() && scanner.held_bytes - scanner.texts.front().size() >= scanner.waiting_bytes()) {
        scanner.held_bytes -= scanner.texts.front().size();
        scanner.texts.pop_front();
    }
}

void add_events(nb::dict& batch, const std::string& group, EventColumns& columns) {
    batch[(group + ".phase").c_str()] = hand_over(columns.phase);
    batch[(group + ".name").c_str()] = hand_over(columns.name);
    batch[(group + ".category").c_str()] = hand_over(columns.category);
    batch[(group + ".lane").c_str()] = hand_over(columns.lane);
    batch[(group + ".shape").c_str()] = hand_over(columns.shape);
    batch[(group + ".start").c_str()] = hand_over(columns.start);
    batch[(group + ".duration").c_str()] = hand_over(columns.duration);
    batch[(group + ".first_cell").c_str()] = hand_over(columns.first_cell);
    batch[(group + ".offset").c_str()] = hand_over(columns.offset);
}

nb::dict take_batch(BoundScanner& scanner) {
    Records& records = scanner.records;
    nb::dict batch;
    add_events(batch, "slices", records.slices);
    add_events(batch, "marks", records.marks);
    records.cells_drained += static_cast<int64_t>(records.cells.size());
    batch["cells"] = hand_over(records.cells);
    batch["fault.kind"] = hand_over(records.fault_kind);
    batch["fault.offset"] = hand_over(records.fault_offset);
    batch["fault.length"] = hand_over(records.fault_length);
    return batch;
}

size_t batch_bytes(const BoundScanner& scanner) {
    if (!scanner.is_batch_settled()) return 0;
    const Records& records = scanner.records;
    return (records.slices.name.size() + records.marks.name.size()) * 48 + records.cells.size() * 8 +
           records.fault_kind.size() * 17;
}

nb::dict finish(BoundScanner& scanner) {
    {
        const nb::gil_scoped_release release;
        scanner.finish();
    }
    scanner.texts.clear();
    Records& records = scanner.records;
    nb::dict tables;
    tables["names.bytes"] = hand_over(records.names.bytes);
    tables["names.offsets"] = hand_over(records.names.offsets);
    tables["values.bytes"] = hand_over(records.values.bytes);
    tables["values.offsets"] = hand_over(records.values.offsets);
    tables["lane.process"] = hand_over(records.lane_process);
    tables["lane.thread"] = hand_over(records.lane_thread);
    tables["shape.start"] = hand_over(records.shape_start);
    tables["member.key"] = hand_over(records.member_key);
    tables["member.scope"] = hand_over(records.member_scope);
    return tables;
}

}  // namespace

void bind_scanner(nb::module_& module) {
    nb::exception<LimitError>(module, "LimitError");
    nb::register_exception_translator([](const std::exception_ptr& failure, void*) {
        try {
            std::rethrow_exception(failure);
        } catch (const std::system_error& error) {
            errno = error.code().value();
            PyErr_SetFromErrno(PyExc_OSError);
        }
    });
    nb::class_<BoundScanner>(module, "Scanner")
        .def(nb::init<bool, bool, bool, std::vector<int64_t>, size_t, size_t>(), nb::arg("rewrite"),
             nb::arg("timed_names") = false, nb::arg("literal_names") = false,
             nb::arg("known_seams") = std::vector<int64_t>(), nb::arg("threads") = 1,
             nb::arg("piece_bytes") = ParallelScanner::kUsualPieceBytes)
        .def("feed", &feed)
        .def("feed_file", &BoundScanner::feed_file, WithoutGil())
        .def("finish", &finish)
        .def("take_batch", &take_batch)
        .def("take_rewritten", [](BoundScanner& scanner) { return hand_over(scanner.rewritten); })
        .def_prop_ro("batch_bytes", &batch_bytes)
        .def_prop_ro("event_count", &Scanner::event_count)
        .def_prop_ro("lost_bytes", &Scanner::lost_bytes)
        .def_prop_ro("seams", &Scanner::seams)
        .def_prop_ro("has_event_list", &Scanner::has_event_list)
        .def_prop_ro("is_event_list_closed", &Scanner::is_event_list_closed)
        .def_prop_ro("is_bare_array", &Scanner::is_bare_array)
        .def_ro("header", &Scanner::header);
}

}  // namespace stepscope
