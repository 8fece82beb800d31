// A view of a column in which every index is checked. The loops see Python's arrays only through it.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>

namespace stepscope {

[[noreturn]] __attribute__((noinline, cold)) inline void throw_bad_index(size_t index, size_t size) {
    throw std::out_of_range("index " + std::to_string(static_cast<std::ptrdiff_t>(index)) +
                            " is out of range for size " + std::to_string(size));
}

// Returns `index` if it is below `size`. A negative index converts to a huge one. Python sees an IndexError.
inline size_t checked(size_t index, size_t size) {
    if (index >= size) throw_bad_index(index, size);
    return index;
}

template <typename T>
class Span {
public:
    Span() = default;
    Span(T* data, size_t size) : data_(data), size_(size) {}
    template <typename Container, typename = decltype(std::declval<Container&>().data())>
    Span(Container& whole) : Span(whole.data(), whole.size()) {}

    T& operator[](size_t index) const { return data_[checked(index, size_)]; }
    Span slice(size_t first, size_t end) const {
        checked(first, checked(end, size_ + 1) + 1);
        return {data_ + first, end - first};
    }
    T* data() const { return data_; }
    size_t size() const { return size_; }

private:
    T* data_ = nullptr;
    size_t size_ = 0;
};

template <typename T>
using In = Span<const T>;
template <typename T>
using Out = Span<T>;

template <typename First, typename... Rest>
size_t common_size(const First& first, const Rest&... rest) {
    if (((rest.size() != first.size()) || ...)) throw std::invalid_argument("columns differ in length");
    return first.size();
}

}  // namespace stepscope
