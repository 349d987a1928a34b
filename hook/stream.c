/*
 * Hooks for stdio. glibc's calls to read() and write() are internal and cannot be interposed, but
 * every FILE makes them through a jump table. glibc rejects tables other than its own, so this
 * replaces entries of those: the table of ordinary streams, and that of popen().
 */
#include "stream.h"

#include "child.h"
#include "stream_lock.h"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <sys/mman.h>

ST__DEFINE_LINK_ANCHOR(stream);

/* The start of glibc's struct _IO_jump_t, whose layout is part of its ABI. */
struct jump_table {
    void *reserved[2], *finish;
    int (*overflow)(FILE *stream, int byte);
    int (*underflow)(FILE *stream);
    void *uflow, *pbackfail;
    size_t (*xsputn)(FILE *stream, const void *bytes, size_t size);
    size_t (*xsgetn)(FILE *stream, void *buffer, size_t size);
    void *seekoff, *seekpos, *setbuf;
    int (*sync)(FILE *stream);
    void *doallocate;
    ssize_t (*read)(FILE *stream, void *buffer, ssize_t size);
    ssize_t (*write)(FILE *stream, const void *bytes, ssize_t size);
};

/* The start of what a FILE pointer points to. */
struct libc_stream {
    FILE file; /* NOLINT(misc-non-copyable-objects): only accessed through pointers */
    struct jump_table *table;
    pid_t child; /* only in a stream of popen() */
};

/* The original entries of the table of ordinary streams. */
static struct jump_table libc_table;

/* nullptr until the first popen(). */
static struct jump_table *_Atomic popen_table;

/* ---- System calls ---- */

/* A stream without a lock is a temporary one, and its caller may hold a lock internal to libc. */
static bool may_park(const FILE *stream)
{
    return st__is_hooked() && stream->_lock;
}

static ssize_t read_fd(FILE *stream, void *buffer, size_t size)
{
    return read(stream->_fileno, buffer, size);
}

/* Returns the number of bytes written, which is less than `size` only with errno set. */
static size_t write_fully(int fd, const char *bytes, size_t size, bool is_cancellable)
{
    size_t done_size = 0;

    ST__PRESERVE_ERRNO {
        while (done_size < size) {
            const ssize_t written_size = write(fd, bytes + done_size, size - done_size);

            if (written_size >= 0)
                done_size += (size_t)written_size;
            else if (errno != ECANCELED || is_cancellable)
                return done_size;
        }
    }
    return done_size;
}

/* After an error libc discards the buffer, which in stdout and stderr has other threads' output. */
static ssize_t write_fd(FILE *stream, void *bytes, size_t size)
{
    return (ssize_t)write_fully(stream->_fileno, bytes, size, stream != stdout && stream != stderr);
}

static ssize_t read_stream(FILE *stream, void *buffer, ssize_t size)
{
    if (!may_park(stream))
        return libc_table.read(stream, buffer, size);
    return st__transfer_with_claim(read_fd, stream, buffer, (size_t)size);
}

static ssize_t write_stream(FILE *stream, const void *bytes, ssize_t size)
{
    if (!may_park(stream))
        return libc_table.write(stream, bytes, size);

    const ssize_t written_size =
        st__transfer_with_claim(write_fd, stream, (void *)bytes, (size_t)size);

    if (written_size < size)
        stream->_flags |= _IO_ERR_SEEN;
    if (stream->_offset >= 0)
        stream->_offset += written_size;
    return written_size;
}

/* ---- Buffer operations ---- */

/*
 * Each waits for other threads' claims first. A caller that can neither park nor use the buffer,
 * such as a signal handler, writes directly to the descriptor, and its reads fail.
 */

static int overflow_stream(FILE *stream, int byte)
{
    if (st__wait_for_stream(stream))
        return libc_table.overflow(stream, byte);
    if (byte == EOF)
        return 0;
    return libc_table.write(stream, &(char){(char)byte}, 1) == 1 ? (unsigned char)byte : EOF;
}

static size_t put_bytes(FILE *stream, const void *bytes, size_t size)
{
    if (st__wait_for_stream(stream))
        return libc_table.xsputn(stream, bytes, size);
    return (size_t)libc_table.write(stream, bytes, (ssize_t)size);
}

static int fail_read(FILE *stream)
{
    stream->_flags |= _IO_ERR_SEEN;
    errno = EDEADLK;
    return EOF;
}

/* It needs a claim of its own, because it may park in a flush of stdout before it reads. */
static int underflow_stream(FILE *stream)
{
    struct st__stream_claim claim;

    if (!st__wait_for_stream(stream))
        return fail_read(stream);
    if (!may_park(stream))
        return libc_table.underflow(stream);
    st__claim_stream(&claim, stream);

    const int result = libc_table.underflow(stream);

    st__release_stream(&claim);
    return result;
}

