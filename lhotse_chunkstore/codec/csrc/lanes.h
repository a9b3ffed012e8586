/* Vectors of LANES 32-bit values. Arithmetic, logic and comparison are the compiler's vector
 * operators. A kernel defines the operations declared here with its processor's instructions. */

typedef uint32_t vint __attribute__((vector_size(4 * LANES)));
typedef int32_t vsigned __attribute__((vector_size(4 * LANES)));
typedef float vfloat __attribute__((vector_size(4 * LANES)));

/* A count of 32 gives 0. Larger ones occur only in lanes that are thrown away, and may give anything. */
INLINE vint shift_left(vint x, vint count);
INLINE vint shift_right(vint x, vint count);
/* The low word of (high, low) >> count, for counts below 32. */
INLINE vint funnel(vint low, vint high, vint count);
/* Picks a, b, c or d by the low two bits of `index`. */
INLINE vint lookup(vint index, uint32_t a, uint32_t b, uint32_t c, uint32_t d);
INLINE vint minimum(vint a, vint b);
INLINE vint maximum(vint a, vint b);
INLINE vint signed_maximum(vint a, vint b);
/* Exact for values below 2^24. */
INLINE vint bit_length(vint x);
/* Whether no lane has any of `bits` set. */
INLINE bool none(vint x, uint32_t bits);
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c);
/* Loads 8 bytes at each lane's offset. */
INLINE void load_words(const uint8_t *bytes, vint offsets, vint *low, vint *high);
/* rows[lane * stride + k] = four[k][lane] */
INLINE void store_transposed(float *rows, size_t stride, const vfloat *four);
/* four[k][lane] = rows[lane][at + k] */
INLINE void load_transposed(const float *const *rows, size_t at, vfloat *four);

INLINE vint splat(uint32_t x) { return (vint){0} + x; }
INLINE vint blend(vint mask, vint yes, vint no) { return (mask & yes) | (~mask & no); }
INLINE vfloat to_float(vint x) { return __builtin_convertvector((vsigned)x, vfloat); }

/* Aligned by hand, because aligned_alloc fragments glibc's heap. Free `*memory`. */
INLINE void *allocate_vectors(size_t count, void **memory) {
    uint8_t *bytes = *memory = malloc(count * sizeof(vint) + 64);
    return bytes ? bytes + (-(uintptr_t)bytes & 63) : NULL;
}
