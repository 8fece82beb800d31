// The signs that bytes of a file were overwritten or cut out, as opposed to badly escaped by its writer.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "window.hpp"

namespace stepscope {

constexpr ptrdiff_t kShortestEvent = 48;  // so a shorter stretch hides no whole event

// Counts the bytes of one string that are not text. Writers leave a few; a hole leaves runs, or many of every sort.
class Garbage {
public:
    explicit Garbage(Window& window) : window_(window) {}

    // Takes the string's bytes in order, and says whether they have become more than a writer would leave.
    bool is_hole_by(const char* p);
    bool is_text() const { return controls_ + invalid_ == 0; }
    size_t line_breaks() const { return line_breaks_; }

private:
    Window& window_;
    const char* valid_until_ = nullptr;
    size_t run_ = 0, controls_ = 0, invalid_ = 0, line_breaks_ = 0;
};

// A place inside the first stretch of blanks, or of one byte, that could hide an event; `end` if there is none.
// It samples, so it may also stop at a shorter stretch.
const char* find_run(const char* p, const char* end);

// The first run in an event or header field that is neither indentation nor a likely part of a string.
// `indentation` is that of its first line.
std::string_view find_filler(const char* first, const char* end, ptrdiff_t indentation, bool is_valid);

// Whether the bare quotes in a string are the remains of keys, as in `"name": "ame": "b"`.
bool holds_remains_of_key(std::string_view body);

// Places that can be read, but look like the seam of a hole. Only the whole file tells: what recurs is a habit.
class Doubts {
public:
    enum class Sign { blank_gap, filler, repeated_key, odd_keys, odd_repair, loose_end };

    // `uses` must outlive this, and counts the events that look the same.
    void add(Sign sign, int64_t offset, const size_t* uses);
    void add(Sign sign, int64_t offset, std::string_view text);
    std::vector<int64_t> seams(size_t event_count) const;  // in order

private:
    struct Doubt {
        int64_t offset;
        const size_t* uses;
    };
    std::array<std::vector<Doubt>, 6> by_sign_;
    std::unordered_map<size_t, size_t> uses_of_text_;
};

}  // namespace stepscope
