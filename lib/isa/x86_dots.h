// AVX2 and AVX-512. Without VNNI, dot_i8 sums in 16 bits, which only 4-bit weights fit; 8-bit ones take DOT_I8_SCALED.
#define HAS_DOT_I16 1
#define HAS_DOT_I8 1
#define HAS_MMLA 0
#define HAS_UNSIGNED_WEIGHTS 1

#ifdef KVPASS_AVX512
#define X86(name, ...) _mm512_##name(__VA_ARGS__)
typedef __m512i integers;
#define TABLE(...) ((integers)(bytes){__VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__})
#else
#define X86(name, ...) _mm256_##name(__VA_ARGS__)
typedef __m256i integers;
#define TABLE(...) ((integers)(bytes){__VA_ARGS__, __VA_ARGS__})
#endif

// Left to itself, the compiler reorders a tile's additions and runs out of registers.
INLINE ivec pin_order(ivec total) {
#ifdef __AVX2__
  __asm__ volatile("" : "+v"(total));
#endif
  return total;
}

#ifdef KVPASS_VNNI
#define HAS_DOT_I8_SCALED 0

INLINE ivec dot_i16(ivec total, uvec weights, ivec inputs) {
  return pin_order((ivec)X86(dpwssd_epi32, (integers)total, (integers)weights, (integers)inputs));
}

INLINE ivec dot_i8(ivec total, uvec weights, ivec inputs) {
  return pin_order((ivec)X86(dpbusd_epi32, (integers)total, (integers)weights, (integers)inputs));
}

INLINE ivec total_of_i8(ivec total) { return total; }
#else
#define HAS_DOT_I8_SCALED 1

INLINE ivec dot_i16(ivec total, uvec weights, ivec inputs) {
  return pin_order((ivec)((uvec)total + (uvec)X86(madd_epi16, (integers)weights, (integers)inputs)));
}

INLINE ivec dot_i8(ivec total, uvec weights, ivec inputs) {
  return pin_order((ivec)((u16vec)total + (u16vec)X86(maddubs_epi16, (integers)weights, (integers)inputs)));
}

INLINE ivec total_of_i8(ivec total) { return (ivec)X86(madd_epi16, (integers)total, (integers)(1 - (i16vec){0})); }
#endif

INLINE uvec zip_low(bytes a, bytes b) { return (uvec)X86(unpacklo_epi8, (integers)a, (integers)b); }
INLINE uvec zip_high(bytes a, bytes b) { return (uvec)X86(unpackhi_epi8, (integers)a, (integers)b); }
INLINE bytes high_bytes(bytes nibbles) { return (bytes)X86(shuffle_epi8, TABLE(HIGH_BYTES), (integers)nibbles); }
INLINE bytes fp4_integers(bytes nibbles, const int bias) { return (bytes)X86(shuffle_epi8, TABLE(FP4_INTEGERS(bias)), (integers)nibbles); }
