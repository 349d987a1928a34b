/* A set of Enhanced RTMP track IDs, as a bitmap. */
#ifndef TRACK_SET_H
#define TRACK_SET_H

#include <stdint.h>

constexpr int TRACK_ID_COUNT = 256;
constexpr int TRACK_SET_WORD_COUNT = TRACK_ID_COUNT / 64;

struct track_set {
    uint64_t words[TRACK_SET_WORD_COUNT];
};

static inline void track_set_add(struct track_set *set, uint8_t track_id)
{
    set->words[track_id / 64] |= UINT64_C(1) << track_id % 64;
}

static inline void track_set_add_all(struct track_set *set, const struct track_set *other)
{
    for (int i = 0; i < TRACK_SET_WORD_COUNT; i++)
        set->words[i] |= other->words[i];
}

static inline void track_set_remove_all(struct track_set *set, const struct track_set *other)
{
    for (int i = 0; i < TRACK_SET_WORD_COUNT; i++)
        set->words[i] &= ~other->words[i];
}

static inline bool track_set_intersects(const struct track_set *set, const struct track_set *other)
{
    for (int i = 0; i < TRACK_SET_WORD_COUNT; i++)
        if (set->words[i] & other->words[i])
            return true;
    return false;
}

static inline bool track_set_is_empty(const struct track_set *set)
{
    return !track_set_intersects(set, set);
}

#endif
