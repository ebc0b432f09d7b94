// A fast path for `Model.run`: its layers in one parallel region, with float32 activations.
// models/native_layers.py lists what this computes, and keeps other models away.
#include "attention.h"
#include "quantized_kv.h"
#include "latent.h"
#include "mixture.h"
#include "recurrent.h"

enum step { PROJECT, ATTEND, FEED_FORWARD, FINISH, STEPS };

// Any of its norms and products may be absent, and then has no weight.
struct layer {
    struct norm attention_norm, query_norm, key_norm, value_norm, mlp_norm;
    struct norm attention_post_norm, mlp_post_norm;
    struct norm router_norm, experts_norm, after_mlp, after_experts, injection_norm;
    struct linear qkv, attention_gate, out, up, down, shared_gate, injection_gate, injection_out;
    struct mixture mixture;
    struct recurrent recurrent;
    struct latent latent;
    const float *sinks, *correction;
    i64 kind, qkv_size;
    double scale, canvas_scale;
};

struct kind {
    struct attention attention;  // But for what is each layer's own.
    const float *frequencies;    // [head_dim / 2], or null
    float *rotations;            // [rows][cos, sin][head_dim / 2]
    double gain;
};

// A recurrent layer's states are its `keys`. A latent is its `keys` and its `values`.
struct cache {
    char *keys, *values;
    i64 head_stride;
};

struct pass {
    const struct layer *layers;
    const struct kind *kinds;
    const struct cache *caches;
    const i64 *slots, *positions;
    float *residual, *normed, *qkv;
    const float *injected;  // [rows][layers][injection_gate.outputs]
    float *attended, *inner;
    // Takes a sublayer's result, for the caller to sum over the ranks and the next step to add.
    // Without it, results go straight into the residual.
    float *update;
    char *mixing;
    struct scans scans;
    struct norm final_norm;
    i64 rows, layer_count, kind_count, parallel_mlp, canvas;
    double qkv_clip, residual_scale;
    // Counted through all the layers. The last step leaves the final states in `normed`.
    i64 first_step, end_step;
    i64 fills_rotations;
    struct terms terms;
};

static void apply_product(struct worker *worker, const struct pass *pass, const struct layer *layer,
                          enum adapted which, const float *x, float *y, bool add) {
    const struct linear *products[ADAPTED] = {&layer->qkv, &layer->attention_gate, &layer->out,
                                              &layer->up, &layer->down};
    struct terms terms = pass->terms;
    terms.product = (layer - pass->layers) * ADAPTED + which;
    apply_adapted(worker, products[which], &terms, x, y, pass->rows, add);
}

INLINE i64 hidden_size(const struct pass *pass) { return pass->layers->qkv.inputs; }

static void normalize_rows(struct worker *worker, const struct pass *pass,
                           const struct norm *norm) {
    i64 width = hidden_size(pass);
    FOR_ROWS (row, worker, pass->rows) {
        normalize(norm, pass->residual + row * width, pass->normed + row * width, width);
    }
}

