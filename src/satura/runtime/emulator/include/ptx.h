// Part of the engine: what each PTX instruction of the prelude means, after the PTX manual. It knows no others.

static void arrive(Collective collective, void *operand, int line);
static void publish(void *pointer, unsigned long long count, int line);
static unsigned long long await(const void *pointer, unsigned long long least, int line);

static unsigned short to_bfloat(float value) {
    const unsigned bits = same_bits<unsigned>(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

template <unsigned short narrow(float)> static void convert(const Call &x) {
    if (x.has("x2"))  // The first source goes to the upper half.
        x.output<unsigned>(0) = unsigned(narrow(x.get<float>(1))) << 16 | narrow(x.get<float>(2));
    else
        x.output<unsigned short>(0) = narrow(x.get<float>(1));
}

// Zeros are ordered by their signs.
template <bool IS_MAX> static void extreme(const Call &x) {
    const float a = x.get<float>(1), b = x.get<float>(2);
    const bool is_less = a == b ? __builtin_signbit(a) && !__builtin_signbit(b) : a < b;
    x.output<float>(0) = a != a || b != b ? same_bits<float>(0x7fffffffu) : is_less == IS_MAX ? b : a;
}

static void copy_in_background(const Call &x) {
    const int bytes = x.get<int>(2), read = x.get<int>(3);
    x.require((bytes == 16 || (x.has(".ca.") && (bytes == 4 || bytes == 8))) && (!read || read == bytes));
    copy_async(x.in_shared(0), 0, x.get<const void *>(1), 0, bytes, read, x.line);
}

static void load_matrices(const Call &x) {
    Rows rows = {x.in_shared(1), x.has(".x4") ? 4 : 2, x.has(".trans"), {}};
    x.require(x.count(0) == size_t(rows.matrices));
    arrive(Collective::load_rows, &rows, x.line);
    for (int n = 0; n < rows.matrices; n++) x.output<unsigned>(0, n) = rows.pairs[n];
}

template <Collective COLLECTIVE> static void multiply_fragments(const Call &x) {
    Fragments own;
    x.require(x.count(0) == 4 && x.count(1) == 4 && x.count(2) == 2 && x.count(3) == 4);
    for (int n = 0; n < 4; n++) own.d[n] = x.get<float>(3, n), own.a[n] = x.get<unsigned>(1, n);
    for (int n = 0; n < 2; n++) own.b[n] = x.get<unsigned>(2, n);
    arrive(COLLECTIVE, &own, x.line);
    for (int n = 0; n < 4; n++) memcpy(&x.output<unsigned>(0, n), &own.d[n], 4);  // These may be integers.
}

static void dot_of_bytes(const Call &x) {
    unsigned sum = x.get<unsigned>(3);
    for (int at = 0; at < 32; at += 8) sum += uint8_t(x.get<unsigned>(1) >> at) * int8_t(x.get<unsigned>(2) >> at);
    x.output<unsigned>(0) = sum;
}

// After the factors come three scales, which must be 1 here, and a flag for each 16-bit factor that is in memory.
static void multiply_in_warpgroup(const Call &x) {
    GroupProduct own = {};
    const bool is_wide = x.has(".f32.tf32.tf32");
    own.is_bfloat = x.has(".f32.bf16.bf16"), own.from_registers = x.count(1) == 4;
    sscanf(x.instruction.opcode.c_str(), "wgmma.mma_async.sync.aligned.m64n%dk%d", &own.columns, &own.depth);
    const size_t flags = is_wide ? 0 : 2 - own.from_registers;
    x.require((is_wide ? !own.from_registers : own.is_bfloat || x.has(".f32.f16.f16")) && own.depth == (is_wide ? 8 : 16));
    x.require(own.columns % 8 == 0 && own.columns <= 256 && x.count(0) * 2 == size_t(own.columns));
    x.require(x.instruction.operands.size() == 6 + flags && x.get<int>(3) == 1 && x.get<int>(4) == 1 && x.get<int>(5) == 1);
    for (int n = 0; n < own.columns / 2; n++) own.sums[n] = &x.output<float>(0, n);
    for (int n = 0; own.from_registers && n < 4; n++) own.pairs[n] = x.get<unsigned>(1, n);
    for (int side = own.from_registers; side < 2; side++) {
        own.descriptors[side] = x.get<unsigned long long>(1 + side);
        own.transposed[side] = flags && x.get<int>(6 + side - own.from_registers);
    }
    arrive(Collective::start_product, &own, x.line);
}

// In the emulator, a tensor map's first word is the binding that describes it.
static void copy_tensor(const Call &x) {
    const int dims = atoi(x.instruction.opcode.c_str() + strlen("cp.async.bulk.tensor."));
    x.require(x.count(1) == size_t(1 + dims));
    int positions[5];
    for (int dim = 0; dim < dims; dim++) positions[dim] = x.get<int>(1, 1 + dim);
    const Binding &map = bindings[resolve("maps", *x.get<void *const *>(1), 0, 8, x.line).binding];
    copy_in_bulk(x.get<int>(0), *(const MappedTensor *)map.start, positions, dims, barrier_at(x.get<int>(2), x.line), x.line);
}

static void team_barrier(const Call &x) {
    int threads = x.has(".warp.") ? WARP : x.get<int>(1);
    x.require(x.has(".warp.") ? x.get<int>(0) == -1 : x.get<int>(0) == int(1 + member / threads) && x.get<int>(0) < 16);
    arrive(Collective::team_barrier, &threads, x.line);
}

// Fences order what the emulator never reorders, and kernels never overlap in it.
static void nothing(const Call &) {}

#define MEANING(statement) [](const Call &x) { statement; }
static const struct {
    const char *pattern;  // as for fnmatch
    void (*meaning)(const Call &);
} MEANINGS[] = {
    {"cvt.f32.f16", MEANING(x.output<float>(0) = from_half(x.get<unsigned short>(1)))},
    {"cvt.rn.f16.f32", convert<to_half>},
    {"cvt.rn.f16x2.f32", convert<to_half>},
    {"cvt.rn.bf16.f32", convert<to_bfloat>},
    {"cvt.rn.bf16x2.f32", convert<to_bfloat>},
    {"cvt.rna.tf32.f32", MEANING(x.output<unsigned>(0) = to_tf32(x.get<float>(1)))},
    {"ex2.approx.ftz.f32", MEANING(x.output<float>(0) = x.get<float>(1) < -126 ? 0 : __builtin_exp2f(x.get<float>(1)))},
    {"div.full.f32", MEANING(x.output<float>(0) = x.get<float>(1) / x.get<float>(2))},
    {"max.NaN.f32", extreme<true>},
    {"min.NaN.f32", extreme<false>},
    {"cp.async.c[ag].shared.global", copy_in_background},
    {"cp.async.commit_group", MEANING(commit_copies())},
    {"cp.async.wait_group", MEANING(wait_copies(x.get<int>(0)))},
    {"ldmatrix.sync.aligned.m8n8.x[24].shared.b16", load_matrices},
    {"ldmatrix.sync.aligned.m8n8.x[24].trans.shared.b16", load_matrices},
    {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", multiply_fragments<Collective::mma_f16>},
    {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", multiply_fragments<Collective::mma_bf16>},
    {"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", multiply_fragments<Collective::mma_tf32>},
    {"mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32", multiply_fragments<Collective::mma_u8_s8>},
    {"mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32", multiply_fragments<Collective::mma_s8_u8>},
    {"dp4a.u32.s32", dot_of_bytes},
    {"wgmma.mma_async.sync.aligned.m64n*", multiply_in_warpgroup},
    {"wgmma.fence.sync.aligned", nothing},
    {"wgmma.commit_group.sync.aligned", MEANING(arrive(Collective::commit_products, nullptr, x.line))},
    {"wgmma.wait_group.sync.aligned", MEANING(int left = x.get<int>(0); arrive(Collective::await_products, &left, x.line))},
    {"fence.proxy.async.shared::cta", nothing},
    {"mbarrier.init.shared::cta.b64",
     MEANING(x.require(x.get<int>(1) == 1); touch_shared<true>(x.get<int>(0), 8, member % WARP, x.line);
             transaction_barriers[x.get<int>(0)] = {})},
    {"mbarrier.expect_tx.relaxed.cta.shared::cta.b64", MEANING(barrier_at(x.get<int>(0), x.line).owed += x.get<int>(1))},
    {"mbarrier.arrive.shared::cta.b64", MEANING(commit_phase(barrier_at(x.get<int>(1), x.line), x.line))},
    // The wait succeeds or the launch fails, so the branch that tries again is never taken.
    {"mbarrier.try_wait.parity.shared::cta.b64", MEANING(await_phase(barrier_at(x.get<int>(1), x.line), x.get<int>(2), x.line))},
    {"@!ended bra.uni", nothing},
    {"mov.u32", nothing},  // These two only feed such a branch.
    {"setp.ne.u32", nothing},
    {"cp.async.bulk.tensor.[1-5]d.shared::cluster.global.mbarrier::complete_tx::bytes", copy_tensor},
    {"cp.async.bulk.prefetch.L2.global",
     MEANING(for (const int at : {0, x.get<int>(1) - 16}) resolve("prefetches", x.get<void *>(0), at, 16, x.line))},
    {"prefetch.global.L2", MEANING(access_global<false>(x.get<void *>(0), 0, 1, true, x.line))},
    {"prefetch.tensormap", nothing},
    {"bar.sync", team_barrier},
    {"bar.warp.sync", team_barrier},
    {"st.release.gpu.global.u64", MEANING(publish(x.get<void *>(0), x.get<unsigned long long>(1), x.line))},
    {"ld.acquire.gpu.global.u64", MEANING(x.output<unsigned long long>(0) = await(x.get<void *>(1), 0, x.line))},
    {"griddepcontrol.wait", nothing},
    {"griddepcontrol.launch_dependents", nothing},
};

static std::unordered_map<const char *, std::vector<Instruction>> parsed;  // for one launch, by the address of the text

static void interpret(const InlinePtx &statement, int line) {
    std::vector<Instruction> &instructions = parsed[statement.text];
    if (instructions.empty()) {
        parse(statement.text, instructions);
        for (Instruction &instruction : instructions) {
            for (const auto &row : MEANINGS)
                if (!fnmatch(row.pattern, instruction.opcode.c_str(), 0)) instruction.meaning = row.meaning;
            if (!instruction.meaning) fail("at line %d: the emulator does not know `%s`", line, instruction.opcode.c_str());
        }
    }
    for (const Instruction &instruction : instructions) instruction.meaning({instruction, statement, line});
}
