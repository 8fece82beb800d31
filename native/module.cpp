#include "bindings.hpp"

NB_MODULE(_native, module) {
    // Columns that are still alive when the interpreter exits are not leaks worth a message to users.
    nanobind::set_leak_warnings(false);
    stepscope::bind_scanner(module);
    stepscope::bind_loops(module);
    stepscope::bind_signals(module);
    stepscope::bind_lock_timer(module);
    stepscope::bind_pickle(module);
    stepscope::bind_spilling(module);
}
