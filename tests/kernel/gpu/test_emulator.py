"""The emulator, on small kernels that are right and on ones with a known fault."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import emulator
import jax
import numpy as np
import pytest
from emulator import KernelError

both_orders = pytest.mark.parametrize("backwards", [False, True])


def run(body, backwards, x=None, *, blocks=1, threads=64, cluster=1, attributes=""):
    """Runs a body that makes each thread's %y of its %x, which is by default its grid index."""
    text = f"""define void @block(ptr %p0, ptr %p1) {attributes} {{
    entry:
      %thread = call i32 @gpu.thread()
      %block = call i32 @gpu.block()
      %shared = call ptr @gpu.shared()
      %first = mul i32 %block, {threads}
      %index = add i32 %first, %thread
      %in = getelementptr i32, ptr %p0, i32 %index
      %out = getelementptr i32, ptr %p1, i32 %index
      %own = getelementptr i32, ptr %shared, i32 %thread
      %inbox = getelementptr i32, ptr %shared, i32 {threads}
      %leads = icmp eq i32 %thread, 0
      %x = load i32, ptr %in, align 4
      {body}
      store i32 %y, ptr %out, align 4
      ret void
    }}"""
    kernel = SimpleNamespace(
        text=text, blocks=blocks, threads=threads, cluster=cluster, shared_bytes=4 * threads + 16
    )
    x = np.arange(blocks * threads, dtype=np.int32) if x is None else x
    result = jax.ShapeDtypeStruct((blocks * threads,), x.dtype)
    return emulator.run(kernel, [x], [result], backwards=backwards)[0]


def by_the_leader(name, instruction):
    return f"""br i1 %leads, label %{name}, label %after.{name}
    {name}:
      {instruction}
      br label %after.{name}
    after.{name}:"""


BARRIER = "call void @gpu.barrier()"
CLUSTER_BARRIER = "call void @gpu.cluster_barrier()"
OPEN = by_the_leader("open", "call void @gpu.open(ptr %inbox)")
WARP_SUM = (
    "%sum32 = add i32 %x, 0\n"
    + "".join(
        f"%other{mask} = call i32 @gpu.shuffle(i32 %sum{2 * mask}, i32 {mask})\n"
        f"%sum{mask} = add i32 %sum{2 * mask}, %other{mask}\n"
        for mask in (16, 8, 4, 2, 1)
    )
    + "%y = add i32 %sum1, 0"
)


def broadcast(source, barrier):
    return f"""store i32 %x, ptr %own
      {barrier}
      %source = getelementptr i32, ptr %shared, i32 {source}
      %y = load i32, ptr %source"""


@both_orders
@pytest.mark.parametrize("threads", [32, 1024])
def test_shuffles_sum_each_warp(backwards, threads):
    sums = np.arange(2 * threads).reshape(-1, 32).sum(1)
    y = run(WARP_SUM, backwards, blocks=2, threads=threads)
    np.testing.assert_array_equal(y, sums.repeat(32))


@pytest.mark.parametrize(("source", "exposed_backwards"), [(0, True), (63, False)])
def test_a_missing_barrier_gives_poison_in_one_order(source, exposed_backwards):
    expected = np.repeat([source, 64 + source], 64)
    for backwards in False, True:
        y = run(broadcast(source, BARRIER), backwards, blocks=2)
        np.testing.assert_array_equal(y, expected)
        y = run(broadcast(source, ""), backwards, blocks=2)
        assert (y == -1).sum() == (2 * 63 if backwards == exposed_backwards else 0)


@both_orders
@pytest.mark.parametrize("barrier", [BARRIER, CLUSTER_BARRIER])
def test_the_order_is_the_same_after_a_barrier(backwards, barrier):
    count = f"""{barrier}
      %before = load i32, ptr %p1
      %y = add i32 %before, 1
      store i32 %y, ptr %p1"""
    y = run(count, backwards, blocks=2, cluster=2)
    turns = np.arange(128)[:: -1 if backwards else 1]
    np.testing.assert_array_equal(y[1:], turns[1:])


@both_orders
def test_a_warp_runs_through_its_shuffles_before_the_next_starts(backwards):
    shuffle = "call i32 @gpu.shuffle(i32 0, i32 1)"
    y = run(broadcast(0 if backwards else 63, shuffle), backwards)
    assert (y == -1).sum() == 32


@both_orders
def test_blocks_pass_values_round_a_cluster(backwards):
    # With one inbox, the second cluster barrier keeps a block from sending a phase too early.
    ring = f"""{OPEN}
      %following = add i32 %block, 1
      %rank = urem i32 %following, 4
      br label %step
    step:
      %t = phi i32 [ 0, %after.open ], [ %next, %after.expect ]
      %value = phi i32 [ %x, %after.open ], [ %y, %after.expect ]
      {CLUSTER_BARRIER}
      call void @gpu.send(ptr %own, i32 %value, ptr %inbox, i32 %rank)
      {by_the_leader("expect", "call void @gpu.expect(ptr %inbox, i32 256)")}
      %parity = and i32 %t, 1
      call void @gpu.wait(ptr %inbox, i32 %parity)
      %y = load i32, ptr %own
      %next = add i32 %t, 1
      %more = icmp ult i32 %next, 3
      br i1 %more, label %step, label %done
    done:"""
    expected = np.roll(np.arange(512).reshape(2, 4, 64), 3, axis=1)
    np.testing.assert_array_equal(run(ring, backwards, blocks=8, cluster=4), expected.ravel())


