#pragma once

#include "team.h"

// Consecutive query rows, and one run that they read.
struct part {
    i64 row, rows, slot, length, position;
    i64 turn;  // The run's row of `turns` and `moved`, or -1 if it is read as it is.
    const i64 *positions;
    const bool *hidden;
};

// Its parts are one reader's runs, or one run each of several readers, all over the same slots.
struct job {
    i64 first_part, readers;
    i64 first_row, rows;     // Its stretch of `partial_of`.
    i64 first_key, end_key;  // Its share of the keys, counted through all the runs.
};

// A batch's read map, for one kind of layer.
struct plan {
    const struct job *jobs;
    const struct part *parts;
    const i64 *positions;      // [rows]
    const i64 *partial_of;     // Where each row of each job leaves its partial result.
    const i64 *first_partial;  // [rows + 1]: a row's partial results lie together.
    const float *turns;        // [turns][cos, sin][head_dim / 2], or null
    const float *moved;        // [turns]
    const float *slopes;       // [heads], or null
    i64 job_count, rows, most_job_rows, causal;
    i64 window;  // Larger than any distance, if there is none.
    double scale;
};

struct attention {
    const struct plan *plan;
    const float *queries;  // [rows][heads][head_dim], with rows `query_stride` apart
    char *keys, *values;
    float *output;
    float *partials;  // [partials][heads][head_dim + 2]: weighted values, top score, total weight
    const float *sinks;  // [heads], or null: the score of one more key, whose value is zero
    const float *correction;  // [kv_heads][keys, values][head_dim], or null: see interface.py
    // If set, there is no output. [jobs][kv_heads][keys] gains each key's share of the attention
    // instead, summed over the columns. Each job must have one reader, and all its keys.
    float *drawn;
    i64 query_stride;
    i64 head_stride;  // Bytes from one KV head to the next.
    i64 heads, kv_heads, head_dim, format;
};

i64 attention_scratch_bytes(const struct attention *);
void attend(struct worker *, const struct attention *);
