"""What a server asks of the plugin: shapes made ready beforehand, copies that do not wait, and replay by id."""

import ctypes
import time

import numpy as np
import onnxruntime as ort
import pytest

from support.case import Case, node
from support.matmul import matmul_nbits, quantised
from support.provider import REFUSED
from support.values import FP16, FP32, allocate, download, normal, overwrite, upload

WEIGHT = quantised(1024, 64)
QUEUED = {"disable_synchronize_execution_providers": "1"}


def product(seed, count):
    return matmul_nbits(normal(np.random.default_rng(seed), FP16, count, WEIGHT.k), WEIGHT)


def run(session, binding, entries=None):
    options = ort.RunOptions()
    for key, value in (entries or {}).items():
        options.add_run_config_entry(key, value)
    session.ort.run_with_iobinding(binding, options)


def bound_product(session, count):
    a, y = allocate((count, 1024), FP16), upload(np.full((count, 64), 7, FP16))
    return a, y, session.bind({"A": a}, {"Y": y})


def counter(count=4):
    x = np.zeros(count, FP32)
    return Case([node("Add", ["x", "step"])], {}, {"x": x, "step": x + 1}, {"Y": x + 1}, FP32)


def test_prepared_shapes_only_ever_replay(nibble):
    """3 and 4 tokens take the same kernel, and would otherwise share a graph."""
    session = nibble.open(product(0, 1).model(), graph_cache=1)
    steps = {count: bound_product(session, count) for count in (100, 4, 3, 1)}
    for what in "kernels", "graph", "graph":
        for _, _, binding in steps.values():
            run(session, binding, {"nibble.prepare": what})
    assert all((download(y) == 7).all() for _, y, _ in steps.values())
    before = session.stats
    assert (before["prepared"], before["captures"], before["kernels"]) == (4, 4, {})

    for seed, count in enumerate([1, 3, 100, 4] * 3):
        (a, y, binding), case = steps[count], product(seed, count)
        overwrite(a, case.feeds["A"])
        run(session, binding)
        case.verify({"Y": download(y)})
    counts = [session.stats[key] for key in ("replays", "eager_steps", "captures", "patches", "invalidations")]
    assert counts == [12, 0, 4, 0, 0]
    assert session.stats["host_seconds"]["compile"] == before["host_seconds"]["compile"]

    for count in 2, 3:  # a shape that was not prepared, and one that was, at other addresses
        product(0, count).check_on(session)


def test_what_cannot_be_prepared(nibble):
    case = counter()
    inputs = {name: upload(array) for name, array in case.feeds.items()}
    session = nibble.open(case.model())
    with pytest.raises(REFUSED, match=r"'all' for nibble\.prepare: valid values are kernels and graph"):
        run(session, session.bind(inputs, {}), {"nibble.prepare": "all"})
    case.nodes[0].output[0] = "sum"
    case.nodes.append(node("Round", ["sum"], name="elsewhere"))
    session = nibble.open(case.model(), cpu_fallback=True)
    with pytest.raises(REFUSED, match="split with another provider cannot be prepared"):
        run(session, session.bind(inputs, {}), {"nibble.prepare": "graph"})


class Queue:
    """The plugin's C functions for copies. A failure raises their reason."""

    def __init__(self, library):
        self.library = library

    def call(self, name, *arguments, device=0):
        words = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
        if getattr(self.library, f"nibble_{name}")(device, *words):
            reason = ctypes.create_string_buffer(1024)
            self.library.nibble_last_error(reason, ctypes.c_size_t(1024))
            raise ValueError(reason.value.decode())

    def upload(self, value, array):
        self.call("queue_upload", value.data_ptr(), array.ctypes.data, array.nbytes)

    def download(self, value):
        ticket = ctypes.c_uint64()
        self.call("queue_download", value.data_ptr(), value.tensor_size_in_bytes(), ctypes.byref(ticket))
        return ticket.value

    def collect(self, ticket, count, dtype=FP32):
        array = np.empty(count, dtype)
        self.call("await_download", ticket, array.ctypes.data, array.nbytes)
        return array


