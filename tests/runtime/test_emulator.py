"""The emulator on hand-written kernels: it gives right results, catches each fault, and counts transactions."""

import functools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from gpu_kernels import DIALECTS, cuda_copy, cuda_product, download, library, run, upload

from satura.errors import DeviceError, ToolchainError
from satura.runtime.emulator import EmulatedQueue, build
from satura.runtime.gpu.queue import Copy, Dispatch, Range

X = np.arange(1024, dtype=np.float32)
TID = np.arange(64)
FILL = "store_shared(tile, tid, load_global(x, tid))"
FETCH = "copy_async<4>(tile, tid, x, tid); commit_copies()"
MATRIX = "const Matrix m = load_matrix(tile, tid / 32 * 64, 8, false)"


def show(index):
    return f"store_global(y, tid, load_shared(tile, {index}))"


# Each kernel is run by one group of 64 threads, with 1,024 floats in `x` and `y` and 256 in `tile`.
# For each: its statements, and what `y` then starts with.
SOUND = {
    "barrier_orders_warps": (f"{FILL}; barrier(); {show('63 - tid')}", 63 - TID),
    "warp_barrier_orders_lanes": (f"{FILL}; warp_barrier(); {show('tid ^ 5')}", TID ^ 5),
    "own_words_need_no_barrier": (f"{FILL}; {show('tid')}; {FILL}", TID),
    "all_may_read_one_word": (f"{FILL}; barrier(); {show(7)}; barrier(); {FILL}", [7] * 64),
    "fresh_shared_memory_is_nan": (show("tid"), [np.nan] * 64),
    "barrier_orders_global_memory": (
        "store_global(y, 64 + tid, f32(tid)); barrier(); store_global(y, tid, load_global(y, 127 - tid))",
        63 - TID,
    ),
    "threads_may_share_a_word": (
        f"{FILL}; barrier(); store_shared((SHARED u8_t *)shared, tid, u8_t(0)); barrier(); {show('tid')}",
        TID * (TID >= 16),
    ),
    "masked_accesses_touch_nothing": (
        """store_global(y, -5, 1.0f, false); store_shared_pack<4>(tile, 999, Pack<f32_t, 4>{{}}, false);
        const f32 odd = load_global_pack<2>(x, tid < 9 ? 2 * tid : -77, tid < 9).at[1];
        store_global(y, tid, odd + load_shared(tile, -1, false))""",
        (2 * TID + 1) * (TID < 9),
    ),
    "shuffles_sum_a_warp": (
        "f32 s = f32(tid); for (int by = 16; by; by /= 2) s += shuffle_xor_f32(s, by); store_global(y, tid, s)",
        TID.reshape(2, 32).sum(1).repeat(32),
    ),
    "warps_may_part_ways": (
        "f32 s = f32(tid); if (tid < 32) s = shuffle_xor_f32(s, 1); barrier(); store_global(y, tid, s)",
        TID ^ (TID < 32),
    ),
    "a_multiply_and_an_add_stay_apart": (
        "const f32 e = load_global(x, 1) / 8388608.0f; store_global(y, tid, sub_f32(mul_f32(1 + e, 1 - e), 1))",
        [0] * 64,
    ),
}
SOUND_IN = {
    "cuda": SOUND
    | {
        "the_older_copy_is_ready": (
            f"{FETCH}; copy_async<4>(tile, 64 + tid, x, tid); commit_copies(); wait_copies<1>(); barrier(); "
            + show("63 - tid"),
            63 - TID,
        ),
    },
    "metal": SOUND
    | {
        "warp_barrier_orders_matrices": (
            f"""store_shared_pack<2>(tile, 2 * tid, load_global_pack<2>(x, 2 * tid)); warp_barrier(); {MATRIX};
            store_matrix(tile, 128 + tid / 32 * 64, 8, m); warp_barrier(); {show("128 + 2 * tid")}""",
            2 * TID,
        ),
    },
}

