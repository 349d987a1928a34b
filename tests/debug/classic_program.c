/* Uses only the original State Threads calls: `classic_program overflow|stall`. */
#include "borrowed_stack.h"

#include <st.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile bool should_recurse = true;

KEEP_FRAME static void *recurse(void *arg)
{
    if (should_recurse)
        recurse(arg);
    PREVENT_TAIL_CALL;
    return nullptr;
}

KEEP_FRAME static void *read_until_eof(void *)
{
    while (read(STDIN_FILENO, &(char){}, 1) > 0)
        continue;
    return nullptr;
}

static int run_thread(void *(*start)(void *arg))
{
    return st_thread_join(st_thread_create(start, nullptr, 1, 0), nullptr);
}

int main(int argc, char **argv)
{
    int status;

    if (argc != 2 || st_init() < 0)
        return EXIT_FAILURE;
    if (strcmp(argv[1], "overflow") == 0)
        return run_thread(recurse);
    if (fork() == 0)
        return run_thread(read_until_eof);
    return wait(&status) < 0 || status != 0;
}
