/* Names on the Hugging Face hub. longship never uses the network: it only looks in the cache that
 * `hf download` and transformers fill. Local. */
#pragma once

/* Whether `name` has the form OWNER/MODEL, and OWNER is not a local path. */
bool is_hub_name(const char *name);

/* `name` if there is such a path, else the cache's directory for that name, else null. The caller
 * frees it. */
char *find_hub_model(const char *name);

/* Rejects a `path` that resolves outside `directory`, unless that is a cache snapshot and the
 * target is one of the cache's blobs. A dangling link is accepted: opening it reports the error. */
void check_path_inside_model(const char *path, const char *directory);
