/* Formats thread labels, and writes reports. */
#include "report_output.h"

#include "core/libc.h"

#include <inttypes.h>
#include <stdio.h>

void st__format_thread_label(const struct _st_thread *thread, char text[ST__LABEL_SIZE])
{
    const struct st__debug_info *const info = st__get_debug_info(thread);
    const volatile char *const name = info->name; /* the thread may be renaming itself */
    int length = snprintf(text, ST__LABEL_SIZE, "thread %" PRIu64, thread->id);

    if (info->named_thread_id != thread->id || !name[0])
        return;
    text[length++] = ' ';
    text[length++] = '"';
    /* A name may come from the network, so escape whatever could forge a log line. */
    for (int i = 0; i < ST__NAME_SIZE && name[i]; i++) {
        const unsigned char byte = (unsigned char)name[i];

        if (byte < ' ' || byte == 0x7f || byte == '"' || byte == '\\')
            length += snprintf(text + length, 5, "\\x%02x", byte);
        else
            text[length++] = (char)byte;
    }
    text[length++] = '"';
    text[length] = '\0';
}

static int wait_until_writable(int osfd)
{
    struct pollfd pd = {osfd, POLLOUT, 0};

    if (st__vp && st__vp->current != st__vp->idle)
        return st_poll(&pd, 1, ST_UTIME_NO_TIMEOUT);
    return st__libc.poll(&pd, 1, -1) < 0 && errno != EINTR ? -1 : 0;
}

int st__write_report(int osfd, const char *text, size_t size)
{
    while (size > 0) {
        const ssize_t written = st__libc.write(osfd, text, size);

        if (written >= 0) {
            text += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN ? wait_until_writable(osfd) < 0 : errno != EINTR) {
            return -1;
        }
    }
    return 0;
}
