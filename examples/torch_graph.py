#!/usr/bin/env python3
"""Decode with PyTorch's tensors, and with the model and the choice of each token in one CUDA graph of PyTorch's.

The host does nothing between tokens but launch the graph. Needs a GPU and a model in fp16 with a plain KV cache.

    torch_graph.py models/smollm2-135m-int4 1 4093 198
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch

from onnxruntime_ep_nibble import open_session

Tensors = dict[str, torch.Tensor]
TYPES = {torch.float16: np.float16, torch.int64: np.int64}


def bind(session: ort.InferenceSession, inputs: Tensors, outputs: Tensors) -> ort.IOBinding:
    binding = session.io_binding()
    for tensors, attach in ((inputs, binding.bind_input), (outputs, binding.bind_output)):
        for name, tensor in tensors.items():
            attach(name, "cuda", 0, TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())
    return binding


def generate(folder: Path, prompt: list[int], count: int) -> list[int]:
    stream = torch.cuda.current_stream()
    session = open_session(folder, {"user_compute_stream": stream.cuda_stream})
    model = json.loads((folder / "genai_config.json").read_text())["model"]
    capacity = len(prompt) + count
    shape = (1, model["decoder"]["num_key_value_heads"], capacity, model["decoder"]["head_size"])
    past = {v.name: torch.empty(shape, dtype=torch.float16) for v in session.get_inputs() if v.name.startswith("past")}
    present = {name.replace("past_key_values", "present"): tensor for name, tensor in past.items()}

    ids = torch.tensor([prompt])
    mask, logits = torch.ones_like(ids), torch.empty(1, len(prompt), model["vocab_size"], dtype=torch.float16)
    inputs = {"input_ids": ids, "attention_mask": mask} | past
    session.run_with_iobinding(bind(session, inputs, {"logits": logits} | present))

    answer, last = torch.zeros(1, capacity, dtype=torch.int64), logits[:, -1:].clone()
    token, position = ids[:, :1].clone(), torch.tensor([[len(prompt)]])
    mask = (torch.arange(capacity) < position).long()
    binding = bind(session, {"input_ids": token, "attention_mask": mask} | past, {"logits": last} | present)

    def step() -> None:
        token.copy_(last.argmax(-1))
        answer.scatter_(1, position, token)
        mask.scatter_(1, position, 1)
        position.add_(1)
        session.run_with_iobinding(binding)

    step()  # compiles the kernels, which a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    for _ in range(count - 1):
        graph.replay()
    binding.synchronize_outputs()  # reports a bad token or length from any replay
    return list(answer[0, len(prompt) :].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("prompt", type=int, nargs="+", help="token ids")
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    torch.set_default_device("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        print(generate(args.model, args.prompt, args.tokens))


if __name__ == "__main__":
    main()
