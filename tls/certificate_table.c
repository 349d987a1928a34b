/* Certificate selection by SNI: a binary search in a table that is sorted by DNS name. */
#include "certificate_table.h"

#include "name_parser.h"

#include <openssl/x509v3.h>
#include <stdlib.h>
#include <string.h>

struct st__certificate_entry {
    char *name; /* a wildcard is stored without its '*', as ".example.org" */
    size_t insertion_index;
    X509 *certificate;
    EVP_PKEY *key;
    STACK_OF(X509) * chain;
};

static bool add_entry(struct st__certificate_table *table, SSL *source_ssl, const char *name)
{
    if (table->count == table->capacity) {
        const size_t capacity = 2 * table->capacity + 1;
        void *const entries = realloc(table->entries, capacity * sizeof *table->entries);

        if (!entries)
            return false;
        table->entries = entries;
        table->capacity = capacity;
    }

    struct st__certificate_entry *const entry = &table->entries[table->count];
    STACK_OF(X509) *chain = nullptr;

    SSL_get0_chain_certs(source_ssl, &chain);
    *entry = (struct st__certificate_entry){
        .name = strdup(name),
        .insertion_index = table->count++,
        .certificate = SSL_get_certificate(source_ssl),
        .key = SSL_get_privatekey(source_ssl),
        .chain = chain ? X509_chain_up_ref(chain) : nullptr,
    };
    X509_up_ref(entry->certificate);
    EVP_PKEY_up_ref(entry->key);
    return entry->name && (entry->chain || !chain);
}

static bool add_name(struct st__certificate_table *table, SSL *source_ssl,
                     const ASN1_IA5STRING *name)
{
    const char *const text = (const char *)ASN1_STRING_get0_data(name);
    const size_t length = (size_t)ASN1_STRING_length(name);
    const size_t wildcard_length = length > 2 && memcmp(text, "*.", 2) == 0 ? 2 : 0;
    char dotted_name[1 + ST__HOST_SIZE] = ".";

    if (!st__normalize_host(dotted_name + 1, text + wildcard_length, length - wildcard_length))
        return true; /* an invalid name cannot match SNI */
    return add_entry(table, source_ssl, wildcard_length ? dotted_name : dotted_name + 1);
}

bool st__certificate_table_add(struct st__certificate_table *table, SSL *source_ssl)
{
    GENERAL_NAMES *const names =
        X509_get_ext_d2i(SSL_get_certificate(source_ssl), NID_subject_alt_name, nullptr, nullptr);
    bool is_added = true;

    for (int i = 0; is_added && i < sk_GENERAL_NAME_num(names); i++) {
        const GENERAL_NAME *const name = sk_GENERAL_NAME_value(names, i);

        if (name->type == GEN_DNS)
            is_added = add_name(table, source_ssl, name->d.dNSName);
    }
    GENERAL_NAMES_free(names);
    return is_added;
}

/* Among equal names the first added sorts last, so that it overrides the others. */
static int compare_entries(const void *left, const void *right)
{
    const struct st__certificate_entry *const a = left, *const b = right;
    const int name_order = strcmp(a->name, b->name);

    return name_order ? name_order
                      : (a->insertion_index < b->insertion_index) -
                            (a->insertion_index > b->insertion_index);
}

void st__certificate_table_sort(struct st__certificate_table *table)
{
    if (table->count > 0)
        qsort(table->entries, table->count, sizeof *table->entries, compare_entries);
}

/* Returns the index of the first entry for `name`, or table->count. */
static size_t find_first_entry(const struct st__certificate_table *table, const char *name)
{
    size_t low = 0;

    for (size_t high = table->count; low < high;) {
        const size_t middle = low + (high - low) / 2;

        if (strcmp(table->entries[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low < table->count && strcmp(table->entries[low].name, name) == 0 ? low : table->count;
}

/* `ssl` holds one certificate for each key type, and OpenSSL picks one that the client supports. */
bool st__certificate_table_select(const struct st__certificate_table *table, SSL *ssl,
                                  const char *host)
{
    size_t index = find_first_entry(table, host);

    if (index == table->count && (host = strchr(host, '.')))
        index = find_first_entry(table, host);
    if (index < table->count)
        SSL_certs_clear(ssl);
    for (; index < table->count && strcmp(table->entries[index].name, host) == 0; index++) {
        const struct st__certificate_entry *const entry = &table->entries[index];

        if (!SSL_use_cert_and_key(ssl, entry->certificate, entry->key, entry->chain, 1))
            return false;
    }
    return true;
}

void st__certificate_table_free(struct st__certificate_table *table)
{
    for (size_t i = 0; i < table->count; i++) {
        free(table->entries[i].name);
        X509_free(table->entries[i].certificate);
        EVP_PKEY_free(table->entries[i].key);
        sk_X509_pop_free(table->entries[i].chain, X509_free);
    }
    free(table->entries);
}
