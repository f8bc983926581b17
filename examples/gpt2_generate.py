"""distilgpt2 written in staticgraph's layers, with the published weights, generating text.

pip install '.[pretrained]'
python examples/gpt2_generate.py --prompt "The old lighthouse" --steps 40

The first run downloads 350 MB from Hugging Face.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import staticgraph as sg
from staticgraph import nn

REPOSITORY = "distilbert/distilgpt2"


# Attributes are named as in the checkpoint, so its tensors load by name.
class Attention(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.c_attn, self.c_proj = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.c_attn(x).reshape(batch, length, 3, self.heads, width // self.heads).transpose(2, 0, 3, 1, 4)
        mixed = sg.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.swapaxes(1, 2).reshape(x.shape))


class FeedForward(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.c_proj(sg.gelu(self.c_fc(x), approximate=True))


class Block(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(width), Attention(width, heads)
        self.ln_2, self.mlp = nn.LayerNorm(width), FeedForward(width)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, self.context = config["n_embd"], config["n_positions"]
        self.wte, self.wpe = nn.Embedding(config["vocab_size"], width), nn.Embedding(self.context, width)
        self.h = nn.LayerList([Block(width, config["n_head"]) for _ in range(config["n_layer"])])
        self.ln_f = nn.LayerNorm(width)

    def forward(self, ids):
        x = self.wte(ids) + self.wpe(sg.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x)

    def logits(self, hidden):
        return hidden @ self.wte.weight.T


def pretrained(exe):
    """The model, built in the current program, with its weights in the executor's scope."""
    model = GPT2(json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text()))
    stored = {f"transformer.{name}": name for name, _ in model.named_parameters()}
    weights = sg.load_weights(hf_hub_download(REPOSITORY, "model.safetensors"), stored)
    model.set_state_dict({stored[name]: array for name, array in weights.items()}, exe.scope)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompt", default="The old lighthouse keeper")
    parser.add_argument("--steps", type=int, default=40, help="tokens to generate")
    parser.add_argument("--top-k", type=int, default=40, help="sample among this many tokens; 1 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    exe, program = sg.Executor(), sg.Program()
    program.random_seed = args.seed
    with sg.program_guard(program, sg.Program()):
        ids, last = sg.data("ids", [1, "length"], "int64"), sg.data("last", [], "int64")
        model = pretrained(exe)
        scores, candidates = sg.topk(model.logits(model(ids)[0, last]), args.top_k)
        choice = candidates[sg.argmax(scores - sg.log(-sg.log(sg.uniform(scores.shape))))]  # the Gumbel-max trick

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokens = tokenizer.encode(args.prompt or "<|endoftext|>").ids
    for _ in range(args.steps):
        window = tokens[-model.context :]
        # No token sees a later one, so padding changes nothing, and 32 lengths share one compiled plan.
        padded = np.pad(window, (0, -len(window) % 32))
        (token,) = exe.run(program, {ids: [padded], last: len(window) - 1}, [choice])
        tokens.append(int(token))
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