# For each: its statements, and the fault.
FAULTY = {
    "load_past_the_end": (
        "load_global(x, 961 + tid)",
        "out of range.*thread 63 .*offset 4096 of binding 0.*4096 bytes",
    ),
    "store_before_the_start": (
        "store_global(y, tid - 1, 0.0f)",
        "out of range.*writes 4 bytes at offset -4 of binding 1",
    ),
    "far_out_of_range": ("load_global(x, i64(1) << 38)", "out of range.*binding 0"),
    "shared_past_the_end": ("load_shared(tile + 200, tid)", "out of range.*offset 1024 of shared memory"),
    "shared_before_the_start": ("store_shared(tile, -1, 0.0f)", "out of range.*shared memory"),
    "global_taken_for_shared": ("load_shared(x, 0)", "out of range.*shared memory"),
    "misaligned_global_pack": ("load_global_pack<4>(x, 2 * tid)", "misaligned.*thread 1 .*16 bytes at offset 8"),
    "misaligned_shared_pack": ("store_shared_pack<2>(tile + 1, 2 * tid, Pack<f32_t, 2>{{}})", "misaligned"),
    "read_after_write": (f"{FILL}; {show('tid % 32')}", "race.*thread 32 .*reads.*another warp wrote"),
    "read_of_a_later_write": (f"{FILL}; {show('tid | 32')}", "race.*writes.*another warp read"),
    "write_after_read": (f"{FILL}; barrier(); {show('63 - tid')}; {FILL}", "race.*shared memory"),
    "write_after_write": ("store_shared(tile, tid % 32, 1.0f)", "race.*writes.*another warp wrote"),
    "race_in_a_warp": (f"{FILL}; {show('tid & ~1')}", "race.*another thread of its warp wrote"),
    "a_shuffle_orders_nothing": (f"{FILL}; shuffle_xor_i32(0, 1); {show('tid ^ 1')}", "race.*of its warp"),
    "the_last_reader_writes": (f"{show(0)}; store_shared(tile, 0, 0.0f, tid == 63)", "race.*another warp read"),
    "the_first_reader_writes": (
        "load_shared(tile, 0, tid < 2); shuffle_xor_i32(0, 1); store_shared(tile, 0, 0.0f, tid == 0)",
        "race.*of its warp read",
    ),
    "the_second_reader_writes": (
        "load_shared(tile, 0, tid < 2); store_shared(tile, 0, 0.0f, tid == 1)",
        "race.*of its warp read",
    ),
    "warp_barrier_across_warps": (f"{FILL}; warp_barrier(); {show('tid % 32')}", "race.*another warp wrote"),
    "a_byte_of_a_pack": (
        "store_shared_pack<4>(tile, 0, Pack<f32_t, 4>{{}}, !tid); load_shared((SHARED u8_t *)shared, 15, tid == 40)",
        "race.*1 bytes at offset 15",
    ),
    "race_in_global_memory": ("store_global(y, tid, load_global(y, 63 - tid))", "race.*binding 1.*another warp"),
    "warp_barrier_on_global_memory": (
        "store_global(y, tid, 0.0f); warp_barrier(); load_global(y, tid ^ 1)",
        "race.*binding 1.*of its warp",
    ),
    "a_thread_skips_a_barrier": ("if (tid != 9) barrier()", "divergence.*thread 0 waits at the barrier.*9 has ended"),
    "a_warp_skips_a_barrier": ("if (tid >= 32) barrier()", "divergence.*thread 0 has ended.*32 waits at the barrier"),
    "two_barriers": (
        "if (tid < 32) barrier(); else barrier()",
        "divergence.*waits at the barrier.*waits at the barrier",
    ),
    "a_lane_skips_a_shuffle": ("if (tid % 32) shuffle_xor_f32(0.0f, 1); barrier()", "divergence.*shuffle"),
    "a_shuffle_leaves_the_warp": ("shuffle_xor_f32(0.0f, 32)", "out of range.*leaves the warp"),
}
FAULTY_IN = {
    "cuda": FAULTY
    | {
        "no_wait": (f"{FETCH}; barrier(); {show('tid')}", "missing wait"),
        "no_commit": (f"copy_async<4>(tile, tid, x, tid); wait_copies<0>(); {show('tid')}", "missing wait"),
        "too_short_a_wait": (f"{FETCH}; wait_copies<1>(); {show('tid')}", "missing wait"),
        "write_under_a_copy": (f"{FETCH}; {FILL}", "missing wait"),
        "barrier_before_the_wait": (f"{FETCH}; barrier(); wait_copies<0>(); {show('tid % 32')}", "race"),
        "copy_over_what_is_read": (f"{show('tid % 32')}; copy_async<4>(tile, 0, x, 0, false)", "race"),
        "copy_out_of_range": ("copy_async<16>(tile, 4 * tid, x, 1024)", "out of range.*binding 0"),
        "misaligned_copy": ("copy_async<16>(tile, 4 * tid, x, 1)", "misaligned.*binding 0"),
        "misaligned_rows": ("load_matrices<4, false>(tile, tid)", "misaligned.*warp 0"),
        "rows_out_of_range": ("load_matrices<4, false>(tile, 16 * tid)", "out of range"),
        "rows_just_written": (f"{FILL}; load_matrices<2, false>(tile, tid / 32 * 32)", "race"),
        "a_lane_skips_mma": ("f32 d = 0; if (tid) mma_f16(d, d, d, d, 0, 0, 0, 0, 0, 0)", "divergence.*matrix product"),
        "write_to_a_constant": ("store_global((f32_t *)x, tid, 0.0f)", "write to a constant"),
    },
    "metal": FAULTY
    | {
        "matrix_just_written": (f"store_shared_pack<2>(tile, 2 * tid, Pack<f32_t, 2>{{}}); {MATRIX}", "race.*warp 0"),
        "lanes_of_a_matrix": (f"store_matrix(tile, tid / 32 * 64, 8, zero_matrix()); {show('2 * tid')}", "race"),
        "two_warps_store_a_matrix": ("store_matrix(tile, 0, 8, zero_matrix())", "race.*another warp"),
        "matrix_out_of_range": ("load_matrix(tile, 0, 36, true)", "out of range"),
        "matrix_in_many_places": ("load_matrix(tile, tid, 8, false)", "divergence.*different places"),
        "a_lane_skips_a_matrix": ("if (tid) load_matrix(tile, 0, 8, false)", "divergence.*matrix load"),
    },
}