@pytest.mark.parametrize("count", [4, 20000], ids=["small", "beyond 64 KiB"])
def test_queued_copies_keep_their_places_among_the_steps(nibble, count):
    session, queue, source = nibble.open(counter().model()), Queue(nibble.library), np.empty(count, FP32)
    total, step, tickets = upload(np.zeros(count, FP32)), allocate([count], FP32), []
    binding = session.bind({"x": total, "step": step}, {"Y": total})
    for turn in range(40):
        source[:] = turn
        queue.upload(step, source)
        run(session, binding, QUEUED)
        tickets.append(queue.download(total))
    for turn, ticket in reversed(list(enumerate(tickets))):
        assert (queue.collect(ticket, count) == turn * (turn + 1) // 2).all()


def test_a_kept_run_is_repeated_in_its_place_in_the_queue(nibble):
    session, queue = nibble.open(counter().model()), Queue(nibble.library)
    number, step = session.stats["session"], upload(np.ones(4, FP32))
    totals = [upload(np.zeros(4, FP32)) for _ in range(2)]
    bindings = [session.bind({"x": total, "step": step}, {"Y": total}) for total in totals]
    with pytest.raises(ValueError, match="has kept a run"):
        queue.call("queue_repeat", 0, device=ctypes.c_uint64(number))
    for kept, binding in enumerate(bindings):
        run(session, binding, QUEUED | {"nibble.keep": str(kept)})
    for kept, amount in [(0, 10), (1, 20), (0, 100)]:
        queue.upload(step, np.full(4, amount, FP32))
        queue.call("queue_repeat", kept, device=ctypes.c_uint64(number))
    # An id can be given to other tensors.
    run(session, bindings[1], QUEUED | {"nibble.keep": "0"})
    queue.call("queue_repeat", 0, device=ctypes.c_uint64(number))
    assert [queue.collect(queue.download(total), 4)[0] for total in totals] == [111, 221]

    with pytest.raises(ValueError, match="no run has had the id 2"):
        queue.call("queue_repeat", 2, device=ctypes.c_uint64(number))
    with pytest.raises(REFUSED, match=r"bad value '-1' for nibble\.keep"):
        run(session, bindings[0], {"nibble.keep": "-1"})
    on_host = session.ort.io_binding()
    for name in ("x", "step"):
        on_host.bind_ortvalue_input(name, step)
    on_host.bind_output("Y")
    with pytest.raises(REFUSED, match=r"nibble\.keep needs such a binding"):
        run(session, on_host, {"nibble.keep": "3"})


def test_bad_calls_of_the_queue_give_reasons_and_lose_nothing(nibble):
    queue, value, free = Queue(nibble.library), upload(np.float32([1, 2])), ctypes.c_size_t()
    ticket = queue.download(value)
    for bad, reason in [
        (lambda: queue.collect(ticket, 3), "has 8 bytes, not 12"),
        (lambda: queue.collect(ticket + 1, 2), "has the ticket"),
        (lambda: queue.call("queue_upload", value.data_ptr(), 0, 8), "null"),
        (lambda: queue.call("queue_download", value.data_ptr(), 1 << 40, None), "must have 1 to"),
        (lambda: queue.call("free_memory", ctypes.byref(free), device=99), "no device 99"),
    ]:
        with pytest.raises(ValueError, match=reason):
            bad()
    assert queue.collect(ticket, 2).tolist() == [1, 2]
    queue.call("free_memory", ctypes.byref(free))
    assert free.value > 0


@pytest.mark.gpu
@pytest.mark.parametrize("count", [4, 16384, 1 << 20])
def test_queued_copies_do_not_wait_for_later_or_earlier_steps(nibble, count):
    """The steps take a thousand times as long as the copies, and only the order of their ends is checked."""
    session, queue = nibble.open(counter().model()), Queue(nibble.library)
    large, small, source = upload(np.zeros(1 << 28, FP32)), allocate([count], FP32), np.ones(count, FP32)
    binding = session.bind({"x": large, "step": large}, {"Y": large})
    for _ in range(2):  # the first round compiles, and pins memory
        queue.upload(small, source)
        ticket, start = queue.download(small), time.perf_counter()
        for _ in range(300):
            run(session, binding, QUEUED)
        queue.upload(small, source)
        assert (queue.collect(ticket, count) == 1).all()
        copied = time.perf_counter()
        binding.synchronize_outputs()
    assert copied - start < time.perf_counter() - copied


def test_a_trusted_id_repeats_the_tensors_of_its_first_run(nibble):
    session = nibble.open(product(0, 1).model(), trust_graph_ids=1)
    steps = {count: bound_product(session, count) for count in (1, 3)}
    for seed, count in enumerate([1, 3] * 4):
        (a, y, binding), case = steps[count], product(seed, count)
        overwrite(a, case.feeds["A"])
        # After its first run, an id needs no tensors at all.
        run(session, binding if seed < 2 else session.ort.io_binding(), {"gpu_graph_id": str(count)})
        case.verify({"Y": download(y)})
    assert session.stats["replays"] + session.stats["eager_steps"] == 8
    assert session.stats["replays"] >= 4

    a, y, binding = bound_product(session, 3)
    overwrite(a, case.feeds["A"])
    run(session, binding, {"gpu_graph_id": "-1"})
    case.verify({"Y": download(y)})
    with pytest.raises(REFUSED, match="bind every input and output"):
        session.run(case.feeds)


def test_a_trusted_id_still_reports_a_bad_value(nibble):
    table, ids = np.arange(400).astype(FP16).reshape(50, 8), np.array([[0, 49]])
    case = Case([node("Gather", ["table", "ids"])], {"table": table}, {"ids": ids}, {"Y": table[ids]}, FP16)
    session, bound, y = nibble.open(case.model(), trust_graph_ids=1), upload(ids), allocate((1, 2, 8), FP16)
    binding = session.bind({"ids": bound}, {"Y": y})
    run(session, binding)
    overwrite(bound, ids + 28)
    with pytest.raises(REFUSED, match="77"):
        run(session, binding)
    overwrite(bound, ids)
    run(session, binding)
    case.verify({"Y": download(y)})
