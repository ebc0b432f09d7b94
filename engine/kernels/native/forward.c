// A fast path for `Model.run`: its layers in one parallel region, with float32 activations.
// models/fast_path/support.py lists what this computes, and keeps other models away.
#include "attention.h"
#include "int8_kv.h"
#include "mixture.h"

enum step { PROJECT, ATTEND, FEED_FORWARD, FINISH, STEPS };

struct norm {
    const float *weight, *bias;  // With no weight, the norm is absent.
    double eps;
    i64 rms;
};

struct layer {
    struct norm attention_norm, query_norm, key_norm, value_norm, mlp_norm;
    struct norm attention_post_norm, mlp_post_norm;
    struct linear qkv, out, up, down;  // The last two may be absent, and then have no weight.
    struct mixture mixture;
    i64 kind;
};

struct kind {
    const struct plan *plan;
    const float *frequencies;  // [head_dim / 2], or null
    double gain;
};

struct pass {
    const struct layer *layers;
    const struct kind *kinds;
    const i64 *slots, *positions;
    float *residual, *normed, *qkv, *inner;
    float *rotations;  // [rows][kinds][cos, sin][head_dim / 2], filled in by step 0
    // Takes a sublayer's result, for the caller to sum over the ranks and the next step to add.
    // Without it, results go straight into the residual.
    float *update;
    char *mixing;
    struct norm final_norm;
    // As for the first layer, but for the plan.
    struct attention attention;
    i64 layer_stride;  // Bytes from one layer's KV to the next.
    i64 rows, layer_count, kind_count, parallel_mlp;
    double qkv_clip, residual_scale;
    // Counted through all the layers. The last step leaves the final states in `normed`.
    i64 first_step, end_step;
};

static float sum_of_powers(const float *x, i64 width, float mean, bool squares) {
    floats sums = splat(0);
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) {
        floats centred = load(x + i) - mean;
        sums += squares ? centred * centred : centred;
    }
    float sum = lane_sum(sums);
    for (; i < width; i++) sum += squares ? (x[i] - mean) * (x[i] - mean) : x[i] - mean;
    return sum;
}

static void normalize(const struct norm *norm, const float *x, float *y, i64 width) {
    if (!norm->weight) {
        if (y != x) memcpy(y, x, width * sizeof(float));
        return;
    }
    float mean = norm->rms ? 0 : sum_of_powers(x, width, 0, false) / width;
    float scale = 1 / sqrtf(sum_of_powers(x, width, mean, true) / width + (float)norm->eps);
    for (i64 i = 0; i < width; i++) y[i] = (x[i] - mean) * scale * norm->weight[i];
    if (norm->bias) {
        for (i64 i = 0; i < width; i++) y[i] += norm->bias[i];
    }
}

static void normalize_rows(struct worker *worker, const struct pass *pass,
                           const struct norm *norm) {
    i64 width = pass->layers->qkv.inputs;
    FOR_ROWS (row, worker, pass->rows) {
        normalize(norm, pass->residual + row * width, pass->normed + row * width, width);
    }
}

static void fill_rotations(const struct pass *pass, i64 row) {
    i64 dim = pass->attention.head_dim;
    for (i64 kind = 0; kind < pass->kind_count; kind++) {
        const float *frequencies = pass->kinds[kind].frequencies;
        float *rotation = pass->rotations + (row * pass->kind_count + kind) * dim;
        for (i64 d = 0; frequencies && d < dim / 2; d++) {
            float angle = pass->positions[row] * frequencies[d];
            float gain = frequencies[d] ? pass->kinds[kind].gain : 1;
            rotation[d] = gain * cosf(angle), rotation[dim / 2 + d] = gain * sinf(angle);
        }
    }
}

static void rotate(float *restrict x, const float *cos, const float *sin, i64 half) {
    for (i64 d = 0; d < half; d++) {
        float low = x[d], high = x[half + d];
        x[d] = low * cos[d] - high * sin[d];
        x[half + d] = high * cos[d] + low * sin[d];
    }
}

