// What the Python bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "column.hpp"

namespace stepscope {

namespace nb = nanobind;

template <typename T>
using In = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Out = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <typename First, typename... Rest>
size_t common_size(const First& first, const Rest&... rest) {
    if (((rest.size() != first.size()) || ...)) throw std::invalid_argument("columns differ in length");
    return first.size();
}

// A typed memoryview that owns the column's memory. It needs no NumPy, so a scan can start before NumPy has loaded.
template <typename T>
nb::object hand_over(Column<T>& column) {
    using Item = std::conditional_t<std::is_same_v<T, char>, uint8_t, T>;
    const size_t size = column.size();
    T* const data = column.release();
    const nb::capsule owner(data, [](void* block) noexcept { std::free(block); });
    return nb::ndarray<nb::memview, Item, nb::ndim<1>>(data, {size}, owner).cast();
}

void bind_scanner(nb::module_& module);
void bind_loops(nb::module_& module);
void bind_timeline(nb::module_& module);
void bind_protobuf(nb::module_& module);
void bind_signals(nb::module_& module);

}  // namespace stepscope
