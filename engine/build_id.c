#include "engine/build_id.h"

#include "base/integers.h"
#include "base/strings.h"

#include <link.h>
#include <string.h>

static void read_notes(char **id, const uint8_t *notes, int64_t bytes, int64_t alignment) {
    for (int64_t offset = 0; offset + (int64_t)sizeof(ElfW(Nhdr)) <= bytes;) {
        ElfW(Nhdr) note;
        memcpy(&note, notes + offset, sizeof note);
        int64_t name_offset = offset + (int64_t)sizeof note,
                value_offset = round_up(name_offset + note.n_namesz, alignment);
        if (note.n_type == NT_GNU_BUILD_ID && note.n_namesz == sizeof ELF_NOTE_GNU &&
            memcmp(notes + name_offset, ELF_NOTE_GNU, sizeof ELF_NOTE_GNU) == 0)
            for (int64_t i = 0; i < note.n_descsz; i++)
                append_string(id, "%02x", notes[value_offset + i]);
        offset = round_up(value_offset + note.n_descsz, alignment);
    }
}

/* The first object that is visited is the executable. */
static int read_executable(struct dl_phdr_info *object, size_t, void *id) {
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_NOTE)
            // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader reports addresses as integers
            read_notes((char **)id, (const uint8_t *)(object->dlpi_addr + segment->p_vaddr),
                       (int64_t)segment->p_memsz, max64(4, (int64_t)segment->p_align));
    }
    return 1;
}

char *get_build_id(void) {
    char *id = nullptr;
    dl_iterate_phdr(read_executable, (void *)&id);
    return id ? id : duplicate_string("unknown");
}