# For each: its statements, and the sectors that two warps touch.
TRAFFIC = {
    "coalesced": ("store_global(y, tid, load_global(x, tid))", 2 * (4 + 4)),
    "off_by_one": ("load_global(x, tid + 1)", 2 * 5),
    "every_other": ("load_global(x, 2 * tid)", 2 * 8),
    "a_sector_each": ("load_global(x, 16 * tid)", 2 * 32),
    "interleaved": ("load_global(x, tid % 4 * 8 + tid / 32)", 2 * 4),
    "broadcast": ("load_global(x, 3)", 2),
    "packs": ("load_global_pack<4>(x, 4 * tid)", 2 * 16),
    "masked": ("load_global(x, tid, tid < 9)", 2),
    "each_turn_counts": ("for (int k = 0; k < 8; k++) load_global(x, 8 * tid + k)", 2 * 8 * 32),
    "masked_turns": ("for (int k = 0; k < 2; k++) load_global(x, 8 * k, tid % 2 >= 1 - k)", 2 * 2),
    "ragged_loop": ("for (int i = tid; i < 140; i += 64) load_global(x, i)", 16 + 2),
    "two_branches": ("if (tid % 2) load_global(x, 0); else load_global(x, 1)", 2 * 2),
    "shared_is_free": (f"{FILL}; barrier(); load_shared(tile, 0); raise_fault(faults, 1)", 2 * 4),
}
TRAFFIC_IN = {
    "cuda": TRAFFIC | {"copies": ("copy_async<16>(tile, 4 * tid, x, 4 * tid, tid < 48)", 24)},
    "metal": TRAFFIC,
}

OTHERS = {
    "reverse_in_groups": "store_shared(tile, tid, load_global(x, task * 64 + tid)); barrier(); "
    "store_global(y, task * 64 + tid, load_shared(tile, 63 - tid))",
    "groups_write_one_place": "store_global(y, tid, 0.0f); barrier()",
    "groups_read_each_other": "load_global(y, 1 - task); barrier(); store_global(y, task, 0.0f, tid == 0)",
    "shift": "store_global(y, tid, load_global(x, tid + 1))",
    "leftovers": f"store_global(y, task * 64 + tid, load_shared(tile, tid)); {FILL}",
    "raises_faults": "if (tid % 30 == 1) raise_fault(faults, 1 << tid / 30)",
}


@functools.cache
def cases(dialect):
    """All kernels of the tables, with a statement on each line."""
    tables = SOUND_IN[dialect] | FAULTY_IN[dialect] | TRAFFIC_IN[dialect]
    bodies = {name: body for name, (body, _) in tables.items()} | OTHERS
    start = "SHARED f32_t *const tile = (SHARED f32_t *)shared;\n"
    parameters = "const f32_t *x, f32_t *y"
    return library(
        dialect, {name: (parameters, start + body.replace("; ", ";\n") + ";") for name, body in bodies.items()}
    )


def each_of(tables):
    return pytest.mark.parametrize(
        ("dialect", "name"), [(dialect, name) for dialect in tables for name in tables[dialect]]
    )


@each_of(SOUND_IN)
def test_a_sound_kernel_passes(dialect, name):
    np.testing.assert_array_equal(run(cases(dialect), name, X, X)[:64], SOUND_IN[dialect][name][1])


