"""Chat with a converted language model. Each line that you type is a message.

    pip install transformers jinja2
    opulate convert decoder.onnx -o decoder.ms --quantize weights
    python generate.py decoder.ms HuggingFaceTB/SmolLM2-135M-Instruct

The second argument is the tokenizer's name or folder. Without a chat template there, the model
continues each line. The model takes input_ids, attention_mask, position_ids and its key/value
cache, and gives the logits and the cache for the next call.
"""

import argparse
import itertools
import sys
import time

import numpy as np

import opulate


class Decoder:
    """A session, and the tokens that its cache holds."""

    def __init__(self, model):
        self.session, self.seen = opulate.Session(model, carry="auto"), []

    def generate(self, prompt):
        """Yields the most likely tokens after `prompt`, without end."""
        if prompt[: len(self.seen)] != self.seen or len(prompt) == len(self.seen):
            self.session.reset_state()
            self.seen = []
        new = prompt[len(self.seen) :]
        while True:
            positions = np.arange(len(self.seen), len(self.seen) + len(new))
            self.seen += new
            mask = np.ones((1, len(self.seen)), np.int32)
            logits, *_ = self.session.run([[new], mask, [positions]]).values()
            new = [int(logits[0, -1].argmax())]
            yield new[0]


def main():
    from transformers import AutoTokenizer, TextStreamer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    decoder, messages = Decoder(opulate.load(args.model)), []
    for line in map(str.strip, sys.stdin):
        messages.append({"role": "user", "content": line})
        if tokenizer.chat_template:
            line = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        if not (prompt := tokenizer.encode(line, add_special_tokens=not tokenizer.chat_template)):
            continue
        streamer, answer, times = TextStreamer(tokenizer), [], []
        for token in itertools.islice(decoder.generate(prompt), args.tokens):
            if token == tokenizer.eos_token_id:
                break
            streamer.put(np.array([token]))
            answer.append(token)
            times.append(time.perf_counter())
        streamer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
        if len(times) > 1:
            print(f"({1 / np.median(np.diff(times)):.0f} tokens a second)", file=sys.stderr)


if __name__ == "__main__":
    main()
