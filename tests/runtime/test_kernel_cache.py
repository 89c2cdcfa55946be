"""The kernel cache, as separate processes use it: damaged, read-only, and shared at the same time."""

import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.matmul import matmul

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
# Prints the sum, and how many kernels the process compiled.
SCRIPT = """
import ctypes, sys, numpy, onnxruntime as ort
plugin, model, cache = sys.argv[1:]
ort.register_execution_provider_library("nibble", plugin)
options = ort.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
providers = [("NibbleExecutionProvider", {"cache_dir": cache})]
(y,) = ort.InferenceSession(model, options, providers, enable_fallback=False).run(None, {"x": numpy.float16([1, 2])})
started, finished = ctypes.c_size_t(), ctypes.c_size_t()
ctypes.CDLL(plugin).nibble_compilations(ctypes.byref(started), ctypes.byref(finished))
print([y.tolist(), started.value, finished.value])
"""


def obey_permissions():
    """Root writes anywhere unless it gives this up."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0) == 0


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def run(plugin, tmp_path, cache):
    """Checks a model of one kernel in a new process. Returns the number of compilations, and the warnings."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, [2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "x"], ["y"])], "double", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def run(**keywords):
        line = [sys.executable, "-c", SCRIPT, plugin, tmp_path / "model.onnx", cache]
        result = subprocess.run(line, capture_output=True, text=True, check=False, **keywords)
        assert result.returncode == 0, result.stderr
        values, started, finished = json.loads(result.stdout)
        assert (values, started) == ([2, 4], finished)
        return started, result.stderr.count("nibble: warning: cannot write")

    return run


def files(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


def test_processes_may_race_and_damage_is_repaired(run, cache):
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda _: run(), range(2))) - {(0, 0)} == {(1, 0)}
    entry_and_variant = files(cache)
    assert len(entry_and_variant) == 2
    for path in entry_and_variant:
        contents = bytearray(path.read_bytes())
        contents[len(contents) // 2] ^= 0xFF
        path.write_bytes(contents)
    assert [run(), run()] == [(1, 0), (0, 0)]
    assert files(cache) == entry_and_variant


def test_a_read_only_folder_is_read_and_costs_only_time_where_it_is_empty(run, cache):
    cache.chmod(0o555)
    assert (run(preexec_fn=obey_permissions), files(cache)) == ((1, 1), [])
    cache.chmod(0o755)
    run()
    for path in [cache, *cache.rglob("*")]:
        path.chmod(0o555)
    assert run(preexec_fn=obey_permissions) == (0, 0)


# With one core, one thread compiles ahead, and it is far from the prompt's own tile when the prompt comes.
PROMPT_TWICE = """
import ctypes, json, os, sys, numpy, onnxruntime as ort
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
plugin, folder = sys.argv[1:]
ort.register_execution_provider_library("nibble", plugin)
providers = [("NibbleExecutionProvider", {"cache_dir": folder + "/cache", "compile_ahead": "1"})]
session = ort.InferenceSession(folder + "/model.onnx", providers=providers, enable_fallback=False)
library, counts, text = ctypes.CDLL(plugin), [], ctypes.create_string_buffer(1 << 16)
for name in "first", "second":
    numpy.save(f"{folder}/{name}", session.run(None, {"inputs_embeds": numpy.load(folder + "/x.npy")})[0])
    library.nibble_stats_json(text, ctypes.c_size_t(len(text)))
    counts.append([json.loads(text.value)[0][key] for key in ("stand_in_steps", "replays")])
print(counts)
"""


@pytest.mark.slow
def test_a_prompt_runs_on_stand_ins_once_with_the_same_bits(plugin, tmp_path):
    case = matmul((1, 70), 512, 64)
    np.save(tmp_path / "x.npy", case.feeds["A"])
    case.nodes[0].input[0] = "inputs_embeds"
    case.feeds, case.dims = {"inputs_embeds": case.feeds["A"]}, {"inputs_embeds": ["batch", "tokens", 512]}
    (tmp_path / "model.onnx").write_bytes(case.model())
    printed = subprocess.check_output([sys.executable, "-c", PROMPT_TWICE, plugin, tmp_path], timeout=600)
    # Had the second run taken the same kernels, they would have been recorded and replayed.
    assert json.loads(printed) == [[1, 0], [1, 0]]
    first, second = (np.load(tmp_path / f"{name}.npy") for name in ("first", "second"))
    assert first.tobytes() == second.tobytes()
    case.verify({"Y": first})
