/* Hooks for <threads.h>. glibc's types are the pthread ones, but its calls bypass their hooks. */
#include "mutex.h"

ST__DEFINE_LINK_ANCHOR(c11_threads);

static int convert_error(int error)
{
    switch (error) {
    case 0:
        return thrd_success;
    case EBUSY:
        return thrd_busy;
    case ENOMEM:
        return thrd_nomem;
    case ETIMEDOUT:
        return thrd_timedout;
    default:
        return thrd_error;
    }
}

int mtx_lock(mtx_t *mutex)
{
    return convert_error(st__lock_mutex((pthread_mutex_t *)mutex, ST__NO_DEADLINE, ST__CALLER));
}

int mtx_timedlock(mtx_t *mutex, const struct timespec *time)
{
    const struct st__deadline deadline = {CLOCK_REALTIME, time};

    return convert_error(st__lock_mutex((pthread_mutex_t *)mutex, deadline, ST__CALLER));
}

int mtx_trylock(mtx_t *mutex)
{
    return convert_error(pthread_mutex_trylock((pthread_mutex_t *)mutex));
}

int mtx_unlock(mtx_t *mutex)
{
    return convert_error(pthread_mutex_unlock((pthread_mutex_t *)mutex));
}

int cnd_wait(cnd_t *cond, mtx_t *mutex)
{
    return convert_error(pthread_cond_wait((pthread_cond_t *)cond, (pthread_mutex_t *)mutex));
}

int cnd_timedwait(cnd_t *cond, mtx_t *mutex, const struct timespec *time)
{
    return convert_error(
        pthread_cond_timedwait((pthread_cond_t *)cond, (pthread_mutex_t *)mutex, time));
}

int cnd_signal(cnd_t *cond)
{
    return convert_error(pthread_cond_signal((pthread_cond_t *)cond));
}

int cnd_broadcast(cnd_t *cond)
{
    return convert_error(pthread_cond_broadcast((pthread_cond_t *)cond));
}

/*
 * A sanitizer rejects the pthread_join() of a thread whose creation it did not intercept. Linux's
 * ABIs return an int in the register of a pointer, and thrd_join() ignores the upper bits.
 */
int thrd_create(thrd_t *thread, thrd_start_t start, void *arg)
{
    return convert_error(
        pthread_create(thread, nullptr, (void *(*)(void *))(void (*)(void))start, arg));
}

int thrd_join(thrd_t thread, int *exit_code)
{
    void *result;
    const int error = pthread_join(thread, &result);

    if (!error && exit_code)
        *exit_code = (int)(intptr_t)result;
    return convert_error(error);
}
