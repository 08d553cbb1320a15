// Part of the engine: the collectives of a warp. Each function gets the operands of every lane.

template <typename Operand> struct Operands {
    void *const *operands;
    Operand &operator[](int lane) const { return *(Operand *)operands[lane]; }
};

static void shuffle(Operands<Shuffle> lanes, int line) {
    unsigned values[WARP];
    for (int lane = 0; lane < WARP; lane++) values[lane] = lanes[lane].value;
    for (int lane = 0; lane < WARP; lane++) {
        const int mask = lanes[lane].mask;
        if (mask < 0 || mask >= WARP) fail("out of range at line %d: a shuffle by %d leaves the warp", line, mask);
        lanes[lane].value = values[lane ^ mask];
    }
}

// NVIDIA's layouts, which the prelude's cuda_tiles.h sets out.

static void load_rows(Operands<Rows> lanes, int line) {
    for (int n = 0; n < lanes[0].matrices; n++) {
        uint16_t matrix[8][8];
        for (int row = 0; row < 8; row++)
            memcpy(matrix[row], touch_shared<false>(shared_offset(lanes[8 * n + row].row), 16, WHOLE_WARP, line), 16);
        for (int lane = 0; lane < WARP; lane++) {
            const int g = lane / 4, k = lane % 4 * 2;
            lanes[lane].pairs[n] = lanes[0].transposed ? matrix[k][g] | unsigned(matrix[k + 1][g]) << 16
                                                       : matrix[g][k] | unsigned(matrix[g][k + 1]) << 16;
        }
    }
}

template <int ROWS, int DEPTH>
static void multiply_add(float (&sum)[ROWS][8], const float (&a)[ROWS][DEPTH], const float (&b)[DEPTH][8]) {
    for (int k = 0; k < DEPTH; k++)
        for (int row = 0; row < ROWS; row++)
            for (int column = 0; column < 8; column++) sum[row][column] += a[row][k] * b[k][column];
}

static float from_bfloat(unsigned short bits) { return same_bits<float>(unsigned(bits) << 16); }

template <float widen(unsigned short)> static void mma(Operands<Fragments> lanes) {
    uint16_t narrow[24][16];  // The left factor, and then the right one transposed.
    float a[16][16], b[16][8], d[16][8];
    for (int lane = 0; lane < WARP; lane++) {
        const int g = lane / 4, k = lane % 4 * 2;
        for (int n = 0; n < 4; n++) memcpy(&narrow[g + n % 2 * 8][k + n / 2 * 8], &lanes[lane].a[n], 4);
        for (int n = 0; n < 2; n++) memcpy(&narrow[16 + g][k + n * 8], &lanes[lane].b[n], 4);
        for (int n = 0; n < 2; n++) memcpy(&d[g + n * 8][k], &lanes[lane].d[2 * n], 8);
    }
    for (int k = 0; k < 16; k++) {
        for (int i = 0; i < 16; i++) a[k][i] = widen(narrow[k][i]);
        for (int i = 0; i < 8; i++) b[k][i] = widen(narrow[16 + i][k]);
    }
    multiply_add(d, a, b);
    for (int lane = 0; lane < WARP; lane++)
        for (int n = 0; n < 2; n++) memcpy(&lanes[lane].d[2 * n], &d[lane / 4 + n * 8][lane % 4 * 2], 8);
}

static void mma_tf32(Operands<Fragments> lanes) {
    float a[16][8], b[8][8], d[16][8];
    for (int lane = 0; lane < WARP; lane++) {
        const int g = lane / 4, q = lane % 4;
        for (int n = 0; n < 4; n++) a[g + n % 2 * 8][q + n / 2 * 4] = from_tf32(lanes[lane].a[n]);
        for (int n = 0; n < 2; n++) b[q + n * 4][g] = from_tf32(lanes[lane].b[n]);
        for (int n = 0; n < 2; n++) memcpy(&d[g + n * 8][2 * q], &lanes[lane].d[2 * n], 8);
    }
    multiply_add(d, a, b);
    for (int lane = 0; lane < WARP; lane++)
        for (int n = 0; n < 2; n++) memcpy(&lanes[lane].d[2 * n], &d[lane / 4 + n * 8][lane % 4 * 2], 8);
}

// Byte i of a lane's registers is A[g + 8 * (i / 4 % 2)][4q + i % 4 + 16 * (i / 8)], or B[4q + i % 4 + 16 * (i / 4)][g].
template <typename Left, typename Right> static void mma_bytes(Operands<Fragments> lanes) {
    int a[16][32], b[32][8];
    for (int lane = 0; lane < WARP; lane++) {
        const int g = lane / 4, first = lane % 4 * 4;
        for (int i = 0; i < 16; i++) a[g + i / 4 % 2 * 8][first + i % 4 + i / 8 * 16] = ((Left *)lanes[lane].a)[i];
        for (int i = 0; i < 8; i++) b[first + i % 4 + i / 4 * 16][g] = ((Right *)lanes[lane].b)[i];
    }
    for (int lane = 0; lane < WARP; lane++)
        for (int n = 0; n < 4; n++) {
            unsigned sum;
            memcpy(&sum, &lanes[lane].d[n], 4);
            for (int k = 0; k < 32; k++) sum += a[lane / 4 + n / 2 * 8][k] * b[k][lane % 4 * 2 + n % 2];
            memcpy(&lanes[lane].d[n], &sum, 4);
        }
}

// Metal's matrices. A lane holds two adjacent elements of a row. Loads and stores are accesses of the whole warp.

static int row_of(int lane) { return lane / 16 * 4 + lane / 2 % 4; }
static int column_of(int lane) { return lane / 8 % 2 * 4 + lane % 2 * 2; }

template <bool STORES> static void move_tile(Operands<Tile> lanes, int line) {
    const Tile &first = lanes[0];
    for (int lane = 0; lane < WARP; lane++) {
        Tile &tile = lanes[lane];
        if (tile.start != first.start || tile.row_stride != first.row_stride || tile.transposed != first.transposed)
            fail("divergence at line %d: the lanes of warp %u of group %u give different places for one matrix", line,
                 member / WARP, group);
        for (int n = 0; n < 2; n++) {
            const int row = row_of(lane), column = column_of(lane) + n;
            const int64_t at = tile.transposed ? column * tile.row_stride + row : row * tile.row_stride + column;
            float &element = *(float *)touch_shared<STORES>(shared_offset(tile.start) + 4 * at, 4, WHOLE_WARP, line);
            STORES ? element = tile.elements[n] : tile.elements[n] = element;
        }
    }
}

static void multiply(Operands<Product> lanes) {
    float sum[8][8], a[8][8], b[8][8];
    for (int lane = 0; lane < WARP; lane++) {
        const int row = row_of(lane), column = column_of(lane);
        memcpy(&sum[row][column], lanes[lane].sum, 8);
        memcpy(&a[row][column], lanes[lane].a, 8);
        memcpy(&b[row][column], lanes[lane].b, 8);
    }
    multiply_add(sum, a, b);
    for (int lane = 0; lane < WARP; lane++) memcpy(lanes[lane].sum, &sum[row_of(lane)][column_of(lane)], 8);
}
