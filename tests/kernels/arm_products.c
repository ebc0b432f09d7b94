// Reads a header, panels and inputs, and writes the integer kernels' products, for test_arm.py.
#include <stdio.h>
#include <stdlib.h>

#include "blocks.c"

static void *read_bytes(i64 size) {
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != size) abort();
    return bytes;
}

int main(void) {
    for (i64 head[5]; fread(head, sizeof head, 1, stdin);) {
        struct linear layer = {
            .bits = head[0], .offsets = head[1], .codebook = head[2], .inputs = head[3]};
        i64 rows = head[4];
        layer.weight = read_bytes(blocks_of(&layer) * block_bytes(layer.bits, layer.offsets));
        char *rounded = malloc(rows * rounded_row_bytes(&layer));
        round_rows(&layer, read_bytes(4 * rows * layer.inputs), rows, rounded);
        floats sums[2 * rows];
        multiply_rounded(&layer, sums, rounded, rows, 0, 1, 0);
        fwrite(sums, sizeof sums, 1, stdout);
    }
    fprintf(stderr, "%d", affix_dot());
}
