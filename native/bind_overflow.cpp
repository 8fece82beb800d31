// An allocator for NumPy (NEP 49) that backs large arrays with unnamed files once too many of them are in memory.
#include <fcntl.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "bindings.hpp"

namespace stepscope {
namespace {

// NumPy's stable interface, declared here so that building needs no NumPy.
struct Allocator {
    void* context;
    void* (*allocate)(void*, size_t);
    void* (*allocate_zeroed)(void*, size_t, size_t);
    void* (*resize)(void*, void*, size_t);
    void (*release)(void*, void*, size_t);
};
struct Handler {
    char name[127];
    uint8_t version;
    Allocator allocator;
};
constexpr size_t kSetHandler = 304, kDefaultHandler = 306;  // places in its table of functions
constexpr const char* kCapsuleName = "mem_handler";
constexpr uintptr_t kLeastPage = 4096;

struct Block {
    size_t size;
    bool is_mapped;
};

struct State {
    Allocator usual{};
    std::atomic<size_t> least{SIZE_MAX};
    std::mutex mutex;  // over all that follows
    std::vector<std::string> folders;
    std::unordered_map<void*, Block> blocks;
    size_t budget = 0, in_memory = 0, in_files = 0;
};
State& state = *new State;  // arrays may outlive static objects

// Blocks are reserved first: a write through a mapping to a full disk would kill the process.
void* map_file([[maybe_unused]] const std::string& folder, [[maybe_unused]] size_t size) {
    void* data = MAP_FAILED;
#ifdef __linux__
    std::string name = folder + "/stepscope-XXXXXX";
    int file = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (file < 0 && (file = mkostemp(name.data(), O_CLOEXEC)) >= 0) unlink(name.c_str());
    if (file < 0) return nullptr;
    if (posix_fallocate(file, 0, static_cast<off_t>(size)) == 0) {
        data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    close(file);
    if (data != MAP_FAILED) madvise(data, size, MADV_HUGEPAGE);
#endif
    return data == MAP_FAILED ? nullptr : data;
}

size_t& total_of(const Block& block) { return block.is_mapped ? state.in_files : state.in_memory; }

void* allocate_block(size_t size, bool zeroed) noexcept {
    const Allocator& usual = state.usual;
    const auto in_memory = [&] {
        return zeroed ? usual.allocate_zeroed(usual.context, size, 1) : usual.allocate(usual.context, size);
    };
    if (size < state.least) return in_memory();
    std::vector<std::string> folders;
    if (const std::lock_guard lock(state.mutex); state.in_memory + size > state.budget) folders = state.folders;
    void* data = nullptr;
    for (size_t i = 0; !data && i < folders.size(); ++i) data = map_file(folders[i], size);
    const Block block{size, data != nullptr};
    // Not under the lock, since NumPy's own allocator may wait for the GIL.
    if (!data && !(data = in_memory())) return nullptr;
    const std::lock_guard lock(state.mutex);
    state.blocks[data] = block;
    total_of(block) += size;
    return data;
}

std::optional<Block> find_block(void* data, bool forget) {
    const std::lock_guard lock(state.mutex);
    const auto found = state.blocks.find(data);
    if (found == state.blocks.end()) return std::nullopt;
    const Block block = found->second;
    if (forget) {
        total_of(block) -= block.size;
        state.blocks.erase(found);
    }
    return block;
}

void release(void*, void* data, size_t size) noexcept {
    // NumPy does not vouch for the size, so whatever could be a mapping is looked up.
    const bool may_be_known = size >= state.least || reinterpret_cast<uintptr_t>(data) % kLeastPage == 0;
    if (const auto block = may_be_known ? find_block(data, true) : std::nullopt; block && block->is_mapped) {
        munmap(data, block->size);
    } else {
        state.usual.release(state.usual.context, data, size);
    }
}

void* resize(void*, void* data, size_t size) noexcept {
    const auto block = find_block(data, false);
    if (!block) return state.usual.resize(state.usual.context, data, size);
    void* const moved = allocate_block(size, false);
    if (moved) {
        std::memcpy(moved, data, std::min(size, block->size));
        release(nullptr, data, block->size);
    }
    return moved;
}

Handler handler{"stepscope_overflow",
                1,
                {nullptr, [](void*, size_t size) { return allocate_block(size, false); },
                 [](void*, size_t count, size_t size) { return allocate_block(count * size, true); }, resize, release}};

void** functions_of(const nb::capsule& numpy_api) { return static_cast<void**>(numpy_api.data()); }

nb::object swap_allocator(const nb::capsule& numpy_api, const nb::capsule& allocator) {
    PyObject* const before = reinterpret_cast<PyObject* (*)(PyObject*)>(functions_of(numpy_api)[kSetHandler])(allocator.ptr());
    if (!before) throw nb::python_error();
    return nb::steal(before);
}

nb::object overflowing_allocator(const nb::capsule& numpy_api, std::vector<std::string> folders, size_t budget,
                                 size_t least) {
    const std::lock_guard lock(state.mutex);
    if (!state.usual.allocate) {
        PyObject* const usual = *static_cast<PyObject**>(functions_of(numpy_api)[kDefaultHandler]);
        const void* const found = PyCapsule_GetPointer(usual, kCapsuleName);
        if (!found) throw nb::python_error();
        state.usual = static_cast<const Handler*>(found)->allocator;
    }
    state.folders = std::move(folders);
    state.budget = budget;
    state.least = std::max<size_t>(least, 1);
    return nb::steal(PyCapsule_New(&handler, kCapsuleName, nullptr));
}

}  // namespace

void bind_overflow(nb::module_& module) {
    module.def("overflowing_allocator", [](const nb::capsule& numpy_api, const std::vector<nb::bytes>& folders,
                                           size_t budget, size_t least) {
        std::vector<std::string> paths;
        for (const nb::bytes& folder : folders) paths.emplace_back(folder.c_str(), folder.size());
        return overflowing_allocator(numpy_api, std::move(paths), budget, least);
    });
    module.def("swap_allocator", &swap_allocator);
    module.def("overflowed_bytes", [] {
        const std::lock_guard lock(state.mutex);
        return state.in_files;
    });
}

}  // namespace stepscope
