/* Thread-specific data: keys belong to the process, and values to a thread. */
#include "core/vp.h"

#include <stdatomic.h>
#include <stdlib.h>

constexpr int KEY_LIMIT = 16; /* as in State Threads */

/* A destructor may set a value again. POSIX also stops after four rounds. */
constexpr int DESTRUCTOR_ROUND_COUNT = 4;

/* Allocated when a thread first sets a value. */
struct st__key_values {
    void *values[KEY_LIMIT];
    bool is_in_destructor[KEY_LIMIT]; /* which must not be called twice for the value */
};

static atomic_int key_count;
static void (*destructors[KEY_LIMIT])(void *);

int st_key_create(int *keyp, void (*destructor)(void *value))
{
    int key = key_count;

    if (!keyp)
        return st__fail(EINVAL);
    do {
        if (key == KEY_LIMIT)
            return st__fail(EAGAIN);
    } while (!atomic_compare_exchange_weak(&key_count, &key, key + 1));
    destructors[key] = destructor;
    *keyp = key;
    return 0;
}

int st_key_getlimit(void)
{
    return KEY_LIMIT;
}

/*
 * Destroys the old value of `key`, which st_thread_getspecific() still returns meanwhile, and
 * stores `value`. Fails with EINVAL if the destructor parked and `thread` exited in that time.
 */
static int replace_value(st_thread_t thread, int key, void *value)
{
    struct st__key_values *const key_values = thread->key_values;
    void *const old_value = key_values->values[key];
    const uint64_t id = thread->id;

    if (old_value && old_value != value && destructors[key] && !key_values->is_in_destructor[key]) {
        key_values->is_in_destructor[key] = true;
        destructors[key](old_value);
        if (thread->id != id || thread->key_values != key_values)
            return st__fail(EINVAL);
        key_values->is_in_destructor[key] = false;
        if (key_values->values[key] != old_value && key_values->values[key] && !value)
            return 0; /* the destructor set a new value, which the next round destroys */
    }
    if (value != old_value)
        key_values->is_in_destructor[key] =
            false; /* still set if the destructor threw a C++ exception */
    key_values->values[key] = value;
    return 0;
}

int st_thread_setspecific2(st_thread_t thread, int key, void *value)
{
    if (!thread || key < 0 || key >= atomic_load_explicit(&key_count, memory_order_relaxed))
        return st__fail(EINVAL);
    if (!st__is_alive(thread))
        return st__fail(EINVAL);
    if (thread->vp != st__vp)
        return st__fail(EPERM);
    if (!thread->key_values && !(thread->key_values = calloc(1, sizeof *thread->key_values)))
        return -1;
    return replace_value(thread, key, value);
}

int st_thread_setspecific(int key, void *value)
{
    return st__vp ? st_thread_setspecific2(st__vp->current, key, value) : st__fail(EPERM);
}

void *st_thread_getspecific(int key)
{
    const struct st__key_values *const key_values = st__vp ? st__vp->current->key_values : nullptr;

    return key_values && key >= 0 && key < KEY_LIMIT ? key_values->values[key] : nullptr;
}

void st__key_values_destroy(st_thread_t thread)
{
    bool has_values = true;

    for (int round = 0; has_values && round < DESTRUCTOR_ROUND_COUNT; round++) {
        has_values = false;
        for (int key = 0; key < KEY_LIMIT; key++) {
            if (thread->key_values->values[key]) {
                replace_value(thread, key, nullptr);
                has_values = true;
            }
        }
    }
    free(thread->key_values);
    thread->key_values = nullptr;
}
