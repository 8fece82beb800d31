#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "scanner.hpp"

namespace stepscope {
namespace {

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

nb::dict take_batch(Scanner& scanner) {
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

size_t batch_bytes(const Scanner& scanner) {
    if (!scanner.is_batch_settled()) return 0;
    const Records& records = scanner.records;
    return (records.slices.name.size() + records.marks.name.size()) * 48 + records.cells.size() * 8 +
           records.fault_kind.size() * 17;
}

nb::dict finish(Scanner& scanner) {
    {
        const nb::gil_scoped_release release;
        scanner.finish();
    }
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
    nb::class_<Scanner>(module, "Scanner")
        .def(nb::init<bool, bool, bool, std::vector<int64_t>>(), nb::arg("rewrite"), nb::arg("timed_names") = false,
             nb::arg("literal_names") = false, nb::arg("known_seams") = std::vector<int64_t>())
        .def("feed",
             [](Scanner& scanner, const nb::bytes& text) {
                 const char* const bytes = text.c_str();
                 const size_t length = text.size();
                 const nb::gil_scoped_release release;
                 scanner.feed(bytes, length);
             })
        .def("finish", &finish)
        .def("take_batch", &take_batch)
        .def("take_rewritten", [](Scanner& scanner) { return hand_over(scanner.rewritten); })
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
