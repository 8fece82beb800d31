// An allocator for NumPy that puts large arrays in unnamed files, once those in memory add up to a bound.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "bindings.hpp"

namespace stepscope {
namespace {

// NumPy's PyDataMem_Handler, and places in its table of functions. Both are in its stable ABI since 1.22, so
// building needs no NumPy.
struct Allocator {
    void* context;
    void* (*allocate)(void*, size_t);
    void* (*allocate_zeroed)(void*, size_t, size_t);
    void* (*resize)(void*, void*, size_t);
    void (*free)(void*, void*, size_t);
};
struct Handler {
    char name[127];
    uint8_t version;
    Allocator allocator;
};
constexpr int kSetHandler = 304, kDefaultHandler = 306;
constexpr const char* kCapsuleName = "mem_handler";
constexpr uintptr_t kSmallestPage = 4096;

struct Spiller {
    Handler handler;
    Allocator plain;
    std::string folder;
    size_t most_bytes, least_array_bytes, spared_disk_bytes;
};

// The large arrays of all handlers. Never destroyed, since arrays outlive static objects.
struct Arrays {
    std::mutex lock;
    std::unordered_map<void*, size_t> held, spilled;
    size_t held_bytes = 0;
}& arrays = *new Arrays;

void* map_new_file([[maybe_unused]] const Spiller& spiller, [[maybe_unused]] size_t size) {
    void* block = MAP_FAILED;
#ifdef O_TMPFILE
    const int file = open(spiller.folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (file < 0) return nullptr;
    struct statvfs disk;
    // Blocks are reserved first: a write through a mapping to a full disk would kill the process.
    if (fstatvfs(file, &disk) == 0 && disk.f_bavail * disk.f_frsize >= size + spiller.spared_disk_bytes &&
        fallocate(file, 0, 0, static_cast<off_t>(size)) == 0) {
        block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    close(file);
#endif
    return block == MAP_FAILED ? nullptr : block;
}

void* new_block(const Spiller& spiller, size_t size, bool is_zeroed) {
    const Allocator& plain = spiller.plain;
    const auto in_memory = [&] {
        return is_zeroed ? plain.allocate_zeroed(plain.context, size, 1) : plain.allocate(plain.context, size);
    };
    if (size < spiller.least_array_bytes) return in_memory();
    std::unique_lock guard(arrays.lock);
    const bool fits = arrays.held_bytes + size <= spiller.most_bytes;
    // NumPy's own allocator may let go of the GIL, and must not wait for it with the lock held.
    guard.unlock();
    void* const mapped = fits ? nullptr : map_new_file(spiller, size);
    void* const block = mapped ? mapped : in_memory();
    guard.lock();
    if (mapped) {
        arrays.spilled[block] = size;
    } else if (block) {
        arrays.held_bytes += size - std::exchange(arrays.held[block], size);
    }
    return block;
}

// Stops counting a block. Returns its size if it is mapped, else 0.
size_t forget(void* block) {
    const std::lock_guard guard(arrays.lock);
    if (const auto held = arrays.held.extract(block)) arrays.held_bytes -= held.mapped();
    const auto spilled = arrays.spilled.extract(block);
    return spilled ? spilled.mapped() : 0;
}

void* allocate(void* context, size_t size) { return new_block(*static_cast<Spiller*>(context), size, false); }

void* allocate_zeroed(void* context, size_t count, size_t item_size) {
    size_t size;
    if (__builtin_mul_overflow(count, item_size, &size)) return nullptr;
    return new_block(*static_cast<Spiller*>(context), size, true);
}

void free_block(void* context, void* block, size_t size) {
    const Spiller& spiller = *static_cast<Spiller*>(context);
    // NumPy only guesses `size`, so any block that could be a mapping is looked up.
    const bool may_be_large = size >= spiller.least_array_bytes || reinterpret_cast<uintptr_t>(block) % kSmallestPage == 0;
    if (const size_t mapped = may_be_large ? forget(block) : 0) {
        munmap(block, mapped);
    } else {
        spiller.plain.free(spiller.plain.context, block, size);
    }
}

// Only arrays of unknown length are resized. They stay in memory, or move there, and are not counted.
void* resize(void* context, void* block, size_t size) {
    const Allocator& plain = static_cast<Spiller*>(context)->plain;
    const size_t mapped = forget(block);
    if (!mapped) return plain.resize(plain.context, block, size);
    void* const moved = plain.allocate(plain.context, size);
    if (moved) {
        std::memcpy(moved, block, std::min(mapped, size));
        munmap(block, mapped);
    } else {
        const std::lock_guard guard(arrays.lock);
        arrays.spilled[block] = mapped;
    }
    return moved;
}

void** numpy_table(const nb::capsule& api) { return static_cast<void**>(api.data()); }

nb::capsule spilling_allocator(const nb::capsule& api, const nb::bytes& folder, size_t most_bytes,
                               size_t least_array_bytes, size_t spared_disk_bytes) {
    PyObject* const standard = *static_cast<PyObject**>(numpy_table(api)[kDefaultHandler]);
    const auto* const plain = static_cast<Handler*>(PyCapsule_GetPointer(standard, kCapsuleName));
    if (!plain) throw nb::python_error();
    auto* const spiller = new Spiller{{"stepscope", 1, {nullptr, allocate, allocate_zeroed, resize, free_block}},
                                      plain->allocator, folder.c_str(), most_bytes,
                                      std::max<size_t>(least_array_bytes, 1), spared_disk_bytes};
    spiller->handler.allocator.context = spiller;
    // Each array keeps its allocator's capsule alive.
    return nb::capsule(&spiller->handler, kCapsuleName, [](void* handler) noexcept {
        delete static_cast<Spiller*>(static_cast<Handler*>(handler)->allocator.context);
    });
}

// For the current thread. Returns the one that it had.
nb::object use_allocator(const nb::capsule& api, const nb::capsule& allocator) {
    PyObject* const earlier = reinterpret_cast<PyObject* (*)(PyObject*)>(numpy_table(api)[kSetHandler])(allocator.ptr());
    if (!earlier) throw nb::python_error();
    return nb::steal(earlier);
}

void release_spilled_pages() {
    const std::lock_guard guard(arrays.lock);
    for (const auto& [block, size] : arrays.spilled) madvise(block, size, MADV_DONTNEED);
}

// glibc gives each large block back at once, and clearing its pages for the next takes a third of a summary's time.
void keep_freed_memory() {
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, 1);  // the others cannot hold large blocks
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

void return_freed_memory() {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

}  // namespace

void bind_spilling(nb::module_& module) {
    module.def("keep_freed_memory", keep_freed_memory);
    module.def("return_freed_memory", return_freed_memory, WithoutGil());
    module.def("spilling_allocator", spilling_allocator);
    module.def("use_allocator", use_allocator);
    module.def("release_spilled_pages", release_spilled_pages);
}

}  // namespace stepscope