@each_of(FAULTY_IN)
def test_a_fault_is_caught_and_leaves_no_trace(dialect, name):
    with pytest.raises(DeviceError, match=f"^{name}: {FAULTY_IN[dialect][name][1]}"):
        run(cases(dialect), name, X, X)
    assert run(cases(dialect), "barrier_orders_warps", X, X)[:64].tolist() == list(63 - TID)


@each_of(TRAFFIC_IN)
def test_transactions(dialect, name):
    queue = EmulatedQueue()
    run(cases(dialect), name, X, X, queue=queue)
    assert queue.transactions is None
    queue.transactions = {}
    for launches in (1, 2):
        run(cases(dialect), name, X, X, queue=queue)
        assert queue.transactions == {name: launches * TRAFFIC_IN[dialect][name][1]}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_fault_quotes_its_line(dialect):
    with pytest.raises(DeviceError, match=r"line (\d+):.*\n *\1 \| load_global\(x, 961 \+ tid\);$"):
        run(cases(dialect), "load_past_the_end", X, X)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", ["groups_write_one_place", "groups_read_each_other"])
def test_no_barrier_orders_two_groups(dialect, name):
    run(cases(dialect), name, X, X, groups=1)
    with pytest.raises(DeviceError, match=r"race.*group 1.*another group"):
        run(cases(dialect), name, X, X, groups=2)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_group_sees_nothing_of_the_last(dialect):
    assert np.isnan(run(cases(dialect), "leftovers", X, X, groups=16)).all()


def launch(queue, name, x, y, groups=1, threads=64, shared=1024):
    faults = upload(queue, np.uint32([8]))
    queue.record([Dispatch(cases("cuda"), name, (x, y, faults), groups, threads, shared)])()
    return int(download(queue, faults, np.uint32)[0])


def test_bindings_in_one_buffer():
    queue = EmulatedQueue()
    arena = upload(queue, X)
    first, second = (Range(arena.buffer, offset, 256) for offset in (0, 256))
    launch(queue, "coalesced", first, second)
    assert download(queue, arena, np.float32)[:129].tolist() == [*TID, *TID, 128]
    launch(queue, "coalesced", first, first)  # Each element is read only by the thread that replaces it.
    with pytest.raises(DeviceError, match="out of range"):
        launch(queue, "shift", first, second)
    with pytest.raises(DeviceError, match="race"):
        launch(queue, "shift", arena, first)
    with pytest.raises(DeviceError, match=r"out of range.*8 bytes at offset 0.*which has 4 bytes"):
        launch(queue, "masked_accesses_touch_nothing", Range(arena.buffer, 0, 4), second)


def test_faults_are_collected():
    queue = EmulatedQueue()
    assert launch(queue, "raises_faults", upload(queue, X), upload(queue, X), groups=3) == 15


def test_a_recording_runs_in_order_each_time_that_it_is_called():
    queue = EmulatedQueue()
    x, y, faults = upload(queue, X), Range(queue.allocate(X.nbytes), 0, X.nbytes), upload(queue, np.uint32([0]))
    submit = queue.record([Dispatch(cases("metal"), "reverse_in_groups", (x, y, faults), 16, 64, 256), Copy(y, x)])
    assert np.isnan(download(queue, y, np.float32)).all()
    for expected in (X.reshape(16, 64)[:, ::-1].ravel(), X):
        submit()
        np.testing.assert_array_equal(download(queue, x, np.float32), expected)


def test_a_bad_launch_is_refused():
    queue = EmulatedQueue()
    x = upload(queue, X)
    for arguments, cause in [
        (("coalesced", x, x, 1, 48), "whole warps"),
        (("coalesced", x, x, 1, 512), "at most 256 threads"),
        (("coalesced", x, x, 1, 64, 1 << 20), "shared memory"),
        (("coalesced", x, x, 2**31), "groups"),
        (("coalesced", x, Range(x.buffer, 64, 256)), "binding 1 is misaligned"),
        (("coalesced", x, Range(x.buffer, 256, 4096)), "do not fit"),
        (("absent", x, x), "no kernel named absent"),
    ]:
        with pytest.raises(DeviceError, match=cause):
            launch(queue, *arguments)
    with pytest.raises(DeviceError, match="3 bindings, and was given 2"):
        run(cases("cuda"), "coalesced", X)
    with pytest.raises(DeviceError, match="cannot be copied"):
        queue.upload(x, np.zeros(1, np.uint8))


