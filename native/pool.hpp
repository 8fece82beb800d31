// Interned texts, laid out as Arrow's large strings: bytes end to end, and their offsets.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bytes.hpp"
#include "column.hpp"
#include "limits.hpp"

namespace stepscope {

class Pool {
public:
    static constexpr int32_t kAbsent = -1;

    Pool() : slots_(1024) {
        offsets.push(0);
        intern_unpadded("");
    }

    int32_t find(const char* text, size_t length) const {
        return slots_[probe(text, length, static_cast<uint32_t>(hash_bytes(text, length)))].id;
    }

    __attribute__((always_inline)) int32_t intern(const char* text, size_t length) {
        const auto hash = static_cast<uint32_t>(hash_bytes(text, length));
        Slot& slot = slots_[probe(text, length, hash)];
        return slot.id != kAbsent ? slot.id : insert(slot, text, length, hash);
    }

    // Adds a text that find() will not know.
    int32_t append(const char* text, size_t length) {
        if (offsets.size() > kMaxIds) throw LimitError("it holds more than two billion distinct texts");
        bytes.append(text, length);
        bytes.reserve_more(Block::kSize);
        offsets.push(static_cast<int64_t>(bytes.size()));
        return static_cast<int32_t>(offsets.size() - 2);
    }

    int32_t intern_unpadded(std::string text) {
        const size_t length = text.size();
        text.append(Block::kSize, '\0');
        return intern(text.data(), length);
    }

    std::string_view operator[](int32_t id) const {
        return {bytes.data() + offsets[id], static_cast<size_t>(offsets[id + 1] - offsets[id])};
    }

    Column<char> bytes;
    Column<int64_t> offsets;

private:
    struct Slot {
        uint32_t hash = 0;
        int32_t id = kAbsent;
    };

    size_t probe(const char* text, size_t length, uint32_t hash) const {
        const size_t mask = slots_.size() - 1;
        for (size_t at = hash & mask;; at = (at + 1) & mask) {
            const Slot& slot = slots_[at];
            if (slot.id == kAbsent) return at;
            if (slot.hash != hash) continue;
            const std::string_view known = (*this)[slot.id];
            if (known.size() == length && same_bytes(known.data(), text, length)) return at;
        }
    }

    __attribute__((noinline)) int32_t insert(Slot& slot, const char* text, size_t length, uint32_t hash) {
        const int32_t id = append(text, length);
        slot = {hash, id};
        if (++used_slots_ * 2 > slots_.size()) rehash();
        return id;
    }

    void rehash() {
        std::vector<Slot> grown(slots_.size() * 4);
        const size_t mask = grown.size() - 1;
        for (const Slot& slot : slots_) {
            if (slot.id == kAbsent) continue;
            size_t at = slot.hash & mask;
            while (grown[at].id != kAbsent) at = (at + 1) & mask;
            grown[at] = slot;
        }
        slots_.swap(grown);
    }

    std::vector<Slot> slots_;
    size_t used_slots_ = 0;
};

}  // namespace stepscope