def test_dot4_is_signed():
    x = np.random.default_rng(0).integers(-128, 128, (64, 4), np.int8)
    y = run("%y = call i32 @gpu.dot4(i32 %x, i32 u0x80FF027F, i32 5)", False, x.view("i4").ravel())
    np.testing.assert_array_equal(y, x @ np.array([127, 2, -1, -128]) + 5)


def test_bfloat16_rounds_to_even():
    narrow = """%float = bitcast i32 %x to float
      %narrow = fptrunc float %float to bfloat
      %wide = fpext bfloat %narrow to float
      %y = bitcast float %wide to i32"""
    x = np.array([*(1 + np.arange(61) / 512), np.nan, -np.inf, np.finfo("f4").max], "f4")
    np.testing.assert_array_equal(run(narrow, False, x), x.astype(jax.numpy.bfloat16).astype("f4"))


@pytest.mark.parametrize("mode", ["ieee", "preserve-sign"])
def test_subnormals_follow_the_attributes(mode):
    halve = """%float = bitcast i32 %x to float
      %half = call float @gpu.quotient(float %float, float 2.0)
      %y = bitcast float %half to i32"""
    x = np.full(64, np.finfo("f4").tiny)
    y = run(halve, False, x, attributes=f'"denormal-fp-math-f32"="{mode},{mode}"')
    assert (y.view("i4") == (2**22 if mode == "ieee" else 0)).all()
    assert ((x / 2).view("i4") == 2**22).all()  # the caller's mode is back


def access(instruction, base, offset):
    return f"%place = getelementptr i8, ptr {base}, i32 {offset}\n{instruction}"


def send(rank):
    return f"call void @gpu.send(ptr %own, i32 0, ptr %inbox, i32 {rank})"


WAIT = "call void @gpu.wait(ptr %inbox, i32 0)"
OPENED = f"{OPEN}\n{CLUSTER_BARRIER}\n"
FAULTS = {
    r"(?s)deadlock.*63 threads, from 1, have ended.*gpu.barrier": by_the_leader("only", BARRIER),
    r"(?s)deadlock.*1 threads, from 0, wait at line 16: .*gpu.shuffle": by_the_leader(
        "only", "call i32 @gpu.shuffle(i32 0, i32 1)"
    ),
    r"(?s)deadlock.*64 threads.*gpu.wait": OPENED + WAIT,
    "diverged from threads that wait at line": f"{by_the_leader('only', BARRIER)}\n{BARRIER}",
    "inbox that is not open": f"{OPEN}\n{BARRIER}\n%other = xor i32 %block, 1\n{send('%other')}",
    "which has ended": f"{OPENED}%other = xor i32 %block, 1\n{send('%other')}",
    "rank 2, which is outside": OPENED + send(2),
    "expected bytes twice": OPENED + "call void @gpu.expect(ptr %inbox, i32 4)",
    "parity 2": OPENED + "call void @gpu.wait(ptr %inbox, i32 2)",
    "needs an address in its shared memory": "call void @gpu.open(ptr %p1)",
    "misaligned access at byte 8 of operand 0": access(
        "%v = load <4 x float>, ptr %place, align 16", "%p0", 8
    ),
    "misaligned access at byte 2 of result 0": access("store i32 0, ptr %place", "%p1", 2),
    "forbidden access at byte 0 of operand 0": "store i32 0, ptr %p0",
    "forbidden access at byte -4 of result 0": access("store i32 0, ptr %place", "%p1", -4),
    "forbidden access at byte 268 of rank .'s shared": access(
        "%v = load <2 x i32>, ptr %place, align 4", "%shared", 268
    ),
    "bytes of stack": "%big = alloca [200000 x i8]\nstore i8 0, ptr %big\ncall i32 @gpu.thread()",
}


@both_orders
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_raises(backwards, message):
    with pytest.raises(KernelError, match=message):
        run(f"{FAULTS[message]}\n%y = add i32 %x, 0", backwards, blocks=2, cluster=2)


@both_orders
def test_buffers_of_any_size_are_aligned_and_results_start_poisoned(backwards):
    text = """define void @block(ptr %p0, ptr %p1, ptr %p2, ptr %p3) {
      %v = load <2 x half>, ptr %p1, align 16
      %wide = fpext <2 x half> %v to <2 x float>
      store <2 x float> %wide, ptr %p2, align 16
      ret void
    }"""
    kernel = SimpleNamespace(text=text, blocks=1, threads=32, cluster=1, shared_bytes=0)
    operands = [np.zeros((0, 3)), np.arange(6, dtype="f2")[::2]]
    results = [jax.ShapeDtypeStruct((3,), "f4"), jax.ShapeDtypeStruct((2, 0), "i1")]
    y, empty = emulator.run(kernel, operands, results, backwards=backwards)
    np.testing.assert_array_equal(y, [0, 2, np.nan])
    assert empty.shape == (2, 0)


def test_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        ys = pool.map(lambda i: run(WARP_SUM, i % 2, np.full(64, i, np.int32)), range(16))
    assert [set(y) for y in ys] == [{32 * i} for i in range(16)]
