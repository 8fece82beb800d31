// What the Python bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "column.hpp"
#include "span.hpp"

namespace stepscope {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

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
void bind_signals(nb::module_& module);
void bind_lock_timer(nb::module_& module);
void bind_pickle(nb::module_& module);
void bind_spilling(nb::module_& module);

}  // namespace stepscope
