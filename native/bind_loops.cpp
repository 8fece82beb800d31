// Gives Python the loops over columns. They know nothing of Python, so that fuzz/loops.cpp can call them too.
#include <nanobind/stl/tuple.h>

#include "allocator.hpp"
#include "bindings.hpp"
#include "longest_paths.hpp"
#include "lookups.hpp"
#include "loops.hpp"
#include "nesting.hpp"
#include "protobuf.hpp"
#include "timeline.hpp"

namespace nanobind::detail {

// An input may be converted to the right type. An output may not, since the results would go to the copy.
template <typename T>
struct type_caster<stepscope::Span<T>> {
    using ArrayCaster = make_caster<ndarray<T, ndim<1>, c_contig, device::cpu>>;
    NB_TYPE_CASTER(stepscope::Span<T>, ArrayCaster::Name)
    ArrayCaster array;

    bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
        if (!array.from_python(source, std::is_const_v<T> ? flags : 0, cleanup)) return false;
        value = {array.value.data(), array.value.size()};
        return true;
    }
};

template <typename T>
struct type_caster<stepscope::Column<T>> {
    NB_TYPE_CASTER(stepscope::Column<T>, const_name("memoryview"))

    static handle from_cpp(Value&& column, rv_policy, cleanup_list*) noexcept {
        try {
            return stepscope::hand_over(column).release();
        } catch (const std::exception&) {
            return PyErr_NoMemory();
        }
    }
};

}  // namespace nanobind::detail

namespace stepscope {

// Python's own conversion is exact and ignores the locale. It needs the GIL.
static double parse_float(const char* text) { return PyOS_string_to_double(text, nullptr, nullptr); }

void bind_loops(nb::module_& module) {
    module.attr("FRAME_LEVEL") = kFrameLevel;
    module.attr("FLAT_LEVEL") = kFlatLevel;
    module.def("nest", &nest, WithoutGil());
    module.def("inherit", &inherit, WithoutGil());
    module.def("add_to_ancestors", &add_to_ancestors, WithoutGil());
    module.def("pair_up", &pair_up, WithoutGil());
    module.def("longest_paths", &longest_paths, WithoutGil());
    module.def("trace_back", &trace_back, WithoutGil());
    module.def("add_by", &add_by, WithoutGil());
    module.def("raise_by", &raise_by, WithoutGil());
    module.def("take", &take<uint8_t>, WithoutGil());
    module.def("take", &take<int32_t>, WithoutGil());
    module.def("take", &take<int64_t>, WithoutGil());
    module.def("mark", &mark, WithoutGil());
    module.def("search_sorted", &search_sorted, WithoutGil());
    module.def("find_timed", &find_timed, WithoutGil());
    module.def("cover", &cover, WithoutGil());
    module.def("texts_as_floats", &texts_as_floats<parse_float>);
    module.def("objects_as_text", &objects_as_text, WithoutGil());
    module.def("protobuf_fields", &protobuf_fields, WithoutGil());
    module.def("first_equal_bytes", &first_equal_bytes, WithoutGil());
    module.def("lay_out", &lay_out, WithoutGil());
    module.def("count_before", &count_before, WithoutGil());
    module.def("total_by_name", &total_by_name, WithoutGil());
    module.def("run_allocator", &run_allocator, WithoutGil());
    nb::class_<Pyramid>(module, "Pyramid")
        .def(nb::init<In<float>>(), WithoutGil())
        .def("over", &Pyramid::over, WithoutGil());
}

}  // namespace stepscope
