/*
 * Lists the loaded images, and reads their symbol tables, which unlike dladdr() have static
 * functions.
 */
#include "image.h"

#include <fcntl.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PROGRAM_FILE "/proc/self/exe"

/* The demangler takes about 70 bytes of stack for each character. */
constexpr int MAX_NAME_LENGTH = 300;

/* The C++ runtime's, if the program has one. */
[[gnu::weak]] extern char *cxx_demangle(const char *name, char *buffer, size_t *size,
                                        int *status) __asm__("__cxa_demangle");

/* ---- Files ---- */

/* Returns `size` bytes of the file at `offset`, or nullptr if they are out of bounds. */
static const void *get_file_range(const struct st__image *image, uint64_t offset, uint64_t size)
{
    const bool is_in_bounds = offset <= image->file_size && size <= image->file_size - offset;

    return is_in_bounds ? (const char *)image->file + offset : nullptr;
}

/* Also checks the alignment of a section or symbol table, which a corrupt file may violate. */
static const void *get_file_table(const struct st__image *image, uint64_t offset, uint64_t size)
{
    return offset % alignof(Elf64_Xword) == 0 ? get_file_range(image, offset, size) : nullptr;
}

/* An upgrade may have replaced the file under a running daemon. The notes hold the build id. */
static bool matches_loaded_image(const struct st__image *image)
{
    const size_t size = image->segment_count * sizeof *image->segments;
    const void *const segments = get_file_range(image, image->file->e_phoff, size);

    if (!segments || memcmp(segments, image->segments, size) != 0)
        return false;
    for (unsigned i = 0; i < image->segment_count; i++) {
        const Elf64_Phdr *const segment = &image->segments[i];
        const void *const notes = get_file_range(image, segment->p_offset, segment->p_filesz);

        if (segment->p_type == PT_NOTE &&
            (!notes ||
             memcmp(notes, (const void *)(image->bias + segment->p_vaddr), segment->p_filesz) != 0))
            return false;
    }
    return true;
}

static void unmap_file(struct st__image *image)
{
    if (image->file)
        munmap((void *)image->file, image->file_size);
    image->file = nullptr;
}

static void map_file(struct st__image *image, const char *path)
{
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;

    if (file < 0)
        return;
    if (fstat(file, &status) == 0 && (size_t)status.st_size >= sizeof *image->file) {
        const void *const memory =
            mmap(nullptr, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);

        image->file = memory == MAP_FAILED ? nullptr : memory;
        image->file_size = (size_t)status.st_size;
    }
    close(file);
    if (image->file && !matches_loaded_image(image))
        unmap_file(image);
}

/* Returns the file's section headers, or nullptr. Maps the file on first use. */
static const Elf64_Shdr *get_sections(const struct st__images *images, struct st__image *image)
{
    /* The vDSO has a name but no file. */
    if (!image->is_file_probed && (image->path == images->program || strchr(image->path, '/')))
        map_file(image, image->path == images->program ? PROGRAM_FILE : image->path);
    image->is_file_probed = true;
    return image->file ? get_file_table(image, image->file->e_shoff,
                                        image->file->e_shnum * sizeof(Elf64_Shdr))
                       : nullptr;
}

static const char *get_string(const struct st__image *image, const Elf64_Shdr *sections,
                              size_t table, size_t offset)
{
    if (table >= image->file->e_shnum || offset >= sections[table].sh_size)
        return nullptr;

    const size_t size = sections[table].sh_size;
    const char *const strings = get_file_range(image, sections[table].sh_offset, size);

    return strings && strings[size - 1] == '\0' ? strings + offset : nullptr;
}

/* ---- The snapshot ---- */

/* Static and musl-gcc links have no .eh_frame_hdr, so only the section headers locate .eh_frame. */
static void find_unindexed_table(const struct st__images *images, struct st__image *image)
{
    const Elf64_Shdr *const sections = get_sections(images, image);

    for (size_t i = 0; sections && i < image->file->e_shnum; i++) {
        const char *const name =
            get_string(image, sections, image->file->e_shstrndx, sections[i].sh_name);

        if (name && strcmp(name, ".eh_frame") == 0 && (sections[i].sh_flags & SHF_ALLOC)) {
            image->cfi.table = (const uint8_t *)(image->bias + sections[i].sh_addr);
            image->cfi.table_size = sections[i].sh_size;
        }
    }
}

static int add_image(struct dl_phdr_info *loaded, size_t, void *arg)
{
    struct st__images *const images = arg;
    struct st__image *const image = &images->images[images->count];

    *image = (struct st__image){
        .path = images->count == 0 ? images->program : loaded->dlpi_name,
        .bias = loaded->dlpi_addr,
        .start = UINTPTR_MAX,
        .segments = loaded->dlpi_phdr,
        .segment_count = loaded->dlpi_phnum,
    };
    for (unsigned i = 0; i < image->segment_count; i++) {
        const Elf64_Phdr *const segment = &image->segments[i];
        const uintptr_t start = image->bias + segment->p_vaddr;

        if (segment->p_type == PT_GNU_EH_FRAME)
            image->cfi.index = (const uint8_t *)start;
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X)) {
            image->start = start < image->start ? start : image->start;
            image->end = start + segment->p_memsz;
        }
    }
    if (!image->cfi.index)
        find_unindexed_table(images, image);
    return ++images->count == ST__MAX_IMAGE_COUNT;
}

