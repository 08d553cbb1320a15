// Part of the engine: `wgmma` and bulk copies, after the PTX manual. Each warp computes its own 16 rows of a product.
//
// A product reads shared memory both when it starts and when it is waited for, and only then changes its sums. So a
// factor that is overwritten too early is a race, and sums that are read too early are wrong.

// Bits 4 to 6 of an address are flipped by bits 7 to 9, as far as a row of `row` bytes has them.
static int64_t swizzle(int64_t offset, int row) { return offset ^ (offset >> 3 & (row - 16)); }

struct StartedProduct {
    int columns, depth, line;
    bool is_bfloat, from_registers, transposed[2];
    unsigned long long descriptors[2];
    unsigned pairs[WARP][4];
    float *sums[WARP][128];
    int64_t batch;
};
static struct {
    std::vector<StartedProduct> under_way;
    int64_t committed;
} products[MOST_THREADS / WARP];

static float factor_element(const StartedProduct &product, const char *place) {
    if (product.depth == 8) return from_tf32(*(const unsigned *)place);
    return (product.is_bfloat ? from_bfloat : from_half)(*(const unsigned short *)place);
}

// Reads `count` rows or columns of a factor, from the one with the number `first`.
static void read_factor(const StartedProduct &product, int side, int first, int count, float (*out)[16]) {
    const unsigned long long descriptor = product.descriptors[side];
    const int64_t start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
    const int64_t stride = (descriptor >> 32 & 0x3fff) << 4;
    if (!(descriptor >> 62)) fail("at line %d: the emulator follows only swizzled descriptors", product.line);
    const int row = 256 >> (descriptor >> 62), size = 32 / product.depth, piece = 16 / size;
    const bool turned = product.transposed[side];
    for (int outer = 0; outer < count; outer += turned ? piece : 1)
        for (int k = 0; k < product.depth; k += turned ? 1 : piece) {
            const int at = first + outer;
            const int64_t offset = turned ? at * size / row * leading + at * size % row + k / 8 * stride + k % 8 * row
                                          : at / 8 * stride + at % 8 * row + k * size;
            const char *const place = touch_shared<false>(swizzle(start + offset, row), 16, WHOLE_WARP, product.line);
            for (int n = 0; n < piece; n++)
                (turned ? out[outer + n][k] : out[outer][k + n]) = factor_element(product, place + n * size);
        }
}

static void run_product(const StartedProduct &product, bool adds) {
    static float a[16][16], b[256][16];
    if (!product.from_registers) read_factor(product, 0, member / WARP % 4 * 16, 16, a);
    for (int lane = 0; product.from_registers && lane < WARP; lane++)
        for (int n = 0; n < 8; n++)
            a[lane / 4 + n / 2 % 2 * 8][lane % 4 * 2 + n % 2 + n / 4 * 8] =
                factor_element(product, (const char *)product.pairs[lane] + 2 * n);
    read_factor(product, 1, 0, product.columns, b);
    for (int lane = 0; adds && lane < WARP; lane++)
        for (int n = 0; n < product.columns / 2; n++) {
            const float *left = a[lane / 4 + n / 2 % 2 * 8], *right = b[n / 4 * 8 + lane % 4 * 2 + n % 2];
            float sum = *product.sums[lane][n];
            for (int k = 0; k < product.depth; k++) sum += left[k] * right[k];
            *product.sums[lane][n] = sum;
        }
}

static void start_product(Operands<GroupProduct> lanes, int line) {
    auto &own = products[member / WARP];
    own.under_way.emplace_back();
    StartedProduct &product = own.under_way.back();
    const GroupProduct &first = lanes[0];
    char type[8];
    int flags[2] = {};
    const int known = sscanf(first.ptx, "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%7[^.]", &product.columns,
                             &product.depth, type);
    const int given = sscanf(strrchr(first.ptx, '%'), "%%%*d, 1, 1, 1, %d, %d", flags, flags + 1);
    product.from_registers = first.factor_count == 5, product.is_bfloat = !strcmp(type, "bf16");
    const bool wide = !strcmp(type, "tf32");
    if (known != 3 || product.columns != 2 * first.sum_count || product.columns % 8 || product.columns > 256 ||
        product.depth != (wide ? 8 : 16) || given != (wide ? 0 : 2 - product.from_registers) ||
        (wide && product.from_registers))
        fail("at line %d: the emulator knows no such form of wgmma", line);
    product.transposed[0] = flags[0], product.transposed[1] = flags[!product.from_registers];
    product.descriptors[0] = first.factors[0], product.descriptors[1] = first.factors[first.factor_count - 1];
    product.line = line, product.batch = own.committed;
    for (int lane = 0; lane < WARP; lane++) {
        const unsigned long long *const factors = lanes[lane].factors;
        if (factors[first.factor_count - 1] != product.descriptors[1] ||
            (!product.from_registers && factors[0] != product.descriptors[0]))
            fail("divergence at line %d: the lanes of warp %u give different descriptors", line, member / WARP);
        for (int n = 0; product.from_registers && n < 4; n++) product.pairs[lane][n] = factors[n];
        memcpy(product.sums[lane], lanes[lane].sums, first.sum_count * sizeof(float *));
    }
    run_product(product, false);
}

