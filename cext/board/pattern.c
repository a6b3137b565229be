/* Globs over UTF-8 keys, with the meaning of Python's fnmatchcase, and the channels they hear. */
#include "internal.h"

struct text {
    const uint8_t *at, *end;
};

/* One character, as its bytes side by side: UTF-8 sorts as its code points do. */
static uint32_t take(struct text *text) {
    uint32_t character = *text->at++;
    while (text->at < text->end && (*text->at & 0xc0) == 0x80)
        character = character << 8 | *text->at++;
    return character;
}

/* Takes one of `?`, `[...]` or a plain character from the pattern. An unclosed `[` is plain. */
static bool take_match(struct text *pattern, uint32_t character) {
    uint32_t wanted = take(pattern);
    if (wanted != '[')
        return wanted == '?' || wanted == character;
    bool negated = pattern->at < pattern->end && *pattern->at == '!';
    struct text set = {pattern->at + negated, NULL};
    if (pattern->end - set.at > 1)
        set.end = memchr(set.at + 1, ']', (size_t)(pattern->end - set.at - 1));
    if (!set.end)
        return character == '[';
    pattern->at = set.end + 1;
    while (set.at < set.end) {
        uint32_t low = take(&set), high = low;
        if (set.end - set.at > 1 && *set.at == '-') {
            set.at++;
            high = take(&set);
        }
        if (low <= character && character <= high)
            return !negated;
    }
    return negated;
}

static struct text text_of(struct key key) {
    return (struct text){(const uint8_t *)key.text, (const uint8_t *)key.text + key.length};
}

static inline uint64_t has_byte(uint64_t word, uint8_t byte) {
    const uint64_t ones = UINT64_MAX / 255, others = word ^ ones * byte;
    return (others - ones) & ~others & ones << 7;
}

/* Passes over the ASCII that both begin with, as far as that can match only itself. */
static inline void skip_common(struct text *pattern, struct text *key) {
    for (uint64_t word; pattern->end - pattern->at >= 8 && key->end - key->at >= 8;) {
        memcpy(&word, pattern->at, 8);
        if (memcmp(&word, key->at, 8) != 0 || word & UINT64_MAX / 255 << 7 ||
            has_byte(word, '*') | has_byte(word, '['))
            break;
        pattern->at += 8;
        key->at += 8;
    }
    for (; pattern->at < pattern->end && key->at < key->end; pattern->at++, key->at++)
        if (*pattern->at != *key->at || *key->at >= 0x80 || *key->at == '*' || *key->at == '[')
            break;
}

/* A pattern also matches the key that is spelled as it is, so that "a[0]" can be watched. */
bool pattern_matches(struct key glob, struct key key) {
    if (glob.length == key.length && memcmp(glob.text, key.text, key.length) == 0)
        return true;
    struct text pattern = text_of(glob), rest = text_of(key), after_star = {0}, star_took = {0};
    skip_common(&pattern, &rest);
    while (rest.at < rest.end) {
        if (pattern.at < pattern.end && *pattern.at == '*') {
            if (++pattern.at == pattern.end)
                return true;
            after_star = pattern;
            star_took = rest;
        } else if (pattern.at == pattern.end || !take_match(&pattern, take(&rest))) {
            if (!after_star.at)
                return false;
            take(&star_took);
            pattern = after_star;
            rest = star_took;
        }
    }
    while (pattern.at < pattern.end && *pattern.at == '*')
        pattern.at++;
    return pattern.at == pattern.end;
}

static uint32_t literal_length(struct key pattern) {
    uint32_t length = 0;
    while (length < pattern.length && !memchr("*?[", pattern.text[length], 3))
        length++;
    return length;
}

bool pattern_is_exact(struct key pattern) {
    return literal_length(pattern) == pattern.length;
}

/* The last channel is the whole key's. Before it come the empty prefix and the dotted ones, of
 * which the longest is repeated to fill up. */
void channels_of_key(struct key key, uint16_t channels[KEY_CHANNELS]) {
    uint32_t hash = 2166136261u, prefixes = 1; /* FNV-1a */
    channels[0] = 0;
    for (uint32_t i = 0; i < key.length; i++) {
        hash = (hash ^ (uint8_t)key.text[i]) * 16777619u;
        if (key.text[i] == '.' && prefixes < KEY_CHANNELS - 1)
            channels[prefixes++] = (hash ^ hash >> 16) % CHANGE_CHANNELS;
    }
    for (; prefixes < KEY_CHANNELS - 1; prefixes++)
        channels[prefixes] = channels[prefixes - 1];
    channels[KEY_CHANNELS - 1] = (hash ^ hash >> 16) % CHANGE_CHANNELS;
}

uint16_t key_channel(struct key key) {
    uint16_t channels[KEY_CHANNELS];
    channels_of_key(key, channels);
    return channels[KEY_CHANNELS - 1];
}

uint16_t pattern_channel(struct key pattern) {
    uint16_t channels[KEY_CHANNELS];
    channels_of_key((struct key){pattern.text, literal_length(pattern), 0}, channels);
    return channels[KEY_CHANNELS - (pattern_is_exact(pattern) ? 1 : 2)];
}
