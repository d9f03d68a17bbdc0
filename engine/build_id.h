/* Identifies the running executable. */
#pragma once

/* Returns the GNU build id in hexadecimal, as `readelf -n` prints it, or "unknown". The caller
 * frees it. */
char *get_build_id(void);
