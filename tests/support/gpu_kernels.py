"""Small hand-written kernels, in the text of either dialect, and a way to run them on a queue."""

import numpy as np

from satura.plan.plan import Library
from satura.runtime import emulator
from satura.runtime.gpu.queue import Dispatch, Range

DIALECTS = ["cuda", "metal"]


def kernel(dialect, name, parameters, body):
    """`parameters` is like "const f32_t *x, f32_t *y". In the body, SHARED and GLOBAL are the address spaces."""
    listed = parameters.split(", ")
    if dialect == "cuda":
        return (
            f'extern "C" __global__ void __launch_bounds__(256) {name}({parameters}, unsigned *faults) {{\n'
            "extern __shared__ __align__(16) char shared[];\n"
            f"const int task = blockIdx.x, tid = threadIdx.x;\n{body}\n}}\n"
        )
    buffers = ", ".join(f"device {each} [[buffer({n})]]" for n, each in enumerate([*listed, "atomic_uint *faults"]))
    return (
        f"kernel void {name}({buffers}, threadgroup char *shared [[threadgroup(0)]],\n"
        "uint group [[threadgroup_position_in_grid]], uint member [[thread_position_in_threadgroup]]) {\n"
        f"const int task = group, tid = member;\n{body}\n}}\n"
    )


def library(dialect, kernels):
    """`kernels` has the parameters and the body for each name."""
    source = "".join(kernel(dialect, name, *parts) for name, parts in kernels.items())
    return Library(source, emulator.build(source, dialect))


def upload(queue, array):
    span = Range(queue.allocate(array.nbytes), 0, array.nbytes)
    queue.upload(span, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return span


def download(queue, span, dtype):
    data = np.empty(span.nbytes, np.uint8)
    queue.download(span, data)
    return data.view(dtype)


def run(built, name, *arrays, groups=1, threads=64, shared=1024, queue=None):
    """What the last array holds afterwards."""
    queue = queue or emulator.EmulatedQueue()
    spans = [upload(queue, array) for array in (*arrays, np.uint32([0]))]
    queue.record([Dispatch(built, name, tuple(spans), groups, threads, shared)])()
    return download(queue, spans[-2], arrays[-1].dtype).reshape(arrays[-1].shape)


def cuda_product(t, *, transposed):
    """One warp adds a 16 x 16 by 16 x 8 product to `d`. If transposed, `a` is K x M and `b` is K x N, else N x K."""
    row_of_a = "(tid % 8 + tid / 16 * 8) * 16 + tid / 8 % 2 * 8" if transposed else "tid % 16 * 16 + tid / 16 * 8"
    row_of_b = "tid * 8" if transposed else "tid % 8 * 16 + tid / 8 * 8"
    flag = str(transposed).lower()
    return (
        f"const {t}_t *a, const {t}_t *b, f32_t *d",
        f"""{t}_t *const tile = ({t}_t *)shared;
        copy_async<16>(tile, tid * 8, a, tid * 8);
        copy_async<8>(tile, 256 + tid * 4, b, tid * 4);
        commit_copies();
        wait_copies<0>();
        barrier();
        const auto x = load_matrices<4, {flag}>(tile, {row_of_a});
        const auto y = load_matrices<2, {flag}>(tile + 256, {row_of_b});
        const auto top = load_global_pack<2>(d, tid * 2), bottom = load_global_pack<2>(d, 64 + tid * 2);
        f32 d0 = top.at[0], d1 = top.at[1], d2 = bottom.at[0], d3 = bottom.at[1];
        mma_{t}(d0, d1, d2, d3, x.at[0], x.at[1], x.at[2], x.at[3], y.at[0], y.at[1]);
        mma_{t}(d0, d1, d2, d3, x.at[0], x.at[1], x.at[2], x.at[3], pair_{t}(0.0f, 0.0f), pair_{t}(-0.0f, 0.0f));
        store_global_pack<2>(d, tid * 2, Pack<f32_t, 2>{{{{d0, d1}}}});
        store_global_pack<2>(d, 64 + tid * 2, Pack<f32_t, 2>{{{{d2, d3}}}});""",
    )


def cuda_copy(nbytes):
    """Odd threads copy their part of `x` asynchronously, and even ones fill theirs with zeros."""
    n = nbytes // 4
    return (
        "const f32_t *x, f32_t *out",
        f"""f32_t *const tile = (f32_t *)shared;
        copy_async<{nbytes}>(tile, tid * {n}, x, tid % 2 ? tid * {n} : -999, tid % 2);
        commit_copies();
        wait_copies<0>();
        store_global_pack<{n}>(out, tid * {n}, load_shared_pack<{n}>(tile, tid * {n}));""",
    )
