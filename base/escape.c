#include "base/escape.h"

#include "base/integers.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

/* Returns the byte count of the first character, and stores its code point; 0 if it is not UTF-8.
 * The C library's decoder would need a locale, which a compute node may lack. */
static int decode_code_point(const char *text, uint32_t *code) {
    utf8proc_int32_t code_point = 0;
    utf8proc_ssize_t byte_count = utf8proc_iterate((const utf8proc_uint8_t *)text,
                                                   (utf8proc_ssize_t)strnlen(text, 4), &code_point);
    *code = (uint32_t)code_point;
    return (int)max64(0, byte_count);
}

bool is_utf8(const char *text) {
    uint32_t code = 0;
    for (int byte_count = 0; *text; text += byte_count) {
        byte_count = decode_code_point(text, &code);
        if (byte_count == 0)
            return false;
    }
    return true;
}

static bool is_control_character(uint32_t code) {
    static const uint32_t ranges[][2] = {
        {0x00, 0x1f},     /* C0 */
        {0x7f, 0x9f},     /* delete, and C1 */
        {0x200b, 0x200b}, /* zero-width space, common in pasted text */
        {0x200e, 0x200f}, /* directional marks */
        {0x2028, 0x202e}, /* line separators and directional overrides */
        {0x2066, 0x2069}, /* directional isolates */
        {0xfeff, 0xfeff}, /* byte-order mark, left by concatenating files */
    };
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (code >= ranges[i][0] && code <= ranges[i][1])
            return true;
    return false;
}

EscapedString escape_string(const char *text) {
    EscapedString escaped = {""};
    const size_t capacity = sizeof escaped.text - sizeof "...";
    for (size_t used_bytes = 0; *text;) {
        uint32_t code = 0;
        int byte_count = decode_code_point(text, &code);
        char replacement[8] = "";
        bool is_printable = byte_count > 0 && !is_control_character(code);
        if (is_printable)
            memcpy(replacement, text, (size_t)byte_count);
        else if (*text == '\n' || *text == '\t')
            snprintf(replacement, sizeof replacement, "\\%c", *text == '\n' ? 'n' : 't');
        else
            snprintf(replacement, sizeof replacement, "\\x%02x", (unsigned char)*text);
        text += is_printable ? byte_count : 1;
        size_t length = strlen(replacement);
        if (used_bytes + length > capacity) {
            memcpy(escaped.text + used_bytes, "...", sizeof "...");
            break;
        }
        memcpy(escaped.text + used_bytes, replacement, length + 1);
        used_bytes += length;
    }
    return escaped;
}