static void fill_rotations(const struct pass *pass, i64 row) {
    for (const struct kind *kind = pass->kinds; kind < pass->kinds + pass->kind_count; kind++) {
        i64 half = kind->attention.head_dim / 2;
        float *rotation = kind->rotations + 2 * row * half;
        for (i64 d = 0; kind->frequencies && d < half; d++) {
            float angle = pass->positions[row] * kind->frequencies[d];
            float gain = kind->frequencies[d] ? kind->gain : 1;
            rotation[d] = gain * cosf(angle), rotation[half + d] = gain * sinf(angle);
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

// A row has as many keys and values after its queries as the layer caches.
static void rotate_and_store(const struct pass *pass, const struct layer *layer,
                             const struct attention *call, i64 row) {
    const struct kind *kind = pass->kinds + layer->kind;
    i64 dim = call->head_dim, half = dim / 2, stored = layer->qkv_size / dim - call->heads;
    const float *cos = kind->rotations + row * dim;
    float *x = pass->qkv + row * layer->qkv_size, clip = pass->qkv_clip;
    for (i64 i = 0; clip && i < layer->qkv_size; i++) {
        x[i] = x[i] > clip ? clip : x[i] < -clip ? -clip : x[i];
    }
    for (i64 head = -call->heads; head < stored; head++, x += dim) {
        bool turned = head < call->kv_heads;
        normalize(head < 0 ? &layer->query_norm : turned ? &layer->key_norm : &layer->value_norm, x,
                  x, dim);
        if (turned && kind->frequencies) rotate(x, cos, cos + half, half);
        if (head < 0) continue;
        char *plane = turned ? call->keys : call->values;
        plane += head % call->kv_heads * call->head_stride;
        char *slot = plane + pass->slots[row] * row_bytes(dim, call->format);
        if (call->format == INT8) narrow_int8(slot, x, dim, turned);
        else if (call->format != INT4) narrow(slot, x, dim, call->format);
        else if (!turned) narrow_int4(slot, x - call->kv_heads * dim, x, dim);
    }
}

static struct attention attention_of(const struct pass *pass, i64 index) {
    const struct layer *layer = pass->layers + index;
    const struct cache *cache = pass->caches + index;
    struct attention call = pass->kinds[layer->kind].attention;
    call.keys = cache->keys, call.values = cache->values, call.head_stride = cache->head_stride;
    call.query_stride = layer->qkv_size;
    call.sinks = layer->sinks, call.correction = layer->correction;
    return call;
}

static void project_latent(struct worker *worker, const struct pass *pass,
                           const struct layer *layer) {
    const struct latent *latent = &layer->latent;
    i64 rows = pass->rows, rank = layer->qkv.stride, dim = latent->key.outputs;
    float *asking = latent->query_up.weight ? pass->inner : pass->attended;
    apply_linear(worker, &layer->qkv, pass->normed, asking, rows, false);
    if (latent->query_up.weight) {
        FOR_ROWS (row, worker, rows) {
            normalize(&latent->query_norm, asking + row * rank, asking + row * rank, rank);
        }
        apply_linear(worker, &latent->query_up, asking, pass->attended, rows, false);
    }
    apply_by_head(worker, latent->absorb, latent->heads, pass->attended, pass->qkv, layer->qkv_size,
                  rows, (float *)pass->mixing);
    apply_linear(worker, &latent->key, pass->normed, pass->inner, rows, false);
    FOR_ROWS (row, worker, rows) {
        float *key = pass->qkv + (row + 1) * layer->qkv_size - dim;
        normalize_latent(latent, pass->inner + row * dim, key);
    }
}

// All up to what the layer caches.
static void project(struct worker *worker, const struct pass *pass, i64 index) {
    const struct layer *layer = pass->layers + index;
    normalize_rows(worker, pass, &layer->attention_norm);
    if (layer->latent.absorb) project_latent(worker, pass, layer);
    else apply_product(worker, pass, layer, QKV, pass->normed, pass->qkv, false);
    if (layer->recurrent.conv) {
        apply_linear(worker, &layer->recurrent.rates, pass->normed, pass->inner, pass->rows, false);
        float *states = (float *)pass->caches[index].keys;
        return run_scans(worker, &layer->recurrent, pass->scans, pass->qkv, pass->inner, states);
    }
    struct attention call = attention_of(pass, index);
    FOR_ROWS (row, worker, pass->rows) rotate_and_store(pass, layer, &call, row);
}

// Leaves what `out` multiplies in `attended`.
static void mix_tokens(struct worker *worker, const struct pass *pass, i64 index) {
    const struct layer *layer = pass->layers + index;
    i64 rows = pass->rows, width = layer->out.inputs;
    float *y = pass->attended;
    if (layer->recurrent.conv) return finish_scans(worker, &layer->recurrent, pass->qkv, y, rows);
    struct attention call = attention_of(pass, index);
    attend(worker, &call);
    if (layer->latent.expand) {
        apply_by_head(worker, layer->latent.expand, call.heads, y, y, width, rows,
                      (float *)pass->mixing);
    }
    if (layer->attention_gate.weight) {
        apply_product(worker, pass, layer, ATTENTION_GATE, pass->normed, pass->inner, false);
        FOR_ROWS (row, worker, rows) {
            apply_gates(y + row * width, y + row * width, pass->inner + row * width, width, false);
        }
    }
}

// Then multiplies the sum by `after`.
static void add_update(struct worker *worker, const struct pass *pass, const struct norm *norm,
                       float after) {
    i64 width = hidden_size(pass);
    float scale = pass->residual_scale;
    if (!pass->update) return;
    FOR_ROWS (row, worker, pass->rows) {
        float *update = pass->update + row * width, *residual = pass->residual + row * width;
        normalize(norm, update, update, width);
        for (i64 i = 0; i < width; i++) residual[i] = (residual[i] + scale * update[i]) * after;
    }
}

// For experts that are a branch of their own. `update` holds the MLP's result.
static void add_normed_experts(struct worker *worker, const struct pass *pass,
                               const struct layer *layer) {
    i64 width = hidden_size(pass), rows = pass->rows;
    float *own = pass->normed;
    FOR_ROWS (row, worker, rows) {
        const float *residual = pass->residual + row * width;
        normalize(&layer->router_norm, residual, pass->inner + row * width, width);
        normalize(&layer->experts_norm, residual, own + row * width, width);
    }
    apply_mixture(worker, &layer->mixture, own, pass->inner, own, rows, false, pass->mixing);
    FOR_ROWS (row, worker, rows) {
        float *update = pass->update + row * width, *mixed = own + row * width;
        normalize(&layer->after_mlp, update, update, width);
        normalize(&layer->after_experts, mixed, mixed, width);
        for (i64 i = 0; i < width; i++) update[i] += mixed[i];
    }
}

static void feed_forward(struct worker *worker, const struct pass *pass, const struct layer *layer,
                         float *result, bool add) {
    i64 rows = pass->rows, size = layer->down.inputs;
    const float *x = pass->normed;
    if (layer->up.weight) {
        apply_product(worker, pass, layer, UP, x, pass->inner, false);
        if (layer->shared_gate.weight) {
            apply_linear(worker, &layer->shared_gate, x, pass->attended, rows, false);
            FOR_ROWS (row, worker, rows) {
                float gate = 1 / (1 + expf(-pass->attended[row]));
                for (i64 i = 0; i < size; i++) pass->inner[row * size + i] *= gate;
            }
        }
        apply_product(worker, pass, layer, DOWN, pass->inner, result, add);
        add = true;
    }
    if (layer->router_norm.weight) {
        add_normed_experts(worker, pass, layer);
    } else if (layer->mixture.ups) {
        apply_mixture(worker, &layer->mixture, x, x, result, rows, add, pass->mixing);
    }
}

static void finish_layer(struct worker *worker, const struct pass *pass, i64 index) {
    const struct layer *layer = pass->layers + index;
    i64 rows = pass->rows, size = layer->injection_gate.stride;
    float scale = pass->canvas ? layer->canvas_scale : layer->scale;
    add_update(worker, pass, &layer->mlp_post_norm, size ? 1 : scale);
    if (!size) return;
    apply_linear(worker, &layer->injection_gate, pass->residual, pass->inner, rows, false);
    FOR_ROWS (row, worker, rows) {
        const float *embedding = pass->injected + (row * pass->layer_count + index) * size;
        for (i64 i = 0; i < size; i++) pass->inner[row * size + i] *= embedding[i];
    }
    apply_linear(worker, &layer->injection_out, pass->inner, pass->update, rows, false);
    add_update(worker, pass, &layer->injection_norm, scale);
}

static void take_step(struct worker *worker, const struct pass *pass, i64 index, enum step step) {
    const struct layer *layer = pass->layers + index;
    float *result = pass->update ? pass->update : pass->residual;
    if (step == PROJECT) {
        project(worker, pass, index);
    } else if (step == ATTEND) {
        mix_tokens(worker, pass, index);
        if (pass->parallel_mlp && layer->mlp_norm.weight) {
            normalize_rows(worker, pass, &layer->mlp_norm);
        }
        apply_product(worker, pass, layer, OUT, pass->attended, result, !pass->update);
    } else if (step == FEED_FORWARD) {
        if (!pass->parallel_mlp) {
            add_update(worker, pass, &layer->attention_post_norm, 1);
            normalize_rows(worker, pass, &layer->mlp_norm);
        }
        feed_forward(worker, pass, layer, result, !pass->update || pass->parallel_mlp);
    } else {
        finish_layer(worker, pass, index);
    }
}

static void work(struct worker *worker, const void *job) {
    const struct pass *pass = job;
    if (pass->fills_rotations) {
        FOR_ROWS (row, worker, pass->rows) fill_rotations(pass, row);
    }
    for (i64 step = pass->first_step; step < pass->end_step; step++) {
        take_step(worker, pass, step / STEPS, step % STEPS);
    }
    if (pass->end_step == STEPS * pass->layer_count) {
        normalize_rows(worker, pass, &pass->final_norm);
    }
}

static i64 layer_scratch_bytes(const struct layer *layer, i64 rows) {
    const struct linear *linears[] = {
        &layer->qkv, &layer->attention_gate, &layer->out, &layer->up, &layer->down,
        &layer->shared_gate, &layer->injection_gate, &layer->injection_out, &layer->recurrent.rates,
        &layer->latent.query_up, &layer->latent.key, layer->latent.absorb, layer->latent.expand};
    i64 bytes = mixture_scratch_bytes(&layer->mixture, rows);
    for (size_t i = 0; i < sizeof linears / sizeof *linears; i++) {
        if (linears[i]) bytes = larger(bytes, linear_scratch_bytes(linears[i], rows));
    }
    return larger(bytes, recurrent_scratch_bytes(&layer->recurrent));
}

EXPORT int affix_forward(const struct pass *pass, int threads) {
    i64 bytes = 0;
    for (i64 kind = 0; kind < pass->kind_count; kind++) {
        bytes = larger(bytes, attention_scratch_bytes(&pass->kinds[kind].attention));
    }
    for (i64 index = 0; index < pass->layer_count; index++) {
        bytes = larger(bytes, layer_scratch_bytes(pass->layers + index, pass->rows));
    }
    return run_team(work, pass, threads, bytes);
}
