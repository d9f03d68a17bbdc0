#include "parallel/comm/consistency.h"

#include "base/heap.h"
#include "base/strings.h"

#include <string.h>

constexpr int MAX_LISTED_COUNT = 8;

typedef struct {
    char *text;
    char **items;
    size_t count;
} Lines;

static int compare_strings(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static Lines split_and_sort_lines(const char *text) {
    Lines lines = {.text = duplicate_string(text)};
    int64_t capacity = 1;
    for (const char *cursor = text; *cursor; cursor++)
        capacity += *cursor == '\n';
    lines.items = NEW(char *, capacity);
    for (char *rest = lines.text, *line; (line = strsep(&rest, "\n"));)
        if (*line)
            lines.items[lines.count++] = line;
    qsort((void *)lines.items, lines.count, sizeof(char *), compare_strings);
    return lines;
}

/* Appends to `message` a clause with the `lines` of `rank` that are not in `other_lines`, if
 * any. */
static void append_unique_lines(char **message, int rank, Lines lines, Lines other_lines) {
    for (size_t i = 0, listed_count = 0; i < lines.count && listed_count <= MAX_LISTED_COUNT; i++) {
        if (bsearch((void *)&lines.items[i], (void *)other_lines.items, other_lines.count,
                    sizeof(char *), compare_strings))
            continue;
        if (listed_count == 0)
            append_string(message, "%sonly rank %d has %s", *message ? "; " : "", rank,
                          lines.items[i]);
        else
            append_string(message, ", %s",
                          listed_count < MAX_LISTED_COUNT ? lines.items[i] : "and more");
        listed_count++;
    }
}

static char *describe_differences(int rank, const char *root_text, const char *local_text) {
    Lines lines[] = {split_and_sort_lines(root_text), split_and_sort_lines(local_text)};
    char *message = nullptr;
    append_unique_lines(&message, 0, lines[0], lines[1]);
    append_unique_lines(&message, rank, lines[1], lines[0]);
    for (int i = 0; i < 2; i++) {
        free(lines[i].text);
        free((void *)lines[i].items);
    }
    return message ? message : duplicate_string("their order or number differs");
}

static char *format_rank_list(const bool *is_different, int rank_count) {
    char *list = nullptr;
    int count = 0;
    for (int rank = 0; rank < rank_count; rank++)
        if (is_different[rank] && ++count <= MAX_LISTED_COUNT)
            append_string(&list, "%s%d", list ? ", " : "", rank);
    if (count > MAX_LISTED_COUNT)
        append_string(&list, " and %d more", count - MAX_LISTED_COUNT);
    char *text = format_string("rank%s %s", count == 1 ? "" : "s", list);
    free(list);
    return text;
}

void check_rank_consistency(World *world, const char *subject, const char *lines,
                            const char *advice) {
    if (world->size == 1)
        return;
    char *root_lines =
        world_broadcast_string(world, world->rank == 0 ? duplicate_string(lines) : nullptr);
    bool is_locally_different = strcmp(root_lines, lines) != 0,
         *is_different = NEW(bool, world->size);
    world_all_gather(world, is_different, &is_locally_different, sizeof is_locally_different);
    const bool *first_different = memchr(is_different, true, (size_t)world->size);
    if (first_different == is_different + world->rank)
        raise_input_error("rank 0 and %s have different %s: %s. %s",
                          format_rank_list(is_different, world->size), subject,
                          describe_differences(world->rank, root_lines, lines), advice);
    /* The rank that raises the error never enters this barrier, so no rank continues. */
    if (first_different)
        world_barrier(world);
    free(is_different);
    free(root_lines);
}
