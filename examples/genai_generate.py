#!/usr/bin/env python3
"""Stream an answer from onnxruntime-genai's Generator, running on Nibble.

genai_generate.py models/smollm2-135m-int4 "Why is the sky blue?"
"""

import argparse
import json

import onnxruntime_genai as og

from onnxruntime_ep_nibble.genai import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    model = open_model(args.model)  # in place of og.Model(args.model)
    tokenizer = og.Tokenizer(model)
    messages = json.dumps([{"role": "user", "content": args.prompt}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=len(prompt) + args.tokens, do_sample=False)
    generator, text = og.Generator(model, params), tokenizer.create_stream()
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
        print(text.decode(generator.get_next_tokens()[0]), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
