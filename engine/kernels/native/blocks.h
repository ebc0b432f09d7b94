// Integer weights, in blocks of 32 inputs. models/formats/blocks.py defines their bits.
//
// A panel's block is `bits` vectors of codes for its first LANES outputs, as many for the others,
// and then PANEL float16 numbers for each plane of its scales and offsets.
#pragma once

#include "linear.h"
#include "tile.h"

#define BLOCK_INPUTS 32

// The room that `round_rows` needs for each row.
i64 rounded_row_bytes(const struct linear *);

// Rounds rows of inputs to 8 bits, with a scale for each block of each row.
void round_rows(const struct linear *, const float *x, i64 rows, char *rounded);

// Fills sums[stream][row][2] for `streams` panels that lie `apart`.
void multiply_rounded(const struct linear *, floats sums[], const char *rounded, i64 rows,
                      i64 panel, i64 streams, i64 apart);

// Writes a panel as float32 [inputs][PANEL].
void widen_panel(const struct linear *, i64 panel, float *weights);
