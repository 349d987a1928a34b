/* The interface of the mock resolver. */
#ifndef MOCK_RESOLVER_H
#define MOCK_RESOLVER_H

/* The size of each host's one alias. It exceeds INITIAL_HOST_BUFFER_SIZE in hook/lookup.c. */
enum { ALIAS_SIZE = 3000 };

/* Makes each later lookup block in a read of one byte from `fd` before it returns. */
void set_resolver_release_fd(int fd);

#endif