def test_python_threads_may_launch_at_once():
    def work(number):
        if number % 3 == 0:
            with pytest.raises(DeviceError, match=r"^two_barriers: divergence"):
                run(libraries[number % 2], "two_barriers", X, X)
        return run(libraries[number % 2], "reverse_in_groups", X + number, X, groups=16)

    libraries = [cases(dialect) for dialect in DIALECTS]
    with ThreadPoolExecutor(4) as pool:
        for number, found in enumerate(pool.map(work, range(200))):
            np.testing.assert_array_equal(found, X.reshape(16, 64)[:, ::-1].ravel() + number)


def test_what_cannot_be_built(monkeypatch):
    with pytest.raises(DeviceError, match="not 'wgsl'"):
        build("", "wgsl")
    with pytest.raises(ToolchainError, match=r"kernels:2:.*poisoned"):
        build("\ndouble x;", "metal")
    with pytest.raises(ToolchainError, match="cast-qual"):
        library("metal", {"loses_its_address_space": ("f32_t *y", "f32_t *const tile = (f32_t *)shared;")})
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ToolchainError, match=r"needs a C\+\+ compiler, and CXX=.*Install g\+\+"):
        build("", "cuda")


def whole_numbers(*shapes):
    """Small enough that products and sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-9, 10, shape).astype(np.float32) for shape in shapes]


HALVES = pytest.mark.parametrize(("t", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])


@HALVES
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_through_copies_matrix_loads_and_mma(t, dtype, transposed):
    a, b, d = whole_numbers((16, 16), (16, 8), (16, 8))
    operands = [x.astype(dtype) for x in ((a.T, b) if transposed else (a, b.T))]
    built = library("cuda", {"product": cuda_product(t, transposed=transposed)})
    np.testing.assert_array_equal(run(built, "product", *operands, d, threads=32), d + a @ b)


def fragments(matrix, lane_strides, value_strides):
    """What each lane holds, by CUTLASS's description of a layout: strides into the matrix in column-major order."""
    q, g = np.arange(32) % 4, np.arange(32) // 4
    values = [
        sum(stride * (n >> bit & 1) for bit, stride in enumerate(value_strides)) for n in range(matrix.size // 32)
    ]
    return matrix.ravel("F")[(q * lane_strides[0] + g * lane_strides[1])[:, None] + values]


@HALVES
def test_mma_has_nvidias_layouts(t, dtype):
    a, b, d = whole_numbers((16, 16), (16, 8), (16, 8))
    pairs = ", ".join(
        f"pair_{t}(load_global(x, tid * 12 + {n}), load_global(x, tid * 12 + {n + 1}))" for n in range(0, 12, 2)
    )
    body = f"""auto sum = load_global_pack<4>(d, tid * 4);
    mma_{t}(sum.at[0], sum.at[1], sum.at[2], sum.at[3], {pairs});
    store_global_pack<4>(d, tid * 4, sum);"""
    factors = np.hstack([fragments(a, (32, 1), (16, 8, 128)), fragments(b.T, (16, 1), (8, 64))])
    before, after = (fragments(sums, (32, 1), (16, 8)) for sums in (d, d + a @ b))
    built = library("cuda", {"product": ("const f32_t *x, f32_t *d", body)})
    np.testing.assert_array_equal(run(built, "product", factors, before, threads=32), after)


def test_a_masked_copy_fills_with_zeros():
    built = library("cuda", {f"copy{nbytes}": cuda_copy(nbytes) for nbytes in (4, 8, 16)})
    for nbytes in (4, 8, 16):
        x = X[: 16 * nbytes].reshape(64, -1)
        np.testing.assert_array_equal(run(built, f"copy{nbytes}", x, x), x * (TID % 2)[:, None])


def test_simdgroup_matrices():
    a, b = whole_numbers((16, 24), (8, 24))
    body = """threadgroup f32_t *const tile = (threadgroup f32_t *)shared;
    for (int i = tid; i < 576; i += 64) store_shared(tile, i, load_global(x, i));
    barrier();
    Matrix sum = zero_matrix();
    for (int k = 0; k < 24; k += 8)
        multiply_matrices(sum, load_matrix(tile, tid / 32 * 192 + k, 24, false), load_matrix(tile, 384 + k, 24, true));
    barrier();
    store_matrix(tile, tid / 32 * 72, 9, sum);
    barrier();
    for (int i = tid; i < 128; i += 64) store_global(y, i, load_shared(tile, i / 8 * 9 + i % 8));"""
    built = library("metal", {"product": ("const f32_t *x, f32_t *y", body)})
    found = run(built, "product", np.vstack([a, b]), np.zeros((16, 8), np.float32), shared=2304)
    np.testing.assert_array_equal(found, a @ b.T)
