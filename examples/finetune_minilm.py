"""Import all-MiniLM-L6-v2 from ONNX, and fine-tune all of it to route support messages.

pip install '.[pretrained]'
python examples/finetune_minilm.py --steps 30 --export router.onnx

The first run downloads 90 MB from Hugging Face. The messages below are model-written and model-labelled: they show
the method, and their accuracy is no benchmark.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import staticgraph as sg

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
HELD_OUT = 4  # the last of each class
MESSAGES = {
    "billing": [
        "I was charged twice for the same order.",
        "Can you send me last month's invoice?",
        "Why did my subscription price go up?",
        "My card was declined at checkout.",
        "The discount code did not come off the total.",
        "When will the refund reach my bank?",
        "There is a fee on my statement that I do not recognise.",
        "Please switch me to yearly payments.",
        "You took money after I cancelled.",
        "The tax on this receipt looks too high.",
        "Do you accept bank transfers?",
        "I paid more than the listed price.",
    ],
    "delivery": [
        "My parcel has not arrived yet.",
        "The tracking page has shown nothing for a week.",
        "Can I change the address before it ships?",
        "The courier left the box in the rain.",
        "It says delivered, but nothing is here.",
        "How long does shipping to Norway take?",
        "Only one of my two packages came.",
        "Could the driver come after five?",
        "My order is stuck at customs.",
        "It went to my neighbour's house instead.",
        "Can I collect it from the depot?",
        "I ordered ten days ago and am still waiting.",
    ],
    "account": [
        "I forgot my password.",
        "How do I change the email on my profile?",
        "The verification code never comes.",
        "Please delete my account and my data.",
        "Someone else has signed in as me.",
        "I am locked out after too many attempts.",
        "Can I merge my two profiles?",
        "How do I turn on two-step login?",
        "My username is no longer recognised.",
        "The reset link has expired.",
        "I want to update the name you have for me.",
        "I lost the phone with my authenticator.",
    ],
    "fault": [
        "The screen flickers and then goes black.",
        "It stopped charging after two days.",
        "The left speaker crackles.",
        "The lid does not close properly.",
        "It gets very hot and switches off.",
        "One of the buttons is stuck.",
        "The motor makes a grinding noise.",
        "Water leaks from the bottom.",
        "The battery lasts ten minutes.",
        "The handle snapped the first time I used it.",
        "It will not turn on at all.",
        "The display has a line of dead pixels.",
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--export", help="write the fine-tuned classifier to this ONNX file")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([text for texts in MESSAGES.values() for text in texts])
    columns = {
        "input_ids": np.array([row.ids for row in encoded]),
        "attention_mask": np.array([row.attention_mask for row in encoded]),
        "token_type_ids": np.array([row.type_ids for row in encoded]),
        "label": np.array([label for label, texts in enumerate(MESSAGES.values()) for _ in texts]),
    }
    is_held_out = np.array([i >= len(texts) - HELD_OUT for texts in MESSAGES.values() for i in range(len(texts))])

    def feed(rows):
        return {name: column[rows] for name, column in columns.items()}

    exe, startup = sg.Executor(), sg.Program()
    startup.random_seed = 0
    program, feed_names, (hidden,) = sg.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), exe)
    encoder = program.all_parameters()
    with sg.program_guard(program, startup):
        mask = program.global_block().var("attention_mask")[:, :, None]
        head = sg.nn.Linear(hidden.shape[-1], len(MESSAGES))
        logits = head((hidden * mask).sum(1) / mask.sum(1))
        loss = sg.cross_entropy(logits, sg.data("label", [hidden.shape[0]], "int64"))
        sg.optimizer.AdamW(5e-5).minimize(loss, encoder)
        sg.optimizer.AdamW(1e-2).minimize(loss, head.parameters())
    test = program.clone(for_test=True)
    exe.run(startup)  # starts the head and the optimizers; the encoder keeps its imported weights
    print(f"fine-tuning {sum(parameter.size for parameter in encoder):,} imported weights")

    def report(when):
        (seen,) = exe.run(test, feed(~is_held_out), [loss])
        (scores,) = exe.run(test, feed(is_held_out), [logits])
        right = scores.argmax(1) == columns["label"][is_held_out]
        print(f"{when}: training loss {seen:.4f}, {right.sum()} of {right.size} held-out messages right")

    report("before")
    rng = np.random.default_rng(0)
    for _ in range(args.steps):
        exe.run(program, feed(rng.choice(np.flatnonzero(~is_held_out), 16, replace=False)))
    report(f"after {args.steps} steps")
    if args.export:
        sg.onnx.export(args.export, feed_names, [logits], exe)


if __name__ == "__main__":
    main()
