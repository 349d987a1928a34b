/* Property tests: random requests, in equivalent encodings, split at random offsets. */
#include "client.h"

#include <ctype.h>

constexpr int ROUND_COUNT = 300;

static uint64_t seed = 1;

/* The request stream, and the body expected in the current response. */
static FILE *input, *expected_body;

static int get_random_int(int bound)
{
    return (int)get_random_below(&seed, (uint64_t)bound);
}

static const char *get_random_whitespace(void)
{
    return (const char *[]){"", "", " ", "\t", " \t  "}[get_random_int(5)];
}

/* The following functions return strings from format_text(). */

static const char *get_random_string(const char *alphabet, int max_size)
{
    char word[200] = "";

    for (int i = get_random_int(max_size); i >= 0; i--)
        word[i] = alphabet[get_random_int((int)strlen(alphabet))];
    return format_text("%s", word);
}

static const char *randomize_case(const char *word)
{
    char *const copy = (char *)format_text("%s", word);

    for (char *letter = copy; *letter; letter++)
        *letter = (char)(get_random_int(2) ? toupper(*letter) : tolower(*letter));
    return copy;
}

/* Sends a field, and returns `name` in the letter case that was sent. */
static const char *send_field(const char *name, const char *value)
{
    name = randomize_case(name);
    fprintf(input, "%s:%s%s%s\r\n", name, get_random_whitespace(), value, get_random_whitespace());
    return name;
}

static void send_random_fields(void)
{
    for (int i = get_random_int(5); i > 0; i--) {
        const char *const name = format_text("%s%d", get_random_string("ab-_!~", 20), i);
        const char *const value = format_text("<%s>", get_random_string("aB \t:,;\"\x80\xff", 40));

        fprintf(expected_body, "\n%s=%s", send_field(name, value), value);
    }
}

/* Percent-encodes the reserved bytes of `word`, and a random subset of the others. */
static void send_escaped(const char *word, bool in_query)
{
    fputs(word, expected_body);
    for (; *word; word++) {
        if (*word == ' ' && in_query && get_random_int(2))
            fputc('+', input);
        else if (strchr(in_query ? " \n%#&=+" : " \n%#?", *word) || get_random_int(3) == 0)
            fprintf(input, get_random_int(2) ? "%%%02x" : "%%%02X", (uint8_t)*word);
        else
            fputc(*word, input);
    }
}

static void send_target_and_fields(void)
{
    static const char *const equivalent_separators[] = {"/",   "/",      "//",
                                                        "/./", "/x/../", "/x/%2e%2E//"};

    fputs("GET /show", input);
    fputs("GET /show", expected_body);
    for (int i = get_random_int(4); i >= 0; i--) {
        fputs(equivalent_separators[get_random_int(COUNT(equivalent_separators))], input);
        fputc('/', expected_body);
        send_escaped(get_random_string("a2F %+?#\n\xe9", 9), false);
        while (get_random_int(4) == 0) {
            fputs(get_random_int(2) ? "%2F" : "%2f%2F", input);
            fputc('/', expected_body);
            send_escaped(get_random_string("a2F5%", 5), false);
        }
    }
    for (int i = 0, count = get_random_int(4); i < count; i++) {
        fputc(i == 0 ? '?' : '&', input);
        fputs("\n?", expected_body);
        send_escaped(get_random_string("aB %&=+", 5), true);
        fputc('=', input);
        fputc('=', expected_body);
        send_escaped(get_random_string("a2F %&=+?#/.\n\xe9", 20), true);
    }
    fputs(" HTTP/1.1\r\n", input);
    send_random_fields();
    fprintf(expected_body, "\n%s=h", send_field("host", "h"));
    fputs("\r\n", input);
}

static const char *get_random_body(void)
{
    return get_random_int(4) ? get_random_string("0a\r\n", 150) : GET("/");
}

