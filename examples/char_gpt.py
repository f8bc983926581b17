"""Train a small GPT on the characters of a text file, and sample from it. With --checkpoint it can stop and resume."""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import staticgraph as sg
from staticgraph import nn

CONTEXT, WIDTH, HEADS, DEPTH, BATCH = 64, 128, 4, 3, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, nargs="?", default=argparse.__file__, help="by default, some of Python's source")
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--checkpoint", type=Path, help="saved every 100 steps, and loaded first if it exists")
args = parser.parse_args()

alphabet, ids = np.unique(list(args.text.read_text(encoding="utf-8", errors="replace")), return_inverse=True)
if len(ids) <= CONTEXT:
    parser.error(f"the text needs more than {CONTEXT} characters")


class GPT(nn.Layer):
    def __init__(self):
        super().__init__()
        small = nn.initializer.Normal(std=0.02)
        self.tokens = nn.Embedding(len(alphabet), WIDTH, weight_initializer=small)
        self.positions = self.create_parameter([CONTEXT, WIDTH], initializer=small)
        self.blocks = nn.LayerList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", normalize_before=True)
            for _ in range(DEPTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(alphabet)))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(x)


sg.seed(0)
main, startup = sg.Program(), sg.Program()
with sg.program_guard(main, startup):
    logits = GPT()(sg.data("x", ["batch", CONTEXT], "int64"))
    loss = sg.cross_entropy(logits, sg.data("y", ["batch", CONTEXT], "int64"))
    noise = -sg.log(-sg.log(sg.uniform([len(alphabet)])))  # with Gumbel noise, the argmax is a draw from the softmax
    sampled = sg.argmax(logits[0, -1] / 0.8 + noise)
    schedule = sg.optimizer.lr.LinearWarmup(sg.optimizer.lr.CosineAnnealingDecay(3e-3, args.steps), warmup_steps=50)
    sg.optimizer.AdamW(schedule, beta2=0.99, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)

exe = sg.Executor()
exe.run(startup)
first = sg.load(main, args.checkpoint, exe)["step"] if args.checkpoint and args.checkpoint.exists() else 0
for step in (bar := trange(first, args.steps, initial=first, total=args.steps)):
    starts = np.random.default_rng(step).integers(len(ids) - CONTEXT, size=(BATCH, 1))  # by step, so resuming is exact
    window = ids[starts + np.arange(CONTEXT + 1)]
    (value,) = exe.run(main, {"x": window[:, :-1], "y": window[:, 1:]}, [loss])
    bar.set_postfix(loss=f"{value:.3f}", refresh=False)
    if args.checkpoint and ((step + 1) % 100 == 0 or step + 1 == args.steps):
        sg.save(main, args.checkpoint, exe, extra={"step": step + 1})

test, written = main.clone(for_test=True), list(ids[:CONTEXT])
for _ in range(300):
    written.append(exe.run(test, {"x": [written[-CONTEXT:]]}, [sampled])[0])
print("".join(alphabet[written[CONTEXT:]]))
