/* The warnings and the summary that a run prints before its first step. Local. */
#pragma once

#include "train/run/run.h"

/* Warns of settings that are valid, but probably unintended. */
void warn_of_suspicious_settings(const Run *run);

/* The model, the data, the device, the mesh, the memory, and where the run starts from. */
void print_summary(Run *run);

/* "RoPE theta 10000, yarn x 4 from 8192 tokens". The caller frees it. */
char *describe_rope(const Config *config);
