/* Intrinsics, compiled for TARGET whatever the compiler's flags. Tests emulate them on other CPUs with SIMDe. */
#ifdef EMULATE_X86
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#ifndef _mm512_cvtepu8_epi16 /* older SIMDe lacks it */
#define _mm512_cvtepu8_epi16(bytes) _mm512_and_si512(_mm512_cvtepi8_epi16(bytes), _mm512_set1_epi16(0xFF))
#endif
#define INLINE static inline
#define OUTLINE static
#else
#include <immintrin.h>
#define INLINE static inline __attribute__((always_inline, target(TARGET)))
#define OUTLINE static __attribute__((noinline, target(TARGET)))
#endif

INLINE __m128i load_group(const uint8_t *at) { return _mm_loadu_si128((const __m128i *)at); }
INLINE void store_group(uint8_t *at, __m128i group) { _mm_storeu_si128((__m128i *)at, group); }
