// Byte searches and hashing. Every text that these read is followed by kPadding zero bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__SSE2__) && !defined(STEPSCOPE_NO_SIMD)
#include <emmintrin.h>
#elif defined(__ARM_NEON) && !defined(STEPSCOPE_NO_SIMD)
#include <arm_neon.h>
#endif

namespace stepscope {

constexpr size_t kPadding = 128;

template <typename T>
inline T load(const char* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

// Sixteen bytes, compared at once. Each comparison gives one bit per byte, lowest first.
class Block {
public:
    static constexpr int kSize = 16;

#if defined(__SSE2__) && !defined(STEPSCOPE_NO_SIMD)
    explicit Block(const char* at) : bytes_(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at))) {}
    uint32_t equal(char c) const { return bits(_mm_cmpeq_epi8(bytes_, _mm_set1_epi8(c))); }
    uint32_t equal(Block other) const { return bits(_mm_cmpeq_epi8(bytes_, other.bytes_)); }
    // The comparison is signed, so bytes from 0x80 up are below everything.
    uint32_t below(char c) const { return bits(_mm_cmplt_epi8(bytes_, _mm_set1_epi8(c))); }
    uint32_t are_equal_or_blank(Block other) const {
        return bits(_mm_or_si128(_mm_cmpeq_epi8(bytes_, other.bytes_), _mm_cmplt_epi8(bytes_, _mm_set1_epi8('!'))));
    }

private:
    static uint32_t bits(__m128i lanes) { return static_cast<uint32_t>(_mm_movemask_epi8(lanes)); }
    __m128i bytes_;
#elif defined(__ARM_NEON) && !defined(STEPSCOPE_NO_SIMD)
    explicit Block(const char* at) : bytes_(vld1q_s8(reinterpret_cast<const int8_t*>(at))) {}
    uint32_t equal(char c) const { return bits(vceqq_s8(bytes_, vdupq_n_s8(static_cast<int8_t>(c)))); }
    uint32_t equal(Block other) const { return bits(vceqq_s8(bytes_, other.bytes_)); }
    uint32_t below(char c) const { return bits(vcltq_s8(bytes_, vdupq_n_s8(static_cast<int8_t>(c)))); }
    uint32_t are_equal_or_blank(Block other) const { return equal(other) | below('!'); }

private:
    static uint32_t bits(uint8x16_t lanes) {
        const uint8x16_t weighted = vandq_u8(lanes, vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)));
        return vaddv_u8(vget_low_u8(weighted)) | uint32_t{vaddv_u8(vget_high_u8(weighted))} << 8;
    }
    int8x16_t bytes_;
#else
    explicit Block(const char* at) { std::memcpy(bytes_, at, kSize); }
    uint32_t equal(char c) const { return bits([&](int i) { return bytes_[i] == c; }); }
    uint32_t equal(Block other) const { return bits([&](int i) { return bytes_[i] == other.bytes_[i]; }); }
    uint32_t below(char c) const { return bits([&](int i) { return bytes_[i] < c; }); }
    uint32_t are_equal_or_blank(Block other) const { return equal(other) | below('!'); }

private:
    template <typename Test>
    static uint32_t bits(Test test) {
        uint32_t mask = 0;
        for (int i = 0; i < kSize; ++i) mask |= uint32_t{test(i)} << i;
        return mask;
    }
    signed char bytes_[kSize];
#endif
};

inline int lowest_bit(uint32_t mask) { return __builtin_ctz(mask); }
inline bool is_digit(char c) { return static_cast<unsigned char>(c - '0') < 10; }
inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

inline const char* skip_space(const char* p) {
    while (is_space(*p)) ++p;
    return p;
}

// The first quote, backslash, control byte or non-ASCII byte.
inline const char* skip_plain_text(const char* p) {
    for (;; p += Block::kSize) {
        const Block block(p);
        if (const uint32_t stops = block.equal('"') | block.equal('\\') | block.below(' ')) {
            return p + lowest_bit(stops);
        }
    }
}

inline bool same_bytes(const char* a, const char* b, size_t length) {
    for (; length > Block::kSize; a += Block::kSize, b += Block::kSize, length -= Block::kSize) {
        if (Block(a).equal(Block(b)) != 0xFFFF) return false;
    }
    return (~Block(a).equal(Block(b)) & ((1u << length) - 1)) == 0;
}

inline uint64_t fold(uint64_t a, uint64_t b) {
    const __uint128_t product = static_cast<__uint128_t>(a) * b;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

inline uint64_t hash_pair(uint64_t a, uint64_t b) { return fold(a ^ 0x9E3779B97F4A7C15, b ^ 0xD1B54A32D192ED03); }

inline uint64_t hash_bytes(const char* p, size_t length) {
    uint64_t state = length;
    for (; length >= 16; p += 16, length -= 16) {
        state = state * 31 + hash_pair(load<uint64_t>(p), load<uint64_t>(p + 8));
    }
    const uint64_t keep = (uint64_t{1} << (length & 7) * 8) - 1;
    const uint64_t low = load<uint64_t>(p) & (length >= 8 ? ~uint64_t{0} : keep);
    const uint64_t high = load<uint64_t>(p + 8) & (length >= 8 ? keep : 0);
    return hash_pair(hash_pair(low, high), state);
}

}  // namespace stepscope
