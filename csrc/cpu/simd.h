// Vectors of the native width, from the compiler's vector extensions. Loads widen and stores
// narrow, so kernels see only floats or doubles.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/runtime.h"

#define MODEGAN_INLINE inline __attribute__((always_inline))
#define MODEGAN_UNROLL _Pragma("GCC unroll 16")

namespace modegan::cpu {
inline namespace MODEGAN_ISA {

constexpr Isa kIsa = Isa::MODEGAN_ISA;
constexpr int kVectorBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;

template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(Wide<T>);

template <class Element, int Count>
struct VectorOf {
  typedef Element type __attribute__((vector_size(Count * sizeof(Element))));
};

template <class T>
using Vec = typename VectorOf<Wide<T>, kLanes<T>>::type;
using Floats = Vec<float>;
using Bits32 = VectorOf<uint32_t, kLanes<float>>::type;
using Bits16 = VectorOf<uint16_t, kLanes<float>>::type;

// A vector of T as it lies in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Bits16, Vec<T>>;

MODEGAN_INLINE Bits32 zero_extend(Bits16 bits) {
#if defined(__AVX512F__)  // GCC converts one half at a time.
  return Bits32(_mm512_maskz_cvtepu16_epi32(-1, __m256i(bits)));
#elif defined(__AVX2__)
  return Bits32(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Bits32);
#endif
}

template <class T>
MODEGAN_INLINE Vec<T> widen(Stored<T> stored) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Floats(zero_extend(stored) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(-1, __m256i(stored));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(stored));
#else
    const Bits32 bits = zero_extend(stored), magnitude = bits & 0x7fff;
    const Bits32 normal = (magnitude << 13) + (112 << 23);
    const Bits32 subnormal = Bits32(Floats(normal + (1 << 23)) - 0x1p-14f);
    const Bits32 finite = magnitude < 0x400 ? subnormal : normal;
    return Floats((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
#endif
  } else {
    return stored;
  }
}

// Rounds to nearest, ties to even.
template <class T>
MODEGAN_INLINE Stored<T> narrow(Vec<T> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits32 bits = Bits32(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? rounded : Bits32{} + 0x7fc0, Bits16);
  } else if constexpr (std::is_same_v<T, Float16>) {
#if defined(__AVX512F__)
    return Bits16(_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return Bits16(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
    const Bits32 bits = Bits32(value) & 0x7fffffff, sign = Bits32(value) >> 16 & 0x8000;
    const Bits32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of 0.5f is the smallest subnormal half, so this sum does the rounding.
    const Bits32 subnormal = Bits32(Floats(bits) + 0.5f) - (126 << 23);
    const Bits32 beyond = bits > 0x7f800000 ? Bits32{} + 0x7e00 : Bits32{} + 0x7c00;
    const Bits32 finite = bits < (113 << 23) ? subnormal : normal;
    return __builtin_convertvector((bits < (143 << 23) ? finite : beyond) | sign, Bits16);
#endif
  } else {
    return value;
  }
}

// Copies an even number of bytes, fewer than Size, without a call.
template <int Size>
MODEGAN_INLINE void copy_short(void* to, const void* from, int64_t bytes) {
  MODEGAN_UNROLL
  for (int piece = Size / 2; piece >= 2; piece /= 2) {
    const int64_t at = bytes & (Size - 2 * piece);
    if (bytes & piece) std::memcpy((char*)to + at, (const char*)from + at, piece);
  }
}

// In place of a count of lanes: all of them.
struct Whole {};

template <class T>
MODEGAN_INLINE Vec<T> load(const T* from, Whole = {}) {
  Stored<T> stored;
  std::memcpy(&stored, from, sizeof stored);
  return widen<T>(stored);
}

// Loads fewer elements than a vector holds. The other lanes are zero.
template <class T>
MODEGAN_INLINE Vec<T> load(const T* from, int64_t count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>)
    return _mm256_maskload_ps(from, __m256i(Floats{0, 1, 2, 3, 4, 5, 6, 7} < float(count)));
#endif
  Stored<T> stored{};
  copy_short<sizeof stored>(&stored, from, count * sizeof(T));
  return widen<T>(stored);
}

template <class T>
MODEGAN_INLINE void store(T* to, Vec<T> value, Whole = {}) {
  const Stored<T> stored = narrow<T>(value);
  std::memcpy(to, &stored, sizeof stored);
}

template <class T>
MODEGAN_INLINE void store(T* to, Vec<T> value, int64_t count) {
  const Stored<T> stored = narrow<T>(value);
  copy_short<sizeof stored>(to, &stored, count * sizeof(T));
}

// Calls f(index, lanes) for each vector of `count` elements. `lanes` goes to load() and store().
template <class T, class F>
MODEGAN_INLINE void for_each_vector(int64_t count, F f) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) f(i, Whole{});
  if (i < count) f(i, count - i);
}

template <class T>
MODEGAN_INLINE Vec<T> splat(Wide<T> value) {
  return value - Vec<T>{};  // Unlike a sum with zero, this is exact, so it compiles to a broadcast.
}

template <class V>
constexpr int kCount = sizeof(V) / sizeof(V{}[0]);

template <class V>
MODEGAN_INLINE V square_root(V value) {
  for (int i = 0; i < kCount<V>; ++i) value[i] = std::sqrt(value[i]);
  return value;
}

// Lane i of the result is lane pick(i) of a followed by b.
template <class V, class Pick>
MODEGAN_INLINE V shuffle(V a, V b, Pick) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick{}(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pick{}(I)...});
#endif
  }(std::make_integer_sequence<int, kCount<V>>{});
}

template <class V, int Distance = kCount<V> / 2>
MODEGAN_INLINE auto sum_lanes(V value) {
  if constexpr (Distance == 0) {
    return value[0];
  } else {
    const V other = shuffle(value, value, [](int i) { return i ^ Distance; });
    return sum_lanes<V, Distance / 2>(value + other);
  }
}

// Transposes a square of vectors. The first stages interleave within 16-byte lanes, and the rest
// exchange whole lanes: each is one instruction on x86.
template <class V, int Size = 1>
MODEGAN_INLINE void transpose(V* rows) {
  constexpr int N = kCount<V>, Q = 16 / sizeof(V{}[0]);
  if constexpr (Size < N) {
    V next[N];
    MODEGAN_UNROLL
    for (int pair = 0; pair < N / 2; ++pair) {
      if constexpr (Size < Q) {
        const int r = pair / (Q / 2) * Q + pair % (Q / 2);
        const V a = rows[r], b = rows[r + Q / 2];
        next[2 * pair] = shuffle(a, b, [](int i) { return i % 2 * N + i / Q * Q + i % Q / 2; });
        next[2 * pair + 1] =
            shuffle(a, b, [](int i) { return i % 2 * N + i / Q * Q + (i % Q + Q) / 2; });
      } else {
        const int r = pair / Size * 2 * Size + pair % Size;
        const V a = rows[r], b = rows[r + Size];
        next[r] = shuffle(a, b, [](int i) { return i & Size ? N + i - Size : i; });
        next[r + Size] = shuffle(a, b, [](int i) { return i & Size ? N + i : i + Size; });
      }
    }
    MODEGAN_UNROLL
    for (int r = 0; r < N; ++r) rows[r] = next[r];
    transpose<V, 2 * Size>(rows);
  }
}

}  // namespace MODEGAN_ISA
}  // namespace modegan::cpu