static void await_products(int left) {
    auto &own = products[member / WARP];
    auto product = own.under_way.begin();
    for (; product != own.under_way.end() && product->batch < own.committed - left; ++product)
        run_product(*product, true);
    own.under_way.erase(own.under_way.begin(), product);
}

// Bulk copies. As with other copies, the bytes move at once, and touching them before the wait is an error.

struct MappedTensor {  // as queue.py packs a tensor map
    int64_t binding, offset, itemsize, rounds, dims, sizes[5], strides[5], box[5];
};
struct TransactionBarrier {
    int64_t phases, owed;
    std::vector<Copy> under_way, arrived;
};
static std::map<int64_t, TransactionBarrier> transaction_barriers;  // by offset

static void copy_in_bulk(const Bulk &copy, TransactionBarrier &barrier, int line) {
    const MappedTensor &map = *(const MappedTensor *)bindings[resolve("maps", copy.map, 0, 8, line).binding].start;
    const int64_t start = shared_offset(copy.target), row = map.box[0] * map.itemsize;
    if (map.dims != copy.number) fail("at line %d: the tensor map has %lld dims", line, (long long)map.dims);
    if (start % (8 * row)) fail("misaligned access at line %d: a bulk copy starts within a swizzle's pattern", line);
    int64_t count = 1;
    for (int dim = 0; dim < map.dims; dim++) count *= map.box[dim];
    char *piece = nullptr;
    for (int64_t n = 0; n < count; n++) {
        int64_t offset = map.offset, rest = n;
        bool inside = true;
        for (int dim = 0; dim < map.dims; rest /= map.box[dim++]) {
            const int64_t position = copy.positions[dim] + rest % map.box[dim];
            inside = inside && position >= 0 && position < map.sizes[dim], offset += position * map.strides[dim];
        }
        const int64_t at = swizzle(start + n * map.itemsize, row);
        if (at % 16 == 0) {
            piece = touch_shared<true>(at, 16, member % WARP, line);
            for (Cell &cell : shared_shadow.at(at, 16)) cell.written = IN_FLIGHT;
            barrier.under_way.push_back({int(at), 16, 0});
        }
        unsigned value = 0;
        if (inside) {
            const Request request = resolve("reads", handle(map.binding), offset, map.itemsize, line);
            memcpy(&value, bindings[map.binding].start + request.offset, map.itemsize);
        }
        value = map.rounds ? to_tf32(same_bits<float>(value)) : value;
        memcpy(piece + at % 16, &value, map.itemsize);
    }
    barrier.owed -= count * map.itemsize;
}

static void use_barrier(Collective what, const Bulk &operand, int line) {
    const int64_t offset = shared_offset(operand.barrier);
    if (what == Collective::open_barrier) {
        touch_shared<true>(offset, 8, member % WARP, line);
        transaction_barriers[offset] = {};
    }
    if (!transaction_barriers.count(offset)) fail("at line %d: the barrier has not been opened", line);
    touch_shared<false>(offset, 8, member % WARP, line);
    TransactionBarrier &barrier = transaction_barriers[offset];
    if (what == Collective::expect_bytes) barrier.owed += operand.number;
    if (what == Collective::bulk_copy) copy_in_bulk(operand, barrier, line);
    if (what == Collective::commit_bulk_copies) {
        if (barrier.owed) fail("deadlock at line %d: a barrier expects other bytes than are copied", line);
        if (!barrier.arrived.empty()) fail("missing wait at line %d: no thread waited for the last phase", line);
        barrier.phases++, barrier.arrived.swap(barrier.under_way);
    }
    if (what == Collective::test_phase) {
        if (barrier.phases % 2 == operand.number) fail("deadlock at line %d: this phase is never committed", line);
        for (const Copy &copy : barrier.arrived)
            for (Cell &cell : shared_shadow.at(copy.offset, copy.bytes)) cell.written = 0;
        barrier.arrived.clear();
    }
}

// A group must not end while the copy engine may still write to its shared memory.
static void end_bulk_copies() {
    for (const auto &barrier : transaction_barriers)
        if (!barrier.second.under_way.empty() || !barrier.second.arrived.empty())
            fail("missing wait: group %u ends while a bulk copy is under way", group);
    transaction_barriers.clear();
}
