// Any CPU: no integer products.
#define HAS_DOT_I16 0
#define HAS_DOT_I8_SCALED 0
#define HAS_DOT_I8 0
#define HAS_MMLA 0
#define HAS_UNSIGNED_WEIGHTS 0

INLINE uvec zip_low(bytes a, bytes b) { return (uvec)__builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23); }

INLINE uvec zip_high(bytes a, bytes b) {
  return (uvec)__builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

INLINE bytes high_bytes(bytes nibbles) {
  bytes magnitudes = nibbles & 7;
  return ((magnitudes + BF12_HIGH_BASE) & (bytes)(magnitudes != 0)) | (bytes)((uvec)(nibbles & 8) << 4);
}

// The steps between magnitudes double after codes 4 and 6.
INLINE bytes fp4_integers(bytes nibbles, const int bias) {
  bytes codes = nibbles & 7, is_negative = (bytes)(codes != nibbles);
  bytes magnitudes = codes + ((codes - 4) & (bytes)(codes > 4)) + (2 & (bytes)(codes == 7));
  return (magnitudes ^ is_negative) - is_negative + (uint8_t)bias;
}
