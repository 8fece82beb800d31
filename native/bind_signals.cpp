// Ends the command line's process on a signal. Python's own handlers wait for native calls, and for the GIL.
#include <signal.h>
#include <unistd.h>

#include <atomic>

#include "bindings.hpp"

namespace stepscope {
namespace {

std::atomic<int> received{0}, holds{0};
std::atomic_flag is_leaving = ATOMIC_FLAG_INIT;

// Makes only calls that are safe in a signal handler.
[[noreturn]] void leave(int number) {
    while (is_leaving.test_and_set()) pause();
    if (number == SIGINT && isatty(STDERR_FILENO)) {
        [[maybe_unused]] const auto written = write(STDERR_FILENO, "\n", 1);  // the prompt gets a line of its own
    }
    sigset_t own;
    sigemptyset(&own);
    sigaddset(&own, number);
    signal(number, number == SIGINT ? SIG_IGN : SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &own, nullptr);
    if (number != SIGINT) raise(number);
    _exit(128 + number);
}

void on_signal(int number) {
    const bool is_repeated = received.exchange(number) != 0;
    if (holds == 0) leave(number);
    if (is_repeated) _exit(128 + number);  // a hold can hang, on a file server that is gone
}

void exit_on_signals() {
    struct sigaction action = {}, earlier = {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART;
    sigfillset(&action.sa_mask);
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
        // What nohup or a shell's & has switched off stays off.
        if (sigaction(number, nullptr, &earlier) == 0 && earlier.sa_handler != SIG_IGN) {
            sigaction(number, &action, nullptr);
        }
    }
}

void release_signals() {
    if (--holds == 0 && received) leave(received);
}

void hold_signals() {
    ++holds;
    if (!received) return;
    // Too late to begin anything. The last thread that holds them will end the process.
    const nb::gil_scoped_release others_may_finish;
    release_signals();
    while (true) pause();
}

}  // namespace

void bind_signals(nb::module_& module) {
    module.def("exit_on_signals", exit_on_signals);
    module.def("hold_signals", hold_signals);
    module.def("release_signals", release_signals);
}

}  // namespace stepscope
