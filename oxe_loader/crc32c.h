/* The CPU's instruction for CRC-32C. Where there is none, CRC_AVAILABLE is not defined. */
#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_AVAILABLE __builtin_cpu_supports("sse4.2")
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32) && !defined(__AARCH64EB__)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_AVAILABLE 1
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#endif