struct st__images *st__images_open(bool demangle)
{
    struct st__images *const images =
        mmap(nullptr, sizeof *images, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (images == MAP_FAILED)
        return nullptr;
    images->demangle = demangle && cxx_demangle;
    if (readlink(PROGRAM_FILE, images->program, sizeof images->program - 1) < 0)
        snprintf(images->program, sizeof images->program, "program");
    dl_iterate_phdr(add_image, images);
    return images;
}

void st__images_close(struct st__images *images)
{
    if (!images)
        return;
    for (size_t i = 0; i < images->count; i++)
        unmap_file(&images->images[i]);
    munmap(images, sizeof *images);
}

/* ---- Code locations ---- */

static struct st__image *find_image(struct st__images *images, uintptr_t address)
{
    for (size_t i = 0; i < images->count; i++)
        if (address >= images->images[i].start && address < images->images[i].end)
            return &images->images[i];
    return nullptr;
}

/* Many threads share few addresses, so lookups go through a direct-mapped cache. */
static struct st__location *look_up_location(struct st__images *images, uintptr_t address)
{
    const uint64_t hash = address * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    struct st__location *const location = &images->locations[hash % ST__LOCATION_CACHE_COUNT];

    if (location->address != address) {
        const struct st__image *const image = find_image(images, address);

        *location = (struct st__location){.address = address};
        location->has_rules = image && st__cfi_find_rules(&image->cfi, address, &location->rules);
    }
    return location;
}

const struct st__cfi_rules *st__find_unwind_rules(struct st__images *images, uintptr_t address)
{
    const struct st__location *const location = look_up_location(images, address);

    return location->has_rules ? &location->rules : nullptr;
}

/* Among a function's aliases, prefers "read" to "__libc_read" and "read.localalias". */
static bool is_preferred_alias(const char *name, const char *other)
{
    if (!other || strspn(name, "_") != strspn(other, "_"))
        return !other || strspn(name, "_") < strspn(other, "_");
    return strlen(name) < strlen(other);
}

static void search_symbols(const struct st__image *image, const Elf64_Shdr *sections,
                           const Elf64_Shdr *table, struct st__location *location)
{
    const Elf64_Sym *const symbols = get_file_table(image, table->sh_offset, table->sh_size);

    for (size_t i = 0; symbols && i < table->sh_size / sizeof *symbols; i++) {
        const uintptr_t start = image->bias + symbols[i].st_value;

        if (location->address - start >= symbols[i].st_size ||
            ELF64_ST_TYPE(symbols[i].st_info) != STT_FUNC || symbols[i].st_shndx == SHN_UNDEF)
            continue;

        const char *const name = get_string(image, sections, table->sh_link, symbols[i].st_name);

        if (name && is_preferred_alias(name, location->function)) {
            location->function = name;
            location->function_start = start;
        }
    }
}

static const struct st__location *symbolize_location(struct st__images *images, uintptr_t address)
{
    struct st__location *const location = look_up_location(images, address);
    struct st__image *const image = location->is_symbolized ? nullptr : find_image(images, address);
    const Elf64_Shdr *const sections = image ? get_sections(images, image) : nullptr;

    for (size_t i = 0; sections && i < image->file->e_shnum; i++)
        if (sections[i].sh_type == SHT_SYMTAB || sections[i].sh_type == SHT_DYNSYM)
            search_symbols(image, sections, &sections[i], location);
    location->is_symbolized = true;
    return location;
}

const char *st__find_symbol(struct st__images *images, uintptr_t address)
{
    return symbolize_location(images, address)->function;
}

void st__format_function_name(struct st__images *images, uintptr_t address,
                              char text[ST__LOCATION_TEXT_SIZE])
{
    const char *const name = st__find_symbol(images, address);
    const bool is_mangled = name && strncmp(name, "_Z", 2) == 0 && strlen(name) <= MAX_NAME_LENGTH;
    char *const demangled =
        is_mangled && images->demangle ? cxx_demangle(name, nullptr, nullptr, nullptr) : nullptr;

    if (name)
        snprintf(text, ST__LOCATION_TEXT_SIZE, "%.*s", MAX_NAME_LENGTH,
                 demangled ? demangled : name);
    else
        snprintf(text, ST__LOCATION_TEXT_SIZE, "0x%" PRIxPTR, address);
    free(demangled);
}

void st__format_location(struct st__images *images, uintptr_t address,
                         char text[ST__LOCATION_TEXT_SIZE])
{
    const struct st__image *const image = find_image(images, address);
    const struct st__location *const location = symbolize_location(images, address);
    size_t length;

    st__format_function_name(images, address, text);
    length = strlen(text);
    if (location->function)
        length += (size_t)snprintf(text + length, ST__LOCATION_TEXT_SIZE - length, "+0x%" PRIxPTR,
                                   address - location->function_start);
    if (image)
        snprintf(text + length, ST__LOCATION_TEXT_SIZE - length, " (%s+0x%" PRIxPTR ")",
                 image->path, address - image->bias);
}
