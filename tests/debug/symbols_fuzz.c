/*
 * Fuzzes the ELF symbol reader, since a library's file on disk may be corrupt. Unwind tables are
 * trusted, as they were loaded with the code.
 */
#include "../fuzz/fuzz.h"
#include "core/debug/image.h"

enum { ADDRESS_COUNT = 4 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct st__images images = {.count = 1};
    char text[ST__LOCATION_TEXT_SIZE];

    if (size < sizeof(Elf64_Ehdr))
        return 0;
    images.images[0] = (struct st__image){.path = "library",
                                          .end = UINTPTR_MAX,
                                          .is_file_probed = true,
                                          .file = (const Elf64_Ehdr *)data,
                                          .file_size = size};
    memset(images.locations, 0, sizeof images.locations);
    for (uintptr_t address = 1; address <= ADDRESS_COUNT; address++) {
        const uint8_t *const name = (const uint8_t *)st__find_symbol(&images, address);

        CHECK(!name || (name >= data && name + strlen((const char *)name) < data + size));
        st__format_location(&images, address, text);
        CHECK(strstr(text, " (library+0x"));
    }
    return 0;
}