static size_t get_bytes(FILE *stream, void *buffer, size_t size)
{
    if (st__wait_for_stream(stream))
        return libc_table.xsgetn(stream, buffer, size);
    fail_read(stream);
    return 0;
}

/* exit() syncs every stream, and must not wait for a thread that is parked in a read. */
static int sync_stream(FILE *stream)
{
    if (__fpending(stream) > 0 && !st__wait_for_stream(stream))
        return 0;
    return libc_table.sync(stream);
}

/* ---- Installing ---- */

static uintptr_t round_down_to_page(uintptr_t address)
{
    return address & -(uintptr_t)getpagesize();
}

/* A callback of dl_iterate_phdr(). Returns 1 if the loader made `address` read-only. */
static int find_relro_segment(struct dl_phdr_info *object, size_t, void *address)
{
    for (size_t i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *const segment = &object->dlpi_phdr[i];
        const uintptr_t start = object->dlpi_addr + segment->p_vaddr;

        if (segment->p_type == PT_GNU_RELRO && (uintptr_t)address >= start &&
            (uintptr_t)address < round_down_to_page(start + segment->p_memsz))
            return 1;
    }
    return 0;
}

static void replace_entries(struct jump_table *table)
{
    const bool is_read_only = dl_iterate_phdr(find_relro_segment, table);
    char *const page = (char *)round_down_to_page((uintptr_t)table);
    const size_t size = (size_t)((char *)(table + 1) - page);

    if (is_read_only && mprotect(page, size, PROT_READ | PROT_WRITE) < 0)
        return;
    table->overflow = overflow_stream;
    table->underflow = underflow_stream;
    table->xsputn = put_bytes;
    if (table->xsgetn == libc_table.xsgetn) /* popen()'s calls `underflow` instead of `read` */
        table->xsgetn = get_bytes;
    table->sync = sync_stream;
    table->read = read_stream;
    table->write = write_stream;
    if (is_read_only)
        mprotect(page, size, PROT_READ);
}

/* Patches the tables that are known. `enable` is false if hooks may never have been enabled. */
static void patch_tables(bool enable)
{
    static atomic_flag lock = ATOMIC_FLAG_INIT;
    struct jump_table *const file_table = dlsym(RTLD_DEFAULT, "_IO_file_jumps");

    while (atomic_flag_test_and_set(&lock))
        sched_yield();
    if (enable && !libc_table.read) {
        libc_table = *file_table;
        atomic_thread_fence(memory_order_release);
        replace_entries(file_table);
    }
    if (libc_table.read && popen_table && popen_table->read != read_stream)
        replace_entries(popen_table);
    atomic_flag_clear(&lock);
}

void st__install_stream_hooks(void)
{
    patch_tables(true);
}

/* ---- popen() and pclose() ---- */

FILE *popen(const char *command, const char *mode)
{
    FILE *const stream = NEXT(popen)(command, mode);

    if (stream && !popen_table) {
        popen_table = ((struct libc_stream *)stream)->table;
        ST__PRESERVE_ERRNO
            patch_tables(false);
    }
    return stream;
}

int st__close_stream(int (*close_stream)(FILE *stream), FILE *stream)
{
    struct libc_stream *const libc_stream = (struct libc_stream *)stream;

    if (!st__is_hooked() || libc_stream->table != popen_table)
        return close_stream(stream);

    const int flush_result = __fpending(stream) > 0 ? fflush(stream) : 0;
    const pid_t child = libc_stream->child;

    /* No process is its own child, so libc's waitpid() fails instead of blocking. */
    libc_stream->child = getpid();
    ST__PRESERVE_ERRNO
        close_stream(stream);

    const int status = st__reap_child(child);

    return status != 0 ? status : flush_result;
}

/* ---- dprintf(), which uses no FILE that may park ---- */

int __vdprintf_chk(int fd, int flag, const char *format, va_list arguments)
{
    char *text;

    if (!st__is_hooked())
        return NEXT(__vdprintf_chk)(fd, flag, format, arguments);

    const int length = __vasprintf_chk(&text, flag, format, arguments);

    if (length < 0)
        return -1;

    const size_t written_size = write_fully(fd, text, (size_t)length, true);

    free(text);
    return written_size == (size_t)length ? length : -1;
}

int __dprintf_chk(int fd, int flag, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);

    const int result = __vdprintf_chk(fd, flag, format, arguments);

    va_end(arguments);
    return result;
}

int vdprintf(int fd, const char *format, va_list arguments)
{
    return __vdprintf_chk(fd, 0, format, arguments);
}

[[gnu::weak]] int dprintf(int fd, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);

    const int result = vdprintf(fd, format, arguments);

    va_end(arguments);
    return result;
}
