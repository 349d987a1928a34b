/* Fuzzes the TLS record scanner against a reference parser that sees the input unsplit. */
#include "../../tls/record_scanner.h"
#include "../fuzz/fuzz.h"

/* Returns the end of the record at `offset`. It exceeds `size` if the record is incomplete. */
static size_t get_record_end(const uint8_t *data, size_t size, size_t offset)
{
    const size_t body_offset = offset + SSL3_RT_HEADER_LENGTH;

    if (body_offset > size)
        return SIZE_MAX;
    return body_offset + 256 * (size_t)data[body_offset - 2] + data[body_offset - 1];
}

/* The first byte seeds each call's size and max_count. The rest is the record stream. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;

    struct st__tls_record_scanner scanner = {};
    uint64_t seed = 1 + data[0];
    size_t record_start = 1;

    for (size_t offset = 1; offset < size;) {
        const size_t random_size = get_random_below(&seed, 2 << get_random_below(&seed, 17));
        const size_t end = random_size < size - offset ? offset + random_size : size;
        const int max_count = 1 + (int)get_random_below(&seed, 4);
        int expected_count = 0, record_count;

        while (expected_count < max_count && get_record_end(data, size, record_start) <= end) {
            record_start = get_record_end(data, size, record_start);
            expected_count++;
        }
        offset += st__tls_scan_records(&scanner, (const char *)data + offset, end - offset,
                                       max_count, &record_count);
        CHECK_EQ(record_count, expected_count);
        CHECK_EQ(offset, expected_count == max_count ? record_start : end);
        CHECK_EQ(scanner.header_size == 0 && scanner.body_size == 0, offset == record_start);
    }
    return 0;
}