static void rotate_and_store(const struct pass *pass, const struct layer *layer,
                             const struct attention *call, i64 row) {
    i64 dim = call->head_dim, half = dim / 2;
    const float *cos = pass->rotations + (row * pass->kind_count + layer->kind) * dim;
    float *x = pass->qkv + row * call->query_stride, clip = pass->qkv_clip;
    for (i64 i = 0; clip && i < call->query_stride; i++) {
        x[i] = x[i] > clip ? clip : x[i] < -clip ? -clip : x[i];
    }
    for (i64 head = -call->heads; head < 2 * call->kv_heads; head++, x += dim) {
        if (head < call->kv_heads) {
            normalize(head < 0 ? &layer->query_norm : &layer->key_norm, x, x, dim);
            if (pass->kinds[layer->kind].frequencies) rotate(x, cos, cos + half, half);
        }
        if (head >= 0) {
            char *plane = head < call->kv_heads ? call->keys : call->values;
            plane += head % call->kv_heads * call->head_stride;
            char *slot = plane + pass->slots[row] * row_bytes(dim, call->format);
            if (call->format == INT8) narrow_int8(slot, x, dim, head < call->kv_heads);
            else narrow(slot, x, dim, call->format);
        }
    }
}

static struct attention attention_of(const struct pass *pass, i64 index) {
    struct attention call = pass->attention;
    call.plan = pass->kinds[pass->layers[index].kind].plan;
    call.keys += index * pass->layer_stride;
    call.values += index * pass->layer_stride;
    return call;
}

static void add_update(struct worker *worker, const struct pass *pass, const struct norm *norm) {
    i64 width = pass->layers->qkv.inputs;
    float scale = pass->residual_scale;
    if (!pass->update) return;
    FOR_ROWS (row, worker, pass->rows) {
        float *update = pass->update + row * width, *residual = pass->residual + row * width;
        normalize(norm, update, update, width);
        for (i64 i = 0; i < width; i++) residual[i] += scale * update[i];
    }
}

static void feed_forward(struct worker *worker, const struct pass *pass, const struct layer *layer,
                         float *result, bool add) {
    if (layer->up.weight) {
        apply_linear(worker, &layer->up, pass->normed, pass->inner, pass->rows, false);
        apply_linear(worker, &layer->down, pass->inner, result, pass->rows, add);
        add = true;
    }
    if (layer->mixture.ups) {
        apply_mixture(worker, &layer->mixture, pass->normed, result, pass->rows, add, pass->mixing);
    }
}

static void take_step(struct worker *worker, const struct pass *pass, i64 index, enum step step) {
    const struct layer *layer = pass->layers + index;
    struct attention call = attention_of(pass, index);
    float *result = pass->update ? pass->update : pass->residual;
    if (step == PROJECT) {
        normalize_rows(worker, pass, &layer->attention_norm);
        apply_linear(worker, &layer->qkv, pass->normed, pass->qkv, pass->rows, false);
        FOR_ROWS (row, worker, pass->rows) rotate_and_store(pass, layer, &call, row);
    } else if (step == ATTEND) {
        attend(worker, &call);
        if (pass->parallel_mlp && layer->mlp_norm.weight) {
            normalize_rows(worker, pass, &layer->mlp_norm);
        }
        apply_linear(worker, &layer->out, call.output, result, pass->rows, !pass->update);
    } else if (step == FEED_FORWARD) {
        if (!pass->parallel_mlp) {
            add_update(worker, pass, &layer->attention_post_norm);
            normalize_rows(worker, pass, &layer->mlp_norm);
        }
        feed_forward(worker, pass, layer, result, !pass->update || pass->parallel_mlp);
    } else {
        add_update(worker, pass, &layer->mlp_post_norm);
    }
}

static void work(struct worker *worker, const void *job) {
    const struct pass *pass = job;
    if (pass->first_step == 0) {
        FOR_ROWS (row, worker, pass->rows) fill_rotations(pass, row);
    }
    for (i64 step = pass->first_step; step < pass->end_step; step++) {
        take_step(worker, pass, step / STEPS, step % STEPS);
    }
    if (pass->end_step == STEPS * pass->layer_count) {
        normalize_rows(worker, pass, &pass->final_norm);
    }
}

EXPORT int affix_forward(const struct pass *pass, int threads) {
    // Layers differ in their masks, not in their jobs, so one's scratch for attention fits all.
    struct attention call = attention_of(pass, 0);
    i64 bytes = attention_scratch_bytes(&call);
    for (const struct layer *at = pass->layers; at < pass->layers + pass->layer_count; at++) {
        const struct linear *linears[] = {&at->qkv, &at->out, &at->up, &at->down};
        for (int i = 0; i < 4; i++) {
            bytes = larger(bytes, linear_scratch_bytes(linears[i], pass->rows));
        }
        bytes = larger(bytes, mixture_scratch_bytes(&at->mixture, pass->rows));
    }
    return run_team(work, pass, threads, bytes);
}
