/* Vectors of LANES 32-bit values. Arithmetic, logic and comparison are the compiler's vector operators. A comparison
 * gives a *mask*: all ones, which is -1, in the lanes where it holds, and 0 in the others.
 *
 * A kernel defines the operations declared here with its processor's instructions, under the contracts stated here.
 * Here and in lilcom_lanes.h, a pointer to a vector is aligned to the vector's size. */

typedef uint32_t vint __attribute__((vector_size(sizeof(uint32_t) * LANES)));
typedef int32_t vsigned __attribute__((vector_size(sizeof(int32_t) * LANES)));
typedef float vfloat __attribute__((vector_size(sizeof(float) * LANES)));

#define LANE_BITS 32
#define ALL_ONES (~0u)
#define ITEMS_PER_LINE (CACHE_LINE / (int)sizeof(uint32_t)) /* floats or 32-bit integers */

/* These work lane by lane, and touch no memory. */

/* Both fill with zeros. A count of 32 gives 0. Larger ones occur only in lanes that are thrown away, and may give
 * anything. */
INLINE vint shift_left(vint x, vint count);
INLINE vint shift_right(vint x, vint count);
/* The low 32 bits of the 64 in `high` and `low`, after a right shift by a count below 32. */
INLINE vint funnel(vint low, vint high, vint count);
/* Picks a, b, c or d by the low two bits of `index`. */
INLINE vint lookup(vint index, uint32_t a, uint32_t b, uint32_t c, uint32_t d);
/* These two compare as unsigned. */
INLINE vint minimum(vint a, vint b);
INLINE vint maximum(vint a, vint b);
/* This one compares as signed. */
INLINE vint signed_maximum(vint a, vint b);
/* The bits up to the highest one that is set; 0 for 0. Exact for values below 2^24, which float32 holds exactly. */
INLINE vint bit_length(vint x);
/* Whether no lane has any of `bits` set. */
INLINE bool none(vint x, uint32_t bits);
/* a * b + c, rounded once. */
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c);

/* These move data between the lanes and memory. The transposes take four vectors at a time, because four values fill
 * 128 bits, the narrowest vector. That is why the algorithms work in fours. */

/* Reads exactly WORD_SIZE bytes at each bytes + offsets[lane]. Writes their halves to that lane of *low and *high. */
INLINE void load_words(const uint8_t *bytes, vint offsets, vint *low, vint *high);
/* Reads 4 vectors, and writes out[lane * stride + k] = four[k][lane]. So `out` holds (LANES - 1) * stride + 4 floats,
 * and `stride` is at least 4. */
INLINE void store_transposed(float *out, size_t stride, const vfloat *four);
/* Writes 4 vectors: four[k][lane] = sources[lane][offset + k]. So `sources` has LANES pointers, each to at least
 * offset + 4 floats. They may be equal. */
INLINE void load_transposed(const float *const *sources, size_t offset, vfloat *four);

/* x in every lane. */
INLINE vint splat(uint32_t x) { return (vint){0} + x; }
/* `yes` where the mask is set, and `no` elsewhere. */
INLINE vint blend(vint mask, vint yes, vint no) { return (mask & yes) | (~mask & no); }
/* Converts signed integers. A cast between vector types would keep the bits instead. */
INLINE vfloat to_float(vint x) { return __builtin_convertvector((vsigned)x, vfloat); }