static void send_chunk_size(size_t size)
{
    fprintf(input, get_random_int(2) ? "%0*zx" : "%0*zX", get_random_int(20), size);
    for (int i = get_random_int(3); i > 0; i--)
        fprintf(input, "%s;%sa%s=%s%s", get_random_whitespace(), get_random_whitespace(),
                get_random_whitespace(), get_random_whitespace(),
                get_random_int(2) ? "b" : "\"\\\";\"");
    fputs("\r\n", input);
}

static void send_body(const char *path)
{
    fprintf(input, POST("%s"), path);
    if (get_random_int(2)) {
        const char *const body = get_random_body();

        send_field("content-length", format_text("%0*zu", get_random_int(25), strlen(body)));
        fprintf(input, "\r\n%s", body);
        fputs(body, expected_body);
        return;
    }
    send_field("transfer-encoding", randomize_case("chunked"));
    fputs("\r\n", input);
    for (int i = get_random_int(5); i > 0; i--) {
        const char *const chunk = get_random_body();

        send_chunk_size(strlen(chunk));
        fprintf(input, "%s\r\n", chunk);
        fputs(chunk, expected_body);
    }
    send_chunk_size(0);
    send_random_fields();
    fputs("\r\n", input);
}

/* Sends one request, and appends its expected response to `response`. */
static void send_request(FILE *response)
{
    const int kind = get_random_int(3);
    char *body;
    size_t size;

    CHECK(expected_body = open_memstream(&body, &size));
    if (kind == 0)
        send_target_and_fields();
    else
        send_body(kind == 1 ? "/whole" : "/ignore");
    fclose(expected_body);

    const char *const expected = kind == 2 ? "ignored" : body;

    fprintf(response, OK "Content-Length: %zu\r\n\r\n%s", strlen(expected), expected);
    free(body);
}

static void for_each_pipeline(void (*check)(char *sent, size_t size, const char *response))
{
    for (int round = 0; round < ROUND_COUNT; round++) {
        char *sent, *expected;
        size_t size, expected_size;
        FILE *response = open_memstream(&expected, &expected_size);

        CHECK(response && (input = open_memstream(&sent, &size)));
        for (int i = get_random_int(4); i >= 0; i--)
            send_request(response);
        fclose(input);
        fclose(response);
        check(sent, size, expected);
        free(sent);
        free(expected);
    }
}

static void check_expected_response(char *sent, size_t size, const char *response)
{
    CHECK_TEXT(get_response_to_bytes(sent, size), response);
}

TEST(case_space_escapes_and_splits_make_no_difference)
{
    for_each_pipeline(check_expected_response);
}

/* The handler of /show/ checks its parameter. */
TEST(no_mix_of_slashes_and_dots_yields_a_parameter_that_leaves_its_directory)
{
    static const char *const tokens[] = {"/", "%2F", ".", "%2e", "..", "a", "%25", "2F"};
    int accepted_count = 0;

    for (int round = 0; round < 10 * ROUND_COUNT; round++) {
        char target[64], *end = stpcpy(target, "/show/");

        for (int i = get_random_int(8); i >= 0; i--)
            end = stpcpy(end, tokens[get_random_int(COUNT(tokens))]);

        const char *const response = get_response(format_text(GET("%s"), target));

        accepted_count += strstr(target, "%2F") && strstr(response, "GET /show/");
    }
    CHECK_OP(accepted_count, >, ROUND_COUNT / 2);
}

static void check_mutated_input(char *sent, size_t size, const char *)
{
    sent[get_random_int((int)size)] = "\r\n :;0f%\0"[get_random_int(9)];

    const char *const rejection = strstr(get_response_to_bytes(sent, size), "HTTP/1.1 400 ");

    CHECK(!rejection || (strstr(rejection, CLOSE) && !strstr(rejection + 1, "HTTP/1.1 ")));
}

TEST(mutated_input_gets_the_same_response_for_any_split_and_400_is_final)
{
    for_each_pipeline(check_mutated_input);
}
