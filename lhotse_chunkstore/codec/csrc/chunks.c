/* The checksums of a run. chunks.h has the contracts of the lcs_ functions. */
#include "chunks.h"

/* CRC32C starts from all ones, and inverts its state at the end. */
#define CRC_START (~0u)

uint32_t lcs_crc32c(const lcs_kernel *kernel, const uint8_t *bytes, size_t size) {
    /* The first chain does the work, and the others are empty. */
    uint32_t states[CRC_CHAINS] = {CRC_START};
    const uint8_t *inputs[CRC_CHAINS] = {bytes};
    size_t sizes[CRC_CHAINS] = {size};
    kernel->crc(states, inputs, sizes);
    return ~states[0];
}

/* Is lcs_check if `writable` is NULL, and otherwise lcs_seal with that as its `data`. */
static lcs_status visit_checksums(const lcs_kernel *kernel, const lcs_run *run, uint8_t *writable,
                                  size_t *bad_position) {
    for (size_t position = 0; position < run->count; position++) {
        uint64_t end = index_entry(run, position + 1);
        if (end < index_entry(run, position) + CHUNK_OVERHEAD || end - index_entry(run, 0) > run->size) {
            *bad_position = position;
            return LCS_BAD_INDEX;
        }
    }
    for (size_t base = 0; base < run->count; base += CRC_CHAINS) {
        size_t count = MIN(CRC_CHAINS, run->count - base);
        size_t sizes[CRC_CHAINS];
        const uint8_t *inputs[CRC_CHAINS];
        uint32_t states[CRC_CHAINS];

        /* A checksum covers the tag and the chunk's number first. */
        struct {
            uint64_t tag, number;
        } seeds[CRC_CHAINS];
        for (size_t k = 0; k < CRC_CHAINS; k++) {
            seeds[k].tag = run->tag;
            seeds[k].number = run->first + base + k;
            states[k] = CRC_START;
            inputs[k] = (const uint8_t *)&seeds[k];
            sizes[k] = sizeof seeds[k];
        }
        kernel->crc(states, inputs, sizes);

        /* Then the method and the payload. The chains advance together only while all have bytes, so a spare one
         * repeats the last chunk. A lone chunk has nothing to gain from that. */
        for (size_t k = 0; k < CRC_CHAINS; k++) {
            size_t position = base + MIN(k, count - 1);
            inputs[k] = run->data + chunk_start(run, position);
            sizes[k] = checksum_start(run, position) - chunk_start(run, position);
            if (count == 1 && k > 0) sizes[k] = 0;
        }
        kernel->crc(states, inputs, sizes);

        for (size_t k = 0; k < count; k++) {
            uint32_t checksum = ~states[k];
            size_t offset = checksum_start(run, base + k);
            if (writable) {
                memcpy(writable + offset, &checksum, CHECKSUM_SIZE);
            } else if (memcmp(run->data + offset, &checksum, CHECKSUM_SIZE) != 0) {
                *bad_position = base + k;
                return LCS_BAD_CHECKSUM;
            }
        }
    }
    return LCS_OK;
}

lcs_status lcs_check(const lcs_kernel *kernel, const lcs_run *run, size_t *bad_position) {
    return visit_checksums(kernel, run, NULL, bad_position);
}

lcs_status lcs_seal(const lcs_kernel *kernel, const lcs_run *run, uint8_t *data, size_t *bad_position) {
    return visit_checksums(kernel, run, data, bad_position);
}
