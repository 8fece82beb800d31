// A growing array whose memory can be handed to Python without a copy.
#pragma once

#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace stepscope {

template <typename T>
class Column {
public:
    Column() = default;
    Column(Column&& other) noexcept
        : data_(std::exchange(other.data_, nullptr)), size_(other.size_), capacity_(other.capacity_) {}
    ~Column() { std::free(data_); }

    void push(T value) {
        reserve_more(1);
        data_[size_++] = value;
    }
    void append(const T* values, size_t count) {
        reserve_more(count + 1);
        std::memcpy(data_ + size_, values, count * sizeof(T));
        size_ += count;
    }
    void reserve_more(size_t count) {
        if (size_ + count > capacity_) resize_block((size_ + count) * 2 + 256);
    }
    void reserve_exactly(size_t count) { resize_block(count + 1); }  // of an empty column
    void extend(size_t count) { size_ += count; }  // over values written into reserved room
    void truncate(size_t size) { size_ = size < size_ ? size : size_; }
    size_t size() const { return size_; }
    T* data() { return data_; }
    const T* data() const { return data_; }
    const T& operator[](size_t index) const { return data_[index]; }

    // The caller frees the result with std::free.
    T* release() {
        reserve_more(1);
        size_ = capacity_ = 0;
        return std::exchange(data_, nullptr);
    }

private:
    // realloc moves large blocks by remapping pages, where std::vector would copy them.
    __attribute__((noinline)) void resize_block(size_t capacity) {
        void* grown = std::realloc(data_, capacity * sizeof(T));
        if (!grown) throw std::bad_alloc();
        data_ = static_cast<T*>(grown);
        capacity_ = capacity;
    }

    T* data_ = nullptr;
    size_t size_ = 0;
    size_t capacity_ = 0;
};

}  // namespace stepscope
