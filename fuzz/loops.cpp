// Calls each loop over columns with arbitrary indices. It may throw, but must not touch memory outside its columns.
#include <memory>

#include "allocator.hpp"
#include "longest_paths.hpp"
#include "lookups.hpp"
#include "loops.hpp"
#include "nesting.hpp"
#include "protobuf.hpp"
#include "timeline.hpp"

namespace stepscope {
namespace {

// Makes arguments of any type from the input's bytes. Most are plausible, so that a loop gets past its first check.
class Arguments {
public:
    Arguments(const uint8_t* data, size_t size) : data_(data), size_(size), rows_(byte() % 40) {}

    template <typename T>
    operator Span<T>() {
        using Item = std::remove_const_t<T>;
        const uint8_t style = byte();
        const size_t size = rows_ + (style == 255);
        Item* const column = new Item[size];  // a block of its own, so that reading past it is seen
        blocks_.emplace_back(column, std::default_delete<Item[]>());
        for (size_t row = 0; row < size; ++row) column[row] = style % 4 ? number<Item>() : static_cast<Item>(row);
        return {column, size};
    }
    operator const char*() { return " us"; }
    template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
    operator T() {
        return static_cast<T>(byte() % (rows_ + 2));
    }

private:
    uint8_t byte() { return size_ ? data_[at_++ % size_] : 0; }

    template <typename T>
    T number() {
        const uint8_t value = byte();
        if constexpr (std::is_same_v<T, bool>) return value & 1;
        if constexpr (std::is_same_v<T, uint8_t>) return value;
        const int64_t wild[] = {-1, -2, static_cast<int64_t>(rows_), INT32_MAX, INT32_MIN};
        return static_cast<T>(value > 250 ? wild[value - 251] : static_cast<int64_t>(value % (rows_ + !rows_)));
    }

    const uint8_t* data_;
    size_t size_, at_ = 0, rows_;
    std::vector<std::shared_ptr<void>> blocks_;
};

template <typename Result, typename... Parameters>
void call(Result (*loop)(Parameters...), Arguments arguments) {
    try {
        std::apply(loop, std::tuple<Parameters...>{arguments.operator Parameters()...});
    } catch (const std::logic_error&) {  // a bad index, or columns that differ in length
    }
}

void highest_in_ranges(In<float> values, In<int64_t> firsts, In<int64_t> ends, Out<int64_t> places, Out<double> sums) {
    Pyramid(values).over(firsts, ends, places, sums);
}

// With sizes up to a few hundred MiB, addresses that collide, and frees of earlier rows.
void allocate_and_free(In<uint8_t> steps, In<int64_t> addresses, In<int64_t> sizes, In<int32_t> pools, int64_t limit,
                       int64_t max_split, int expands, Out<int64_t> a, Out<int64_t> b, Out<int32_t> c, Out<int64_t> d) {
    std::vector<uint8_t> step;
    std::vector<int64_t> address, size;
    std::vector<int32_t> pool;
    for (size_t row = 0; row < steps.size(); ++row) {
        step.push_back(steps[row] % 12 > kSetBase ? kAllocate : steps[row] % 12);
        address.push_back(std::abs(addresses[row]) << (step.back() == kFree ? 0 : 22));
        size.push_back(std::abs(sizes[row]) % 64 << (steps[row] & 16 ? 22 : 14));
        pool.push_back(pools[row] & 3);
    }
    run_allocator(step, address, size, pool, limit << 24, max_split << 23, expands & 1, a, b, c, d);
}

double parse_float(const char* text) { return std::strtod(text, nullptr); }

}  // namespace
}  // namespace stepscope

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    using namespace stepscope;
    const auto call_each = [&](auto... loops) { (call(loops, {data, size}), ...); };
    call_each(nest, inherit, add_to_ancestors, pair_up, longest_paths, trace_back, add_by, raise_by,
              texts_as_floats<parse_float>, objects_as_text, protobuf_fields, first_equal_bytes, lay_out, count_before,
              total_by_name, highest_in_ranges, run_allocator, allocate_and_free, take<uint8_t>, take<int64_t>, mark,
              search_sorted, find_timed, cover);
    return 0;
}
